"""What an executor in its own root filesystem leaves on the agent's disk."""

from support import eventually
from support.host import STATE

SHARED = {"own_rootfs": True, "volumes": [{"host_path": STATE, "container_path": STATE, "mode": "RW"}]}
WRITE = "echo data > /written; echo ready; sleep 1000"


def destroyed(framework, **options):
    host = framework.cluster.host
    task = framework.launch({"command": WRITE}, taskfs="driverless", gpus=3, **options)
    task.wait_for_output("ready")
    pids = " ".join(str(pid) for pid, line in host.processes().items() if "gpuexec-guard" in line)
    executor = min(pid for pid, line in host.processes().items() if line.endswith("gpuexec-executor "))
    host.sh(f"kill -9 {pids} {executor}")
    task.until("TASK_FAILED")
    return task


def run_another(framework, *volumes):
    options = SHARED | {"volumes": [*SHARED["volumes"], *volumes]}
    framework.launch({"command": "true"}, taskfs="driverless", gpus=3, **options).until("TASK_FINISHED")
    framework.cluster.wait_until_idle()


def private_folders(task):
    return [path.name for path in task.sandbox.glob(".gpuexec/*")]


def test_the_next_executor_keeps_a_destroyed_ones_root_in_its_sandbox_and_removes_the_rest(
    cluster, framework
):
    task = destroyed(framework, **SHARED)
    assert list(cluster.host.path(STATE).glob("tasks/*/upper/written"))
    run_another(framework, {"host_path": "/", "container_path": "/host", "mode": "RW"})
    assert (task.sandbox / ".gpuexec/kept/root/written").exists() and not cluster.host.snapshot()["files"]


def test_files_in_a_sandbox_that_it_cannot_see_are_left_for_the_host(cluster, framework):
    task = destroyed(framework)
    run_another(framework)
    assert list(task.sandbox.glob(".gpuexec/*/upper/written"))
    assert cluster.host.json("ps") == []
    assert private_folders(task) == ["kept"] and not cluster.host.snapshot()["files"]
    assert (task.sandbox / ".gpuexec/kept/root/written").exists()


def test_with_no_shared_state_the_image_goes_with_the_task_and_a_deep_tree_stays(framework, agent_images):
    image = {"host_path": str(agent_images / "driverless.tar"), "container_path": "/image.tar", "mode": "RO"}
    deep = "cd /; mkdir -p $(printf 'd/%.0s' $(seq 1200)); echo ready; cd $MESOS_SANDBOX"
    job = {"image": "/image.tar", "command": f"set -e; {deep}; until [ -e go ]; do sleep 0.05; done"}
    task = framework.launch(job, own_rootfs=True, volumes=[image])
    task.wait_for_output("ready")
    assert list(task.sandbox.glob(".gpuexec/state/images/layers/*"))
    (task.sandbox / "sandbox/go").touch()
    task.until("TASK_FINISHED")
    eventually(lambda: private_folders(task) == ["kept"], "the state folder to go")
    assert (task.sandbox / ".gpuexec/kept/root" / "/".join("d" * 1200)).is_dir()
