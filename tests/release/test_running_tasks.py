"""Today's commands reach a task that the newest release started, and that is still running."""

import pytest
from support import assert_refused, eventually

from release.releases import PREFIX, SECOND

# The task ends with 7 on SIGUSR1, and with 0 on the stop signal.
SCRIPT = """trap 'exit 7' USR1; trap 'echo stopping; exit 0' TERM
echo early > $GPUEXEC_OUTPUT/model; echo elsewhere > /note; echo ready
while :; do sleep 0.05; done"""


@pytest.fixture(scope="module")
def installed(_shared_host):
    if not SECOND.is_in_git():
        pytest.skip(f"this checkout's history does not have {SECOND.commit}")
    SECOND.install(_shared_host)


@pytest.fixture
def start(host, installed, rootfs):
    """Returns a function that starts a task with the release's `gpuexec run`."""

    def started(name, *flags):
        words = f"--name={name}", "--image", rootfs, *flags, "--", "sh", "-c", SCRIPT
        task = host.spawn(f"{PREFIX}/bin/gpuexec", "run", *words)
        assert task.stdout.readline() == "ready\n", task.stderr.read()
        return task

    return started


def test_ps_exec_logs_and_cp_reach_it_and_kill_ends_it(host, start):
    task = start("reached", "--gpus=1")
    [listed] = eventually(lambda: [each for each in host.json("ps") if each["gpu_usage"]])
    assert (listed["name"], listed["state"], len(listed["gpus"])) == ("reached", "running", 1)
    assert listed["memory"] > 0

    assert host.output("gpuexec", "exec", "reached", "probe", "cuda") == "error=0 devices=1\n"
    flags = "-i", "-u", "alice", "-w", "/etc", "-e", "WORD=given"
    script = "echo $(id -u) $PWD $WORD $(cat); exit 3"
    inside = host.gpuexec("exec", *flags, "reached", "sh", "-c", script, input="typed")
    assert (inside.returncode, inside.stdout) == (3, "1000 /etc given typed\n"), inside.stderr
    assert host.output("gpuexec", "logs", "reached") == "ready\n"
    assert host.output("gpuexec", "cp", "reached:output/model", "-") == "early\n"
    assert host.output("gpuexec", "cp", "reached:/note", "-") == "elsewhere\n"

    follower = host.spawn("gpuexec", "logs", "-f", "reached")
    assert follower.stdout.readline() == "ready\n"
    host.output("gpuexec", "kill", "reached")
    assert follower.communicate(timeout=30)[0] == "stopping\n"
    code = task.wait()
    [ended] = host.json("ps", "reached")
    assert (ended["cause"], ended["exit_code"]) == ("killed", code)
    assert host.output("gpuexec", "cp", "reached:output/model", "-") == "early\n"


def test_stop_ends_it(host, start):
    task = start("stopped")
    assert host.output("gpuexec", "stop", "stopped") == "stopped\n"
    assert task.communicate(timeout=30)[0] == "stopping\n"


def test_a_signal_reaches_it_and_wait_gives_its_exit_code(host, start):
    task, waiter = start("awaited"), host.spawn("gpuexec", "wait", "awaited")
    host.output("gpuexec", "kill", "-s", "USR1", "awaited")
    assert (waiter.communicate(timeout=30)[0], task.wait()) == ("7\n", 7)


def test_a_new_task_respects_its_lease_and_gets_the_gpu_after_it(host, start, rootfs):
    task = start("holder", "--gpus=device=0")
    assert host.says(rootfs, "echo /dev/nvidia?", "--gpus=1") == ["/dev/nvidia1"]
    assert_refused(host.run(rootfs, ":", "--gpus=device=0"), "holder")
    words = "--image", rootfs, "--gpus=device=0", "--wait=1m", "--", "sh", "-c", "echo /dev/nvidia?"
    queued = host.spawn("gpuexec", "run", *words)
    assert "waiting" in queued.stderr.readline()
    host.output("gpuexec", "kill", "holder")
    task.wait()
    assert (queued.communicate(timeout=30)[0], queued.returncode) == ("/dev/nvidia0\n", 0)


def test_its_gpu_is_recovered_when_its_supervisor_and_its_guard_are_killed(host, start, rootfs):
    task = start("crashed", "--gpus=all")
    [guard] = [pid for pid, line in host.processes().items() if "gpuexec-guard" in line]
    host.sh(f"kill -9 {guard}")
    task.kill(), task.wait()
    assert host.says(rootfs, "echo /dev/nvidia?", "--gpus=all") == ["/dev/nvidia0 /dev/nvidia1"]
    assert host.json("ps", "crashed")[0]["state"] == "lost"
    assert [row["tasks"] for row in host.json("usage", "--by=name") if row["name"] == "crashed"] == [1]
