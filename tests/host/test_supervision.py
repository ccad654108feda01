"""Several processes, checks, stopping, announcing, and the commands that reach a running task."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios
from itertools import count

import pytest
from kazoo.exceptions import NoAuthError
from support import assert_refused, eventually
from support.host import STATE
from support.images import put
from support.services import ZooKeeper

from executor.simulator.scenario import uuid_of

NUMBERS = count()


def until(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


@pytest.fixture
def job(host, rootfs, folder):
    """Starts a job whose working folder is the test's."""

    def start(*flags, **keys):
        name = f"job-{next(NUMBERS)}"
        keys = {"name": name, "image": str(rootfs), "volumes": [f"{folder}:/work"], "workdir": "/work"} | keys
        task = host.spawn("gpuexec", "run", put(folder, f"{name}.json", json.dumps(keys)), *flags)
        task.name = name
        return task

    return start


def process(name, command, **keys):
    return {"name": name, "command": command, "min_duration": 0, **keys}


def test_processes_share_files_shared_memory_ipc_and_gpus(runtime, job):
    seen = "readlink /proc/self/ns/ipc; probe cuda"
    first, second = (
        process("a", f"({seen}) > /dev/shm/a; touch /root-file"),
        process("b", f"({seen}) | cmp - /dev/shm/a && ls /root-file && probe cuda"),
    )
    task = job(processes=[second, first], order=["a", "b"], gpus=1)
    assert (task.communicate(), task.returncode) == (("/root-file\nerror=0 devices=1\n", ""), 0)


def test_retries_and_what_a_failure_says(runtime, job):
    task = job(
        processes=[
            process("flaky", "echo run; kill -9 $$", max_failures=3),
            process("tidy", "echo tidy", final=True),
        ]
    )
    assert task.communicate() == (
        "run\nrun\nrun\ntidy\n",
        "gpuexec: the process 'flaky' was ended by SIGKILL, on run 3\n",
    )
    assert task.returncode == 137
    task = job(processes=[process("typo", ["absent"])])
    assert ("the process 'typo' could not start" in task.communicate()[1], task.returncode) == (True, 127)


def test_what_a_run_leaves_in_its_group_goes_with_it(job):
    check = "for n in $(seq 500); do pidof sleep > /dev/null || exit 0; usleep 20000; done; exit 1"
    assert job(processes=[process("a", "sleep 1000 &"), process("b", check)], order=["a", "b"]).wait() == 0


def test_a_deadline(job):
    task = job("--deadline", "100ms", command="trap '' TERM; sleep 1000")
    assert ("deadline of 0.1 s" in task.communicate()[1], task.returncode) == (True, 137)


def test_a_daemonized_child_and_one_that_changed_its_user_get_sigterm_and_time(runtime, job, folder):
    """AURORA-1808, AURORA-1753, and a child that calls setsid."""
    folder.chmod(0o777)
    put(
        folder,
        "child",
        "#!/bin/sh\ntrap 'sleep 0.3; touch $1-done; exit' TERM; touch $1; while :; do usleep 20000; done",
    )
    task = job(command="(setsid ./child daemon &); su alice -c './child user' & wait", kill_grace=60)
    eventually(lambda: (folder / "daemon").exists() and (folder / "user").exists())
    task.terminate()
    assert task.wait() == 143 and (folder / "daemon-done").exists() and (folder / "user-done").exists()


def test_stopping_goes_calls_then_signal_then_kill_then_finalizers(job, folder):
    put(folder, "cgi-bin/quit", "#!/bin/sh\necho $REQUEST_METHOD >> ../trace; echo")
    main = process(
        "main",
        "trap 'echo term >> trace' TERM; httpd -p 127.0.0.1:$PORT_ADMIN; touch up; while :; do usleep 20000; done",
    )
    calls = [
        {"port": 1, "path": "/nobody-listens", "wait": "1h"},
        {"port": "admin", "path": "/cgi-bin/quit", "wait": "300ms"},
    ]
    task = job(
        processes=[main, process("last", "pidof httpd || echo final >> trace", final=True)],
        ports=["admin"],
        lifecycle=calls,
        kill_grace="500ms",
    )
    eventually((folder / "up").exists), task.terminate()
    assert task.wait() == 143 and (folder / "trace").read_text().split() == ["POST", "term", "final"]


