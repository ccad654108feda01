"""The folder that makes gpuexec an agent's command executor, and what gpuexec adds to a plain command."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import LIB64, assert_refused, eventually
from support.cluster import Cluster, Framework, docker_image, scalars
from support.host import STATE
from support.images import put

# It stands in for Mesos's own executor, which the lab lacks, and shows that it was called.
OWN_EXECUTOR = '#!/bin/sh\necho "own $1 $LD_LIBRARY_PATH"'
# It stands in for the agent's switchboard, which the lab lacks too.
ON_A_TERMINAL = f"""#!{sys.executable}
import fcntl, os, pty, struct, sys, termios
child, terminal = pty.fork()
if child == 0:
    os.execv(sys.argv[0] + ".real", [*sys.argv, "--tty_slave_path=" + os.ttyname(0)])
while b"ready" not in (said := os.read(terminal, 999)):
    os.write(1, said)
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 99, 0, 0))
os.write(terminal, b"typed\\r")
while True:
    os.write(1, os.read(terminal, 999))"""


def mesos_folder(folder):
    (source := folder / "mesos programs").mkdir()
    for program in Path(shutil.which("mesos-containerizer")).parent.iterdir():
        (source / program.name).symlink_to(program)
    put(source, "mesos-executor", OWN_EXECUTOR)
    return source


def bundle(host, source, target):
    return host.gpuexec("bundle", "launcher-dir", "--from", source, "-o", target)


@pytest.fixture(scope="module")
def agent(boot_for_module, agent_images):
    host = (cluster := Cluster(boot_for_module("--cgroup-v1"), agent_images)).host
    host.as_user(65534)
    assert bundle(host, mesos_folder(host.folder), host.folder / "launcher").returncode == 0
    cluster.restart_agent(launcher_dir=host.folder / "launcher")
    return cluster


@pytest.fixture
def send(agent):
    framework = Framework(agent)

    def send(line, image=None, gpus=1, variables=(), **command):
        def build(offer, task_id):
            listed = [{"name": name, "value": str(value)} for name, value in dict(variables).items()]
            return {
                "name": "plain",
                "task_id": {"value": task_id},
                "agent_id": offer["agent_id"],
                "resources": scalars(cpus=0.5, mem=128, gpus=gpus),
                "command": {"value": line, "environment": {"variables": listed}, **command},
            } | ({"container": {"type": "MESOS", "mesos": {"image": docker_image(image)}}} if image else {})

        return framework.launch_info(build, {"gpus": gpus, "cpus": 1})

    yield send
    framework.close(), agent.host.configure(""), agent.wait_until_idle()


def test_a_plain_command_gets_the_whole_driver_and_is_in_ps_and_the_ledger(agent, send, folder):
    task = send(
        f"echo w > model; ls {LIB64} | grep nvvm; nvidia-smi -L; sleep 999", "driverless", user="nobody"
    )
    task.wait_for_output("GPU-")
    assert "libnvidia-nvvm" in task.read("stdout") and task.read("model") == "w\n"
    assert agent.host.output("gpuexec", "cp", f"{task.id}:model", "-") == "w\n"
    assert "GPU-" in agent.host.output("gpuexec", "logs", task.id)
    assert [path.name for path in task.sandbox.glob(".*")] == []
    agent.host.output("gpuexec", "kill", task.id)
    assert task.until("TASK_KILLED") and task.states[-2] == "TASK_KILLING"
    assert f'"mesos_task_id":"{task.id}"' in agent.host.sh(f"cat {STATE}/ledger/*")


def test_a_gpus_fault_fails_a_plain_command(agent, send):
    (task := send("echo up; sleep 999", gpus=2)).wait_for_output("up")
    eventually(lambda: agent.host.call("gpuexec-sim", "xid", "0", "79").returncode == 0)
    last = task.until("TASK_FAILED")
    assert last.label("cause") == "gpu_fault" and "79" in last.message
    agent.host.output("gpuexec", "gpus", "clear")


@pytest.mark.parametrize("image", [None, "driverless"])
def test_a_task_with_no_gpu_goes_to_mesos_own_executor(send, image):
    (task := send("echo ours", image, gpus=0, variables={"LD_LIBRARY_PATH": "/mine"})).until()
    assert "own --launcher_dir=" in task.read("stdout") and task.read("stdout").endswith(" /mine\n")
    assert not task.read("gpuexec.log")


def test_a_tasks_variables_and_files_reach_it_and_do_not_steer_the_executor(agent, send, folder):
    agent.host.configure('policy.users = ["65534"]')
    put(folder, "lib/msgspec.py", f"open('{folder}/imported', 'w')"), put(folder, "open.toml", "")
    variables = {
        **dict.fromkeys(("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "TMPDIR"), folder / "lib"),
        **dict.fromkeys(("GPUEXEC_STATE_DIR", "MESOS_DIRECTORY"), folder / "state"),
        "GPUEXEC_CONFIG": folder / "open.toml",
        "a.b": "dotted",
    }
    task = send("env", "driverless", variables=variables, user="nobody", shell=False, arguments=["env"])
    task.until("TASK_FINISHED")
    seen = dict(line.split("=", 1) for line in task.read("stdout").splitlines() if "=" in line)
    assert all(str(value) in seen[name].split(":") for name, value in variables.items())
    assert not [name for name in seen if name.startswith(("GPUEXEC_ORIGINAL", "LC_"))]
    assert sorted(os.listdir(folder)) == ["lib", "open.toml"]
    assert "policy.users" in send("true", "driverless", variables=variables).until("TASK_FAILED").message


def test_with_no_image_an_ordinary_user_gets_the_driver_too(send):
    (task := send(f"id -u; ls {LIB64}; echo w > model", user="nobody")).until("TASK_FINISHED")
    assert "65534\n" in task.read("stdout") and "libcuda.so.1" in task.read("stdout") and task.read("model")
    eventually(lambda: not list(task.sandbox.glob(".gpuexec/*")), "its state folder to go")


def test_a_command_gets_the_agents_terminal(agent, send):
    script = agent.folder / "launcher/mesos-executor"
    script.rename(real := script.with_suffix(".real")), put(script.parent, script.name, ON_A_TERMINAL)
    try:
        line = 'echo ready; read word; until [ "$(stty size)" = "33 99" ]; do sleep .1; done; tty; echo "got $word"'
        (task := send(line, "driverless")).until("TASK_FINISHED")
        task.wait_for_output("got typed")
        assert "/dev/pts/" in task.read("stdout")
    finally:
        real.rename(script)


def test_doctor_notices_an_upgrade_of_mesos_and_the_same_command_renews_the_folder(boot, folder):
    host, source, target = boot(), mesos_folder(folder), folder / "launcher"

    def finding():
        return next(each for each in host.json("doctor")["findings"] if each["check"] == "launcher")

    assert bundle(host, source, target).returncode == 0 and finding()["status"] == "ok"
    put(source, "mesos-new-helper"), (source / "mesos-fetcher").unlink()
    stale = finding()
    assert stale["status"] == "fault" and "mesos-fetcher, mesos-new-helper" in stale["detail"]
    host.sh(stale["remedy"].split("`")[1])
    assert finding()["status"] == "ok" and set(os.listdir(target)) == {*os.listdir(source), ".gpuexec.json"}
    assert_refused(bundle(host, source, source), "gpuexec did not make it", code=2)
    assert_refused(bundle(host, target, folder / "other"), "is not the folder of Mesos's programs", code=2)
    assert (source / "mesos-executor").read_text() == OWN_EXECUTOR
