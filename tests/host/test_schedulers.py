"""`gpuexec run` under a scheduler that is not Mesos."""

import subprocess

import pytest
from support import assert_refused

from executor.simulator.scenario import uuid_of

SEES = "echo /dev/nvidia? $NVIDIA_VISIBLE_DEVICES"


@pytest.fixture(scope="module")
def _shared_host(boot_for_module):
    # Indices and minors differ, as they do on real hosts.
    return boot_for_module("--cgroup-v1", gpus=[{"minor": 2}, {"minor": 0}, {"minor": 1}])


@pytest.mark.parametrize(
    ("env", "gpus", "seen"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1"}, "1", f"/dev/nvidia0 {uuid_of(1)}"),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, "all", f"/dev/nvidia1 /dev/nvidia2 {uuid_of(2)},{uuid_of(0)}"),
        ({"NVIDIA_VISIBLE_DEVICES": uuid_of(2)}, "all", f"/dev/nvidia1 {uuid_of(2)}"),
    ],
)
def test_a_task_keeps_to_the_callers_gpus(host, rootfs, env, gpus, seen):
    assert host.says(rootfs, SEES, "--gpus", gpus, env=env) == [seen]


@pytest.mark.parametrize(
    ("value", "gpus", "phrase"),
    [
        ("1", "2", "needs 2 GPUs, but the caller's CUDA_VISIBLE_DEVICES='1' allows 1"),
        ("", "all", "allows 0"),
        ("1", "device=0", "is not among those that the caller was given"),
        ("7", "1", "'7' is no GPU that this process can open"),
    ],
)
def test_asking_for_more_is_refused(host, rootfs, value, gpus, phrase):
    assert_refused(host.run(rootfs, SEES, "--gpus", gpus, env={"CUDA_VISIBLE_DEVICES": value}), phrase)


def test_the_callers_variable_does_not_widen_the_config(host, rootfs):
    host.configure('gpu.leasable = ["0"]')
    assert_refused(host.run(rootfs, SEES, "--gpus", "1", env={"CUDA_VISIBLE_DEVICES": "1"}), "gpu.leasable")


def slurms_way(job):
    (job / "devices.deny").write_text("c 195:2 rwm")


def by_allow_list(job):
    (job / "devices.deny").write_text("a")
    for numbers in ("1:*", "5:*", "136:*", "510:*", "195:255", "195:0", "195:1"):
        (job / "devices.allow").write_text(f"c {numbers} rwm")


@pytest.mark.parametrize("confine", [slurms_way, by_allow_list])
def test_indices_count_what_the_cgroup_allows_and_the_task_stays_in_it(host, rootfs, runtime, confine):
    (job := host.path("/sys/fs/cgroup/devices/job")).mkdir()
    confine(job)
    enter = 'echo 0 > /sys/fs/cgroup/devices/job/cgroup.procs; exec "$@"'
    script = f"{SEES} $(probe cuda 2> /dev/null); read _"
    command = "gpuexec", "run", "-i", "--image", rootfs, "--gpus", "all", "--", "sh", "-c", script
    task = host.spawn(
        "sh", "-c", enter, "-", *command, env={"CUDA_VISIBLE_DEVICES": "1"}, stdin=subprocess.PIPE
    )
    if "docker" in runtime:
        assert "which denies devices. Use the oci backend." in task.communicate()[1]
        job.rmdir()
        return
    assert (task.stdout.readline() or task.stderr.read()) == f"/dev/nvidia1 {uuid_of(2)} error=0 devices=1\n"
    [below] = job.glob("gpuexec-*")
    assert (below / "cgroup.procs").read_text()
    rules = (below / "devices.list").read_text()
    assert "c 195:1 rw\n" in rules and "195:0" not in rules and "*:*" not in rules
    task.terminate()
    assert task.wait(60) == 143
    # The kernel refuses this while the job has a process or a child.
    job.rmdir()