@pytest.mark.parametrize("network", ["host", "none"])
def test_an_http_check_and_the_snooze_file(host, job, folder, network):
    put(folder, "health", "OK\n")
    check = {
        "port": "http",
        "http": "/health",
        "expected_body": "ok",
        "interval": "20ms",
        "grace": "1m",
        "failures": 2,
    }
    task = job(
        command="httpd -f -p 127.0.0.1:{{ports.http}}", ports=["http"], health_check=check, network=network
    )

    def own_log():
        return host.gpuexec("logs", "--executor", task.name).stdout

    eventually(lambda: "says healthy" in own_log())
    host.output(
        "gpuexec",
        "exec",
        task.name,
        "--",
        "sh",
        "-c",
        "touch $MESOS_SANDBOX/.healthchecksnooze; sleep 0.5; echo bad > health; sleep 0.5",
    )
    assert "unhealthy" not in own_log()
    host.gpuexec("exec", task.name, "rm", "/mnt/mesos/sandbox/.healthchecksnooze")
    assert "failed its health check: GET /health gave 'bad'" in task.communicate()[1] and task.returncode == 1


def test_a_command_check_that_hangs_is_killed_and_counts_as_a_failure(runtime, job):
    task = job(
        command="sleep 1000",
        health_check={"command": "sleep 1000", "timeout": "200ms", "interval": "20ms", "grace": 0},
    )
    assert "no answer came within 0.2 s" in task.communicate()[1]


def test_a_task_cannot_aim_its_logs_at_the_host(host, job, folder):
    victim = put(folder, "victim/0/stdout", "safe")
    plant = f"cd $MESOS_SANDBOX/.logs; ln -s {folder}/victim b; mkdir -p c/0; ln -s {victim} c/0/stdout; mkfifo c/0/stderr; rm a/0/stdout; ln -s {victim} a/0/stdout"
    task = job(
        processes=[process("a", plant), process("b", "echo b"), process("c", "echo c")], order=["a", "b", "c"]
    )
    assert (task.communicate()[0], task.returncode, victim.read_text()) == ("b\nc\n", 0, "safe")
    assert host.output("gpuexec", "logs", task.name) == "c\n"


@pytest.mark.parametrize("how", ["command", "processes"])
@pytest.mark.slow
def test_a_gigabyte_of_output_neither_stalls_nor_grows_the_supervisor(host, job, folder, how):
    script = f"echo ready; {until('go')}; dd if=/dev/zero bs=1M count=1024 2> /dev/null; {until('end')}"
    task = job(
        **({"command": script} if how == "command" else {"processes": [process("a", script)]}),
        logs={"max_size": "1m", "backups": 2},
    )

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", open(f"/proc/{task.pid}/status").read())[1])

    assert os.read(task.stdout.fileno(), 6) == b"ready\n"
    before = peak()
    (folder / "go").touch()
    # Nobody reads yet, and the supervisor must still answer.
    assert host.output("gpuexec", "exec", task.name, "echo", "alive") == "alive\n"
    left = 1 << 30
    while left:
        left -= len(os.read(task.stdout.fileno(), 1 << 20))
    assert peak() - before < 4096
    kept = sum(
        p.stat().st_size for p in host.path(f"{STATE}/history/{host.json('ps')[0]['id']}").rglob("stdout*")
    )
    (folder / "end").touch()
    assert task.wait() == 0 and 2 << 20 <= kept < 4 << 20


def test_ps_logs_and_kill(host, job, folder):
    host.configure('gpu.health.sample_interval = "20ms"'), host.sh("gpuexec-sim load 0 50 2g")
    task = job(
        command=f"trap 'echo usr1' USR1; echo out; echo err >&2; {until('go')} 2> /dev/null; echo later; sleep 1000",
        gpus=1,
        name='a "name"',
    )
    [entry] = eventually(lambda: [e for e in host.json("ps") if e["gpu_usage"] and e["gpus"]])
    assert (entry["state"], entry["gpus"], entry["cpu_seconds"] > 0, entry["memory"] > 0) == (
        "running",
        [uuid_of(0)],
        True,
        True,
    )
    assert re.search(rf'{entry["id"]} +a "name" +running .* 50% 2 GiB', host.output("gpuexec", "ps"))
    labels = f'id="{entry["id"]}",name="a \\"name\\"",mesos_task_id="",gpu="{uuid_of(0)}"'
    assert f"gpuexec_task_gpu_utilization_ratio{{{labels}}} 0.5\n" in host.output(
        "gpuexec", "ps", "--prometheus"
    )

    follower = host.spawn("gpuexec", "logs", "-f", entry["id"][:5])
    assert follower.stdout.readline() == "out\n"
    host.output("gpuexec", "kill", "-s", "usr1", entry["id"])
    assert follower.stdout.readline() == "usr1\n"
    (folder / "go").touch()
    assert follower.stdout.readline() == "later\n"
    host.output("gpuexec", "kill", 'a "name"')
    assert (task.wait(), follower.wait(), follower.stderr.readline(), host.json("ps")) == (
        143,
        0,
        "err\n",
        [],
    )
    assert host.json("ps", "--all")[0]["state"] == "killed"
    assert "granted" in host.output("gpuexec", "logs", "--executor", entry["id"])
    assert_refused(host.gpuexec("kill", entry["id"]), "is not running")
    assert_refused(host.gpuexec("logs", "nothing"), "has no task", code=2)


