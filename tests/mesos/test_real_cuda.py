"""NVIDIA's own libcuda in a task of each deployment under a real agent. No kernel runs on any GPU."""

import shutil

import pytest
from support import eventually, images, need
from support.cluster import Cluster
from support.cuda import cuda_rootfs, real_cuda
from support.nvml import gpu_processes
from support.plain_tasks import PlainCluster, PlainFramework, write_images

from executor.simulator.scenario import uuid_of

GPUS = [{"minor": 2}, {"minor": 0}, {"minor": 1}]
STEPS = "2g hold"


@pytest.fixture(scope="module")
def layer(rootfs):
    need(shutil.which("mesos-agent"), "Mesos")
    return images.tar_of_folder(cuda_rootfs(rootfs))


@pytest.fixture(scope="module")
def _shared_cluster(boot_for_module, agent_images, layer):
    images.legacy_archive(agent_images / "cuda.tar", [layer])
    return Cluster(boot_for_module("--cgroup-v1", gpus=GPUS, **real_cuda()), agent_images)


@pytest.fixture(scope="module")
def plain_cluster(boot_for_module, workspace, layer):
    host = boot_for_module("--cgroup-v1", gpus=GPUS, **real_cuda())
    return PlainCluster(host, write_images(workspace / "plain-cuda-images", layer), "gpuexec")


def check_each_allocates_on_its_own_gpu(host, tasks):
    granted = {task.until("TASK_RUNNING").label("gpus") for task in tasks}
    for task in tasks:
        task.wait_for_output("allocated 2048 MiB")
    found = {uuid_of(gpu): gpu_processes(host, gpu) for gpu in range(len(GPUS))}
    assert len(granted) == len(tasks) and {uuid for uuid in found if found[uuid]} == granted
    for uuid in granted:
        [(pid, mib)] = found[uuid].items()
        assert STEPS in host.processes()[pid] and 2048 < mib < 3072
    for task in tasks:
        task.kill()
        task.until("TASK_KILLED")
    eventually(lambda: not any(gpu_processes(host, gpu) for gpu in range(len(GPUS))), "the memory to be free")


@pytest.mark.parametrize("own_rootfs", [False, True], ids=["on-host", "own-rootfs"])
def test_under_the_custom_executor(cluster, framework, own_rootfs):
    job = {"command": f"allocate {STEPS}"}
    tasks = [framework.launch(job, gpus=1, mem=256, taskfs="cuda", own_rootfs=own_rootfs) for _ in range(2)]
    check_each_allocates_on_its_own_gpu(cluster.host, tasks)


@pytest.mark.parametrize("image", [None, "plain"], ids=["host", "image"])
def test_under_the_command_executor(plain_cluster, rootfs, image):
    framework, program = PlainFramework(plain_cluster), "allocate" if image else rootfs / "bin/allocate"
    tasks = [framework.start(f"{program} {STEPS}", image) for _ in range(2)]
    check_each_allocates_on_its_own_gpu(plain_cluster.host, tasks)
    framework.close()
