"""What the test Mesos cannot be made to do: tokens, TLS, the domain socket, and an agent that misbehaves."""

import base64
import http.server
import json
import queue
import socket
import ssl
import threading
from contextlib import suppress

import pytest
from support import eventually
from support.services import make_certificate

WAIT = "trap 'echo caught; exit' TERM; echo ready; until [ -e go ]; do sleep 0.05; done"


class Agent(http.server.ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, host, folder, *, unix=False, tls=None):
        self.host, self.folder, self.calls, self.events = host, folder, [], queue.Queue()
        self.refusals, self.acknowledges, self.env = {"SUBSCRIBE": [], "UPDATE": []}, True, {}
        self.subscribed = {}
        self.address_family = socket.AF_UNIX if unix else socket.AF_INET
        with host.network():
            super().__init__(
                str(folder / "agent.sock") if unix else ("127.0.0.1", 0), Handler, bind_and_activate=False
            )
            self.socket.bind(self.server_address), self.socket.listen()
        self.env["MESOS_AGENT_ENDPOINT"] = f"127.0.0.1:{1 if unix else self.socket.getsockname()[1]}"
        self.env["MESOS_DOMAIN_SOCKET"] = str(folder / "agent.sock")
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def start_executor(self, program=("gpuexec-executor",), **env):
        ids = {
            "MESOS_FRAMEWORK_ID": "f",
            "MESOS_EXECUTOR_ID": "e",
            "MESOS_SANDBOX": str(self.folder),
            "MESOS_CHECKPOINT": "1",
        }
        return self.host.spawn(
            *program, env=ids | self.env | {"MESOS_SUBSCRIPTION_BACKOFF_MAX": "200ms"} | env
        )

    def launch(self, command, task_id="t"):
        data = base64.b64encode(json.dumps({"command": command}).encode()).decode()
        self.events.put({"type": "LAUNCH", "launch": {"task": {"task_id": {"value": task_id}, "data": data}}})

    def of_type(self, kind):
        return [call[kind.lower()] for _, call in self.calls if call["type"] == kind]

    @property
    def statuses(self):
        return list(
            {update["status"]["uuid"]: update["status"] for update in self.of_type("UPDATE")}.values()
        )

    def wait_for(self, state):
        return eventually(lambda: [status for status in self.statuses if status["state"] == state], state)[0]

    def acknowledge(self, status):
        self.events.put(
            {"type": "ACKNOWLEDGED", "acknowledged": {"task_id": status["task_id"], "uuid": status["uuid"]}}
        )


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        agent, self.close_connection = self.server, True
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if refusals := agent.refusals[call["type"]]:
            return self.wfile.write(refusals.pop(0))
        agent.calls.append((self.headers, call))
        if call["type"] == "UPDATE":
            if agent.acknowledges:
                agent.acknowledge(call["update"]["status"])
            return self.wfile.write(answer(202))
        event = {"type": "SUBSCRIBED", "subscribed": agent.subscribed}
        with suppress(OSError):
            self.wfile.write(STREAM)
            while event:
                record = b"%d\n%s" % (len(text := json.dumps(event).encode()), text)
                self.wfile.write(b"%x\r\n%s\r\n" % (len(record), record))
                event = agent.events.get()
        return None


STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def answer(status):
    return b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % status


@pytest.fixture
def new_agent(host, folder):
    agents = []
    yield lambda **options: agents.append(Agent(host, folder, **options)) or agents[-1]
    for agent in agents:
        agent.events.put(None), agent.shutdown(), agent.server_close()


@pytest.fixture
def agent(new_agent):
    return new_agent()


@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "domain-socket"])
def test_the_token_goes_on_every_call_and_never_to_the_task(new_agent, unix):
    agent = new_agent(unix=unix)
    agent.events.put({"type": "FROM_A_LATER_MESOS"}), agent.events.put({"type": "HEARTBEAT"})
    agent.launch("cat /proc/[0-9]*/environ; env")
    executor = agent.start_executor(MESOS_EXECUTOR_AUTHENTICATION_TOKEN="hunter2")
    stdout, _ = executor.communicate()
    assert executor.returncode == 0 and "PATH=" in stdout and "hunter2" not in stdout
    assert {headers["Authorization"] for headers, _ in agent.calls} == {"Bearer hunter2"}


def test_tls_with_both_certificates_checked(new_agent, folder):
    certificate, key = map(str, make_certificate(folder))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED
    agent = new_agent(tls=context)
    agent.launch("true")
    env = {
        f"LIBPROCESS_SSL_{k}": v
        for k, v in {
            "ENABLED": "true",
            "CERT_FILE": certificate,
            "KEY_FILE": key,
            "VERIFY_SERVER_CERT": "1",
        }.items()
    }
    assert "certificate verify failed" in agent.start_executor(MESOS_CHECKPOINT="0", **env).communicate()[1]
    assert agent.start_executor(LIBPROCESS_SSL_CA_FILE=certificate, **env).wait() == 0
    assert agent.statuses[-1]["state"] == "TASK_FINISHED"


