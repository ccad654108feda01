"""RDMA devices in each deployment, on an agent that has the flags that `doctor` prints, and on one without."""

import pytest
from support.cluster import Framework
from support.plain_tasks import PlainCluster, PlainFramework, output
from support.rdma import SEES, adapter, add_adapters, allowed_devices

HOST_ROOT = {"host_path": "/", "container_path": "/host", "mode": "RW"}
DEPLOYMENTS = {
    "host": {},
    "own root": {"own_rootfs": True, "volumes": [HOST_ROOT]},
    "own root that shares nothing": {"own_rootfs": True},
}
SCRIPT = f"{SEES}; probe open /dev/infiniband/uverbs0"
# An executor in its own root has the machine's /sys, so it knows the simulated device only by its node.
GIVEN = " / rdma_cm uverbs0\n/dev/infiniband/uverbs0 allowed\n"


def _start(boot, agent_images):
    host = add_adapters(boot("--cgroup-v1", gpus=1), adapter("mlx5_0"))
    return PlainCluster(host, agent_images, "gpuexec")


@pytest.fixture(scope="module")
def advised(boot_for_module, agent_images):
    cluster = _start(boot_for_module, agent_images)
    isolation = f"{cluster.isolation},linux/devices"
    cluster.restart_agent(allowed_devices=allowed_devices(cluster.host), isolation=isolation)
    return cluster


def ended(cluster, job, deployment, gpus=1, state="TASK_FINISHED"):
    framework = Framework(cluster)
    task = framework.launch(job, gpus=gpus, taskfs="driverless", **DEPLOYMENTS[deployment])
    task.last = task.until(state)
    framework.close(), cluster.wait_until_idle()
    return task


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_a_custom_executor_with_the_doctors_flags(advised, deployment):
    assert ended(advised, {"command": SCRIPT}, deployment).read("stdout").endswith(GIVEN)


@pytest.mark.parametrize("image", [None, "driverless"])
def test_the_command_executor_with_the_doctors_flags(advised, rootfs, image):
    framework = PlainFramework(advised)
    task = framework.start(SCRIPT if image else f"PATH=$PATH:{rootfs}/bin; {SCRIPT}", image)
    assert output(task) == f"mlx5_0{GIVEN}".splitlines()
    framework.close(), advised.wait_until_idle()


def test_the_doctors_flags_serve_a_config_that_lists_the_whole_folder(boot, agent_images):
    cluster = _start(boot, agent_images)
    cluster.host.configure('filesystem.devices = ["/dev/infiniband"]')
    cluster.restart_agent(allowed_devices=allowed_devices(cluster.host))
    for deployment in ("host", "own root"):
        seen = ended(cluster, {"command": SEES}, deployment).read("stdout")
        assert seen.endswith(" / issm0 rdma_cm umad0 uverbs0\n")


def test_without_the_flags_a_task_runs_and_is_told(boot, agent_images):
    cluster = _start(boot, agent_images)
    for deployment in ("host", "own root"):
        task = ended(cluster, {"command": SEES}, deployment)
        assert task.read("stdout").endswith("/\n")
        assert "gets no RDMA device" in task.read("stderr") and "`gpuexec doctor`" in task.read("stderr")
    task = ended(cluster, {"command": SEES, "rdma": "all"}, "host", state="TASK_FAILED")
    assert "mlx5_0 is closed to gpuexec" in task.last.message


def test_an_executor_in_its_own_root_takes_devices_from_the_hosts_dev(boot, agent_images):
    """This agent allows the nodes, but lacks the isolator that would put them in the executor's /dev."""
    cluster = _start(boot, agent_images)
    cluster.host.sh("mknod -m 666 /dev/gdrdrv c 231 200; mknod -m 666 /dev/closed c 231 201")
    cluster.host.configure('filesystem.devices = ["/dev/gdrdrv"]')
    cluster.restart_agent(allowed_devices=allowed_devices(cluster.host))
    cluster.host.configure('filesystem.devices = ["/dev/gdrdrv", "/dev/closed", "/dev/not-on-this-host"]')
    task = ended(cluster, {"command": f"probe open /dev/gdrdrv; {SCRIPT}"}, "own root")
    assert "/dev/gdrdrv allowed\n" in task.read("stdout") and task.read("stdout").endswith(GIVEN)
    assert "tasks do not get these of filesystem.devices: /dev/closed. " in task.read("stderr")
    assert "not-on-this-host" not in task.read("stderr")

    framework, config = (
        Framework(cluster),
        {"host_path": "/etc/gpuexec", "container_path": "/etc/gpuexec", "mode": "RO"},
    )
    task = framework.launch({"command": "true"}, taskfs="driverless", own_rootfs=True, volumes=[config])
    task.until("TASK_FINISHED")
    assert "tasks do not get /dev/gdrdrv" in task.read("stderr")
