"""The kernel parses a squashfs image, so a job may use only the operator's."""

import pytest
from support import eventually
from support.images import link
from support.squashfs import loop_devices, squash


@pytest.fixture
def image(cluster, rootfs, folder):
    (folder / "open").mkdir()
    cluster.host.configure(f'policy.host_paths = ["{folder}/open:ro"]')
    return squash(rootfs, folder / "open/app.sqsh")


@pytest.mark.parametrize("deployment", [(), ("--executor-image", "gpuexec")], ids=["host", "own rootfs"])
def test_it_runs_in_the_agents_cgroup_and_frees_its_device(cluster, image, deployment):
    script = "nvidia-smi -L | wc -l; mknod /tmp/c c 10 237; mv /tmp/c /dev/c; probe open /dev/c"
    result = cluster.submit(*deployment, "--image", image, "--gpus", "1", "--", "sh", "-c", script)
    assert result.stdout.splitlines()[:1] == ["1"] and "allowed" not in result.stdout, result.stderr
    eventually(lambda: not loop_devices(image), "the loop device to be freed")


def test_the_task_is_below_the_agents_devices_cgroup_and_a_killed_executor_leaves_no_device(
    cluster, framework, image
):
    task = framework.launch({"image": str(image), "command": "echo ready; sleep 1000"}, gpus=1)
    task.wait_for_output("ready")
    eventually(lambda: any(line.startswith("sleep 1000") for line in cluster.host.processes().values()))
    processes = cluster.host.processes()
    sleeper = next(pid for pid, line in processes.items() if line.startswith("sleep 1000"))
    assert ":devices:/mesos/" in cluster.host.sh(f"cat /proc/{sleeper}/cgroup") and loop_devices(image)
    cluster.host.sh(
        f"kill -9 {min(pid for pid, line in processes.items() if 'bin/gpuexec-executor' in line and 'python' in line)}"
    )
    task.until()
    eventually(lambda: not loop_devices(image), "the loop device to be freed")


def test_one_from_anywhere_else_is_refused(cluster, framework, image, folder):
    (outside := folder / "outside.sqsh").hardlink_to(image)
    link(folder, "open/link.sqsh", outside)
    volume = {"host_path": str(outside), "container_path": "own.img", "mode": "RO"}
    for reference in outside, folder / "open/link.sqsh", "./own.img":
        last = framework.launch({"image": str(reference), "command": "true"}, volumes=[volume]).until()
        assert "is not open to jobs" in last.message and "policy.host_paths" in last.message