def test_it_leaves_only_after_the_last_acknowledgement(agent):
    """MESOS-8537."""
    agent.acknowledges = False
    agent.launch("true")
    executor = agent.start_executor()
    last = agent.wait_for("TASK_FINISHED")
    with pytest.raises(Exception, match="timed out"):
        executor.wait(3)
    for status in reversed(agent.statuses):
        agent.acknowledge(status)
    assert executor.wait() == 0 and len(base64.b64decode(last["uuid"])) == 16


def patched(change):
    return (
        "python",
        "-c",
        f"import executor.mesos.main, executor.mesos.executor as m; {change}; executor.mesos.main.main()",
    )


def test_it_gives_up_on_an_acknowledgement_that_never_comes(agent):
    """MESOS-9847, with the minute's wait made short."""
    agent.acknowledges = False
    agent.launch("true")
    assert agent.start_executor(patched("m._ACK_SECONDS = 0.3")).wait() == 0
    assert "has not acknowledged" in (agent.folder / "gpuexec.log").read_text()


def test_an_executor_with_no_task_does_not_idle_for_ever(agent):
    """MESOS-8411."""
    agent.events.put({"type": "KILL", "kill": {"task_id": {"value": "t"}}})
    assert agent.start_executor().wait() == 0 and not agent.statuses
    assert agent.start_executor(patched("m._IDLE_SECONDS = 0.3")).wait() == 0


def test_an_error_in_the_stop_path_still_kills_reports_and_exits(agent):
    """AURORA-1955."""
    agent.launch("sleep 1000")
    executor = agent.start_executor(patched("import executor.backends.container as c; c.Exec.stop = None"))
    agent.wait_for("TASK_RUNNING"), agent.events.put({"type": "KILL", "kill": {"task_id": {"value": "t"}}})
    assert "cannot supervise the task" in agent.wait_for("TASK_FAILED")["message"]
    assert executor.wait() == 0


def test_what_is_unacknowledged_is_in_the_next_subscription(agent):
    agent.acknowledges = False
    agent.launch(WAIT)
    executor = agent.start_executor()
    agent.wait_for("TASK_RUNNING")
    agent.refusals["SUBSCRIBE"] += [answer(503)] * 10_000
    agent.events.put(None), (agent.folder / "sandbox/go").touch()
    eventually(lambda: "TASK_FINISHED" in (agent.folder / "gpuexec.log").read_text())
    agent.acknowledges = True
    agent.refusals["SUBSCRIBE"].clear()
    assert executor.wait() == 0
    again = agent.of_type("SUBSCRIBE")[-1]
    assert [u["status"]["state"] for u in again["unacknowledged_updates"]] == [
        "TASK_STARTING",
        "TASK_RUNNING",
        "TASK_FINISHED",
    ]
    assert [task["task_id"]["value"] for task in again["unacknowledged_tasks"]] == ["t"] and len(
        agent.statuses
    ) == 3


def test_refusals_and_broken_streams_are_retried(agent):
    agent.refusals["SUBSCRIBE"] += [
        answer(404),
        answer(503),
        STREAM + b'9\r\n99\n{"type',
        STREAM + b"3\r\nx\ny\r\n",
        b"garbage\r\n\r\n",
        b"",
    ]
    agent.refusals["UPDATE"] += [answer(503), b""]
    agent.launch("true")
    assert agent.start_executor().wait() == 0
    assert [status["state"] for status in agent.statuses] == [
        "TASK_STARTING",
        "TASK_RUNNING",
        "TASK_FINISHED",
    ]


@pytest.mark.parametrize(
    "env",
    [{"MESOS_RECOVERY_TIMEOUT": "500ms"}, {"MESOS_CHECKPOINT": "0"}],
    ids=["recovery-timeout", "no-checkpoint"],
)
def test_an_agent_that_stays_away_ends_the_task(agent, env):
    """MESOS-6370."""
    agent.launch(WAIT)
    executor = agent.start_executor(**env)
    assert executor.stdout.readline() == "ready\n"
    agent.refusals["SUBSCRIBE"] += [answer(503)] * 10_000
    agent.events.put(None)
    assert (executor.stdout.read(), executor.wait()) == ("caught\n", 1)


def test_shutdown_first_and_a_second_task(agent):
    agent.launch(WAIT), agent.launch("true", "second")
    executor = agent.start_executor()
    assert "only one task" in agent.wait_for("TASK_FAILED")["message"]
    agent.wait_for("TASK_RUNNING"), agent.events.put({"type": "SHUTDOWN"})
    assert agent.wait_for("TASK_KILLED")["task_id"]["value"] == "t" and executor.wait() == 0


def test_outside_mesos_it_says_what_it_is(host):
    result = host.call("gpuexec-executor")
    assert (result.returncode, "A Mesos agent starts gpuexec-executor" in result.stderr) == (2, True)
