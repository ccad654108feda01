"""Stops through a real master and agent: checkpoints, warnings, graces, and what the ends are called."""

import json
import shutil
import subprocess

import pytest
from support import assert_refused, eventually, need
from support.cluster import MASTER
from support.trainer import build_trainer

SAVED = "signal 15\nsaved\n"
STUBBORN = "--", "sh", "-c", "trap 'echo term' TERM; echo up; while :; do sleep 0.1; done"


@pytest.fixture
def trainer(workspace):
    return build_trainer(workspace)


def start(cluster, *argv):
    return cluster.host.spawn("gpuexec", "submit", "--master", MASTER, *argv)


def newest_job(cluster):
    return cluster.host.json("ps", "--jobs", "--all")[0]["id"]


def test_a_trainer_that_mesos_kills_saves_with_its_workers_alive_and_resumes(framework, trainer, folder):
    shutil.copy(trainer, folder)
    volumes = [{"host_path": str(folder), "container_path": "work", "mode": "RW"}]
    job = {"command": "/work/trainer /work/step; echo no", "volumes": ["work:/work"]}
    for step, own_rootfs in enumerate([False, True]):
        task = framework.launch(job, gpus=1, taskfs="driverless", own_rootfs=own_rootfs, volumes=volumes)
        task.until("TASK_RUNNING")
        task.wait_for_output(f"ready at step {step}"), task.kill(grace=600)
        task.until("TASK_KILLED")
        assert task.read("stdout").endswith(f"step {step}\n{SAVED}")
        assert (folder / "step").read_text() == f"{step + 1}\n"


def test_a_warning_comes_ahead_of_max_completion_time(framework, trainer):
    job = {"command": f"{trainer}; echo next", "warn_signal": "USR1@59m58s"}
    task = framework.launch(job, max_completion_time={"nanoseconds": 3600 * 10**9})
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("signal 10\nsaved\nnext\n")
    end = framework.launch(job).until("TASK_FAILED")
    assert (end.reason, "no deadline" in end.message) == ("REASON_TASK_INVALID", True)


def test_submit_refuses_a_warning_with_no_deadline(cluster):
    assert_refused(cluster.submit("--warn-signal=USR1@2m", "--", "true"), "no deadline", code=2)


def test_kill_gives_a_detached_job_more_grace_than_its_own(cluster, trainer):
    job = cluster.submit("-d", "--kill-grace=0", "--", trainer).stdout.strip()
    eventually(lambda: "ready" in cluster.host.output("gpuexec", "logs", job))
    cluster.host.output("gpuexec", "kill", "--grace=10m", job)
    assert cluster.host.output("gpuexec", "logs", job).endswith(SAVED)


@pytest.mark.parametrize("flags", [(), ("--detach",)], ids=["attached", "detached"])
def test_kill_shortens_a_stop_that_is_under_way(cluster, flags):
    host, client = cluster.host, start(cluster, *flags, "--kill-grace=1h", *STUBBORN)
    assert client.stdout.readline()
    job = newest_job(cluster)
    eventually(lambda: "up" in host.output("gpuexec", "logs", job))
    patient = host.spawn("gpuexec", "kill", job)
    eventually(lambda: "term" in host.output("gpuexec", "logs", job))
    host.output("gpuexec", "kill", "--grace=0", job)
    assert (patient.wait(), client.wait()) == (0, 0 if flags else 137)
    assert host.output("gpuexec", "logs", job) == "up\nterm\n"


@pytest.mark.parametrize("flags", [(), ("--detach",)], ids=["attached", "detached"])
def test_a_container_that_the_agent_finds_out_of_memory(cluster, flags):
    need(cluster.has_memory_cgroup, "a v1 memory cgroup")
    host, client = cluster.host, start(cluster, *flags, "-m", "64m", "--", "sh", "-c", "echo up; sleep 1000")
    assert client.stdout.readline()
    # The container's own cgroup is filled from beside the executor.
    host.call(
        "sh",
        "-c",
        "echo $$ > $(dirname /sys/fs/cgroup/memory/mesos/*/gpuexec-*)/cgroup.procs && head -c 400m /dev/zero | tail",
        stderr=subprocess.DEVNULL,
    )
    job = newest_job(cluster)
    [entry] = eventually(lambda: [e for e in host.json("ps", job) if e["state"] == "failed"])
    assert (entry["cause"], entry["exit_code"], "Give it more memory" in entry["message"]) == (
        "oom",
        137,
        True,
    )
    client = host.spawn("gpuexec", "attach", job) if flags else client
    said = client.communicate()[1]
    assert client.returncode == 137 and "ran out of memory" in said and "paths" not in said


def test_a_failed_health_check_says_so(cluster, framework, folder):
    check = {"command": "exit 3", "interval": "20ms", "grace": 0}
    plain = {
        "type": "COMMAND",
        "command": {"value": "exit 3"},
        "delay_seconds": 0,
        "interval_seconds": 0.02,
        "grace_period_seconds": 0,
    }
    job = {"command": "trap 'exit 0' TERM; sleep 1000 & wait"}
    words = "failed its health check: its command exited with status 3"
    for state, task in (
        ("TASK_FAILED", framework.launch(job | {"health_check": check})),
        ("TASK_KILLED", framework.launch(job, health_check=plain)),
    ):
        end = task.until(state)
        assert (words in end.message, end.healthy) == (True, False)
        assert end.reason == "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"
    framework.give_up_offers()
    (path := folder / "job.json").write_text(json.dumps(job | {"health_check": check}))
    for result in (cluster.submit(path), cluster.host.gpuexec("run", path)):
        assert result.returncode == 1 and words in result.stderr
