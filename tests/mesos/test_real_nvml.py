"""NVIDIA's own NVML and nvidia-smi under a real agent, which loads that NVML too."""

import shutil
from pathlib import Path

import pytest
from support import eventually, images
from support.cluster import Cluster
from support.host import STATE
from support.nvml import add_its_libc, real_nvml

from executor.simulator.scenario import uuid_of

SCRIPT = "nvidia-smi -L; echo ready; while [ ! -e go ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def _shared_cluster(boot_for_module, agent_images, rootfs, workspace):
    image = add_its_libc(Path(shutil.copytree(rootfs, workspace / "glibc", symlinks=True)))
    images.legacy_archive(agent_images / "glibc.tar", [images.tar_of_folder(image)])
    host = boot_for_module("--cgroup-v1", gpus=[{"minor": 2}, {"minor": 0}, {"minor": 1}], **real_nvml("535"))
    return Cluster(host, agent_images)


@pytest.mark.parametrize("own_rootfs", [False, True], ids=["on-host", "own-rootfs"])
def test_nvidia_smi_lists_only_the_granted_gpu_in_an_image_with_no_driver(cluster, framework, own_rootfs):
    job, granted = {"command": SCRIPT}, set()
    tasks = [framework.launch(job, gpus=1, taskfs="glibc", own_rootfs=own_rootfs) for _ in range(2)]
    for task in tasks:
        granted.add(uuid := task.until("TASK_RUNNING").label("gpus"))
        task.wait_for_output("ready")
        listed = [line for line in task.read("stdout").splitlines() if line.startswith("GPU")]
        assert listed == [f"GPU 0: Simulated A100-SXM4-40GB (UUID: {uuid})"]
    assert len(granted) == 2
    for task in tasks:
        (task.sandbox / "sandbox/go").touch()
        task.until("TASK_FINISHED")


def test_a_fault_is_told_by_the_hosts_number(cluster, framework):
    tasks = [framework.launch({"command": SCRIPT}, gpus=1, taskfs="glibc") for _ in range(3)]
    by_uuid = {task.until("TASK_RUNNING").label("gpus"): task for task in tasks}
    cluster.host.sh("gpuexec-sim xid 2 158")
    last = by_uuid.pop(uuid_of(2)).until("TASK_FAILED")
    assert (last.label("cause"), f"on GPU 2 ({uuid_of(2)})" in last.message) == ("gpu_fault", True)
    for task in by_uuid.values():
        eventually((task.sandbox / "sandbox").exists)
        (task.sandbox / "sandbox/go").touch()
        task.until("TASK_FINISHED")
    cluster.host.output("gpuexec", "gpus", "clear")


def test_of_the_granted_gpus_the_one_that_hangs_is_quarantined_alone(cluster, framework):
    host = cluster.host
    host.configure('gpu.nvml_timeout = "1s"')
    host.sh(f"rm -rf {STATE}/gpus; gpuexec-sim hang 1")
    last = framework.launch({"command": "true"}, gpus=3, taskfs="glibc").until("TASK_FAILED")
    assert (last.label("cause"), f"GPU 1 ({uuid_of(1)}) has a hardware" in last.message) == (
        "gpu_fault",
        True,
    )
    assert [path.stem for path in host.path(f"{STATE}/quarantine").iterdir()] == [uuid_of(1)]
    host.sh("gpuexec-sim heal 1; gpuexec gpus clear")
