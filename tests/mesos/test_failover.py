"""A job outlives its masters, its agents and its scheduler."""

import json
import signal
from collections import Counter

import pytest
from support import assert_refused, eventually
from support.cluster import MASTER, ZOOKEEPER
from support.services import ZooKeeper
from support.tls import TlsFront

from executor.scheduler.pools.mesos.api.access import Access
from executor.scheduler.store.records import Destination


def written(path):
    return path.read_text().split() if path.exists() else []


@pytest.mark.timeout(400)
def test_fifty_instances_finish_once_although_leader_agent_and_scheduler_are_killed(new_fleet, folder):
    fleet, done = new_fleet(address=ZOOKEEPER), folder / "done"
    ZooKeeper(fleet.host)
    elected = {"zk": ZOOKEEPER, "quorum": 2, "zk_session_timeout": "4secs"}
    masters = {port: fleet.spawn_master(f"master{port}", port=port, **elected) for port in (5050, 5060, 5070)}
    fleet.start_agent("a"), fleet.start_agent("b")
    script = "probe cuda && echo {{instance}} >> /out/done"
    job = (
        "--taskfs=driverless",
        "--instances=50",
        "--gpus=1",
        "-v",
        f"{folder}:/out",
        "--",
        "sh",
        "-c",
        script,
    )
    with open(folder / "client.log", "w") as log:
        client = fleet.start(*job, stdout=log, stderr=log)

    def after(count):
        eventually(
            lambda: len(written(done)) >= count or client.poll() is not None, f"{count} to finish", 120
        )
        assert client.poll() is None, (folder / "client.log").read_text()

    after(8)
    masters.pop(fleet.ask("GET_MASTER")["master_info"]["port"]).kill()
    after(20)
    fleet.agents["a"].kill(), fleet.agents["a"].wait()
    after(len(written(done)) + 4)
    fleet.start_agent("a")
    after(34)
    client.kill(), client.wait(), fleet.host.kill_scheduler()
    [entry] = fleet.host.json("ps", "--jobs")
    assert entry["instances"]["waiting"] and not entry["attached"]
    result = fleet.host.gpuexec("attach", entry["id"])
    assert result.returncode == 0, result.stderr
    assert Counter(written(done)) == {str(number): 1 for number in range(50)}
    instances = fleet.host.json("ps", entry["id"])
    assert {(i["state"], i["retries"]) for i in instances} == {("finished", 0)}
    assert {i["hostname"] for i in instances} == {"agent-a", "agent-b"}

    # Each of the others is found by a redirect, if it does not lead.
    for port in masters:
        assert fleet.submit(f"--master=127.0.0.1:1,127.0.0.1:{port}", "--", "echo", "hi").stdout == "hi\n"
    fleet.wait_until_no_framework(f"127.0.0.1:{port}")
    assert_refused(fleet.submit("--master=zk://127.0.0.1/absent", "--", "true"), "ZooKeeper has no /absent")


def test_a_lost_agents_task_moves_for_free_and_is_killed_when_the_agent_returns(new_fleet, folder):
    (fleet := new_fleet()).spawn_master("master", agent_ping_timeout="1secs", max_agent_ping_timeouts=3)
    fleet.start_agent("a")
    script = f"trap 'touch {folder}/$1; exit' TERM; echo $1; until [ -e {folder}/go ]; do sleep 0.05; done"
    client = fleet.start("--gpus=1", "--", "sh", "-c", script, "sh", "{{task_id}}")
    first = client.stdout.readline().strip()
    fleet.start_agent("b")
    fleet.agents["a"].send_signal(signal.SIGSTOP)
    assert client.stdout.readline().strip() == first.removesuffix("1") + "2"
    fleet.agents["a"].send_signal(signal.SIGCONT)
    eventually((folder / first).exists, "the first attempt to be killed", 60)
    (folder / "go").touch()
    assert (
        client.wait() == 0
        and "launched again, because the task ended as TASK_UNREACHABLE" in client.stderr.read()
    )


def test_a_task_that_ended_unheard_is_not_run_again_when_its_agent_is_gone(new_fleet, folder):
    (fleet := new_fleet()).spawn_master("master")
    fleet.start_agent("a")
    script = f"until [ -e {folder}/go ]; do sleep 0.05; done; echo ran >> {folder}/runs"
    job = fleet.submit("--detach", "--", "sh", "-c", script).stdout.strip()
    fleet.host.kill_scheduler()
    (folder / "go").touch()
    eventually(lambda: [task["state"] for task in fleet.listed("tasks")] == ["TASK_FINISHED"])
    fleet.agents["a"].send_signal(signal.SIGUSR1)
    eventually(lambda: not fleet.listed("agents"), "the agent to leave")
    fleet.agents["a"].kill(), fleet.start_agent("b")
    result = fleet.host.gpuexec("attach", job)
    assert result.returncode == 125 and "may be cut short" in result.stderr
    assert (written(folder / "runs"), fleet.states(job)) == (["ran"], ["finished"])


def test_an_agent_that_cannot_start_the_job_is_passed_over(new_fleet):
    (fleet := new_fleet()).spawn_master("master")
    fleet.start_agent("a", executor_environment_variables='{"GPUEXEC_CONFIG": "/etc/gpuexec/broken.toml"}')
    (
        fleet.host.configure(""),
        fleet.host.path("/etc/gpuexec/broken.toml").write_text('runtime.program = "absent"'),
    )
    fleet.start_agent("b")
    result = fleet.submit("--instances=5", "--gpus=1", "--", "echo", "hi")
    assert result.returncode == 0 and result.stdout.count("hi") == 5, result.stderr
    assert "on agent-a: it is launched again, because no OCI runtime" in result.stderr
    assert_refused(fleet.submit("--constraint=hostname=agent-a", "--", "true"), "no OCI runtime")


def test_roles_reservations_credentials_and_https(new_fleet, folder):
    fleet, login = new_fleet(), {"principal": "ada", "secret": "two words"}
    (everyone := folder / "all.json").write_text(json.dumps({"credentials": [login]}))
    (mine := folder / "mine").write_text("\ufeffada two words\r\n")
    guarded = {"authenticate_http_readwrite": "true", "authenticate_http_readonly": "true"}
    basic = {"authenticate_http_frameworks": "true", "http_framework_authenticators": "basic"}
    fleet.spawn_master("master", credentials=everyone, **guarded, **basic)
    resources = "gpus:2;cpus(ml):1;cpus:1;mem(ml):4096;ports(ml):[7000-7000];ports:[6000-6001]"
    fleet.start_agent("a", hostname="127.0.0.9", resources=resources, http_credentials=everyone, **guarded)
    fleet.access = Access(Destination(master=MASTER, credential=str(mine)))
    (job := folder / "job.yaml").write_text("ports: [a, b]\ngpus: 1\ncommand: echo $PORT_A $PORT_B")

    assert_refused(fleet.submit(job), "401 Unauthorized", "--credential")
    assert_refused(fleet.submit(job, "--credential", mine, "--wait=1s"), "needs 1.1 CPUs")
    with TlsFront(fleet.host, folder, "127.0.0.9", {5050: MASTER, 5051: "127.0.0.2:5051"}) as front:
        secure = job, "--role=ml", "--master=https://127.0.0.9"
        env = {"GPUEXEC_PRINCIPAL": "ada", "GPUEXEC_SECRET": "two words"}
        assert_refused(fleet.submit(*secure, env=env), "certificate of 127.0.0.9:5050 is not trusted")
        result = fleet.submit(*secure, "--ca-file", front.authority, env=env)
        assert (result.returncode, result.stdout) == (0, "7000 6000\n"), result.stderr
