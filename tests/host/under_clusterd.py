"""The executor with the view of cgroup v2 that clusterd gives it. test_cgroup_v2.py runs this in its guest.

The view is that of Mesos's cgroups2 isolator, which clusterd inherits. The cgroup namespace is made while
the process is still in the agent's cgroup. Then the process is moved to CONTAINER/leaf, the only cgroup mounted.
"""

import base64
import json
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
from host.test_scripted_agent import Agent
from support import eventually

CONFIGS = Path(__file__).parents[2] / "configs"
TOP = "/sys/fs/cgroup"
SHARED = ("/var/lib/gpuexec", "/etc/gpuexec")
# Descriptor 3 stands for the agent, which moves the process from outside the new namespace.
START = """mkdir -p {box}/leaf; echo {controllers} > {box}/cgroup.subtree_control
exec 3> {box}/leaf/cgroup.procs
exec unshare --cgroup --mount --pid --fork --mount-proc sh -ec '
  echo 0 >&3; exec 3>&-; mount --bind {box}/leaf /mnt; umount {top}; mount --move /mnt {top}
  grep -q ^0::/../ /proc/self/cgroup; gpuexec-executor; exit'"""


@pytest.fixture(scope="module")
def clusterd_host(boot_for_module):
    return boot_for_module(gpus=1, imex_channels=1)


@pytest.fixture
def start(clusterd_host, folder, own_rootfs):
    """Starts an executor that has one GPU task, in a container with these controllers."""
    with ExitStack() as stack:

        def start(name, controllers, command):
            agent = Agent(clusterd_host, folder)
            shared = [{"container_path": path, "host_path": path, "mode": "RW"} for path in SHARED]
            agent.subscribed = {"executor_info": {"container": {"type": "MESOS", "volumes": shared}}}
            for step in (agent.server_close, agent.shutdown, lambda: agent.events.put(None)):
                stack.callback(step)
            job = json.dumps({"image": str(own_rootfs), "command": command})
            task = {
                "task_id": {"value": name},
                "data": base64.b64encode(job.encode()).decode(),
                "resources": [
                    {"name": kind, "type": "SCALAR", "scalar": {"value": amount}}
                    for kind, amount in (("gpus", 1), ("mem", 256))
                ],
            }
            agent.events.put({"type": "LAUNCH", "launch": {"task": task}})
            script = START.format(box=f"{TOP}/{name}", controllers=shlex.quote(controllers), top=TOP)
            return agent, agent.start_executor(("sh", "-ec", script), MESOS_DIRECTORY=f"/unseen/{name}")

        yield start


def finished(agent, executor):
    stdout, stderr = executor.communicate()
    assert [status["state"] for status in agent.statuses[-1:]] == ["TASK_FINISHED"], (agent.statuses, stderr)
    return stdout.splitlines()


def test_the_hardened_profile_and_the_gpu_of_a_destroyed_executor(clusterd_host, start, folder):
    host = clusterd_host
    host.configure((CONFIGS / "hardened.toml").read_text())
    limits = f"echo $(cat {TOP}/pids.max {TOP}/memory.max)"
    agent, executor = start("first", "+cpu +memory +pids", f"{limits}; exec sleep 1000")
    eventually(lambda: len(agent.statuses) > 1 or executor.poll() is not None, "the launch", 300)
    assert [status["state"] for status in agent.statuses[1:]] == ["TASK_RUNNING"], agent.statuses
    assert executor.stdout.readline() == f"8194 {256 << 20}\n"
    assert "not enforced: pids" not in (folder / "gpuexec.log").read_text()

    (box := host.path(f"{TOP}/first")).joinpath("cgroup.kill").write_text("1")
    executor.wait()
    eventually(lambda: "populated 0" in (box / "cgroup.events").read_text())
    assert host.snapshot()["files"] and list(box.glob("leaf/gpuexec-*/task"))

    # This agent has no cgroups/pids, and its executor cannot see the first one's cgroups.
    assert finished(*start("second", "+cpu +memory", "probe cuda")) == ["error=0 devices=1"]
    assert "not enforced: pids. The agent's --isolation needs cgroups/pids" in (
        (folder / "gpuexec.log").read_text()
    )
    assert not host.snapshot()["files"] and not list(box.glob("leaf/gpuexec-*/task"))
    assert [path.name for path in folder.glob(".gpuexec/*")] == ["kept"]


def test_the_training_profile(clusterd_host, start):
    host, node = clusterd_host, "/sys/devices/system/node"
    host.configure('runtime.program = "runc"\n' + (CONFIGS / "training.toml").read_text())
    host.sh(f"mount -t tmpfs tmpfs {node}; mkdir {node}/node0; echo 1 > {node}/node0/cpulist")
    command = "grep Cpus_allowed_list /proc/self/status | cut -f2"
    assert finished(*start("training", "+cpu +cpuset +memory", command)) == ["1"]