def test_exec(host, runtime, rootfs):
    task = host.start(rootfs, "--name", "target", "--gpus", "1", "-u", "alice")
    result = host.gpuexec(
        "exec",
        "-i",
        "-e",
        "A=b",
        "target",
        "sh",
        "-c",
        "cat; whoami; echo $A; probe cuda; exit 5",
        input="in\n",
    )
    assert (result.returncode, result.stdout) == (5, "in\nalice\nb\nerror=0 devices=1\n")
    for command, code in (("absent", 127), ("/absent", 127), ("/etc/passwd", 126), ("/etc", 126)):
        assert host.gpuexec("exec", "target", command).returncode == code, command
    client = host.spawn("gpuexec", "exec", "target", "sh", "-c", "echo; exec sleep 1003")
    client.stdout.readline(), client.kill()
    eventually(lambda: "sleep 1003 " not in host.processes().values())
    assert task.communicate("\n") == ("", "") and task.returncode == 0


@pytest.mark.parametrize("command", ["run", "exec"])
def test_a_terminal(host, runtime, rootfs, command):
    target = host.start(rootfs, "--name", "target")
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 33, 99, 0, 0))
    mode, shown = termios.tcgetattr(theirs), b""
    argv = ["run", "-it", "--image", rootfs] if command == "run" else ["exec", "-it", "target"]
    script = "trap 'exit 7' INT; echo ready; read line; stty size; echo got $line > /dev/tty; while :; do usleep 20000; done"
    client = host.spawn(
        "gpuexec", *argv, "--", "sh", "-c", script, stdin=theirs, stdout=theirs, stderr=subprocess.STDOUT
    )
    for expected, typed in ((b"ready", b"hi\r"), (b"33 99\r\ngot hi", b"\x03")):
        while expected not in shown:
            shown += os.read(ours, 1000)
        os.write(ours, typed)
    assert client.wait() == 7 and termios.tcgetattr(theirs) == mode
    os.close(ours), os.close(theirs), target.communicate("\n")


def test_announcing_with_acls_and_rejoining_after_expiry(boot, rootfs, folder):
    host = boot()
    zookeeper, identity = ZooKeeper(host), {"scheme": "digest", "credential": "alice:secret"}
    everything = dict.fromkeys(("read", "write", "create", "delete", "admin"), True)
    auth = put(
        folder, "auth.json", json.dumps({"auth": [identity], "acl": [identity | {"permissions": everything}]})
    )
    host.configure(
        f'[announcer]\nensemble = "{zookeeper.address}"\nauth_file = "{auth}"\nsession_timeout = "1s"\nhostname = "me"'
    )
    task = host.start(
        rootfs, put(folder, "job.toml", 'ports = "http"\nannounce.path = "web/api"'), before="echo $PORT_HTTP"
    )
    with zookeeper.client(auth_data={("digest", "alice:secret")}) as client, zookeeper.client() as stranger:

        def members():
            return client.exists("/aurora/web/api") and client.get_children("/aurora/web/api")

        [first] = eventually(members)
        assert json.loads(client.get(f"/aurora/web/api/{first}")[0])["serviceEndpoint"] == {
            "host": "me",
            "port": int(task.lines[0]),
        }
        with pytest.raises(NoAuthError):
            stranger.get(f"/aurora/web/api/{first}")
        announcer = max(pid for pid, line in host.processes().items() if "job.toml" in line)
        (
            host.sh(f"kill -STOP {announcer}"),
            eventually(lambda: not members()),
            host.sh(f"kill -CONT {announcer}"),
        )
        [second] = eventually(members)
        task.communicate("\n")
        assert second != first and not members()
    host.configure('[announcer]\nensemble = "127.0.0.1:1"\ntimeout = "300ms"')
    assert_refused(host.run(rootfs, "sleep 1000", folder / "job.toml"), "cannot reach ZooKeeper")


@pytest.mark.parametrize(
    ("end", "answer"), [("exit 3", "exited with status 3"), ("sleep 1000", "no answer came")]
)
@pytest.mark.slow
def test_a_failed_check_says_what_its_command_printed_but_no_secret(
    host, rootfs, runtime, folder, end, answer
):
    command = f"seq 50000; echo cannot log in with $KEY >&2; {end}"
    check = {"command": command, "grace": 0, "failures": 1, "timeout": 60 if "exit" in end else 3}
    job = put(folder, "job.json", json.dumps({"health_check": check, "secrets": {"KEY": "text:open-sesame"}}))
    result = host.run(rootfs, "exec sleep 1000", job)
    assert_refused(result, answer, "50000\\ncannot log in with ***", code=1)
