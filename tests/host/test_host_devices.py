"""--device and --privileged give a task the host's devices, and never another task's GPU."""

import pytest
from support import assert_refused
from support.images import docker_archive


def test_a_node_that_is_granted_may_be_named_too(host, rootfs, runtime):
    named = [f"--device=/dev/{name}" for name in ("nvidiactl", "nvidia-uvm", "nvidia1:/dev/nvidia1:rwm")]
    said = host.says(rootfs, "probe cuda; probe open /dev/nvidia1", "--gpus=device=1", *named)
    assert said == ["error=0 devices=1", "/dev/nvidia1 allowed"]
    assert_refused(host.run(rootfs, ":", "--gpus=device=0", *named), "/dev/nvidia1", "grant does not have it")
    assert_refused(host.run(rootfs, ":", *named), "Ask for GPUs instead")
    assert_refused(host.run(rootfs, ":", "--device=/dev/absent"), "there is no /dev/absent")


def test_a_node_keeps_its_mode_and_owner_unless_the_operator_gives_it_to_all(host, rootfs, runtime):
    host.sh("rm -f /dev/closed; mknod -m 640 /dev/closed c 1 5; chown 7:8 /dev/closed")
    script = "stat -c '%a %u:%g' /dev/closed; probe open /dev/closed"
    flags = "--device=/dev/closed", "-u", "alice"
    assert host.says(rootfs, script, *flags) == ["640 7:8", "/dev/closed denied"]
    host.configure(f'{runtime}filesystem.devices = ["/dev/closed"]')
    assert host.says(rootfs, script, *flags) == ["666 0:0", "/dev/closed allowed"]


@pytest.mark.parametrize("image", [True, False])
def test_a_privileged_task_has_all_but_the_other_gpus(host, rootfs, runtime, image):
    host.sh("rm -f /dev/closed; mknod -m 600 /dev/closed c 10 229")
    script = f"""mount -t tmpfs none /mnt; mknod /dev/other c 195 0; grep -E 'NoNewPrivs|Seccomp:' /proc/self/status
        {"" if image else f"{rootfs}/bin/"}probe open /dev/nvidia0 /dev/nvidia1 /dev/other /dev/closed
        awk '$5 == "/sys" {{ mode = substr($6, 1, 2) }} END {{ print mode }}' /proc/self/mountinfo; nvidia-smi -L | wc -l"""
    assert host.says(rootfs if image else None, f"set -e; {script}", "--privileged", "--gpus=device=1") == [
        *(
            "NoNewPrivs:\t0",
            "Seccomp:\t0",
            "/dev/nvidia0 absent",
            "/dev/nvidia1 allowed",
            "/dev/other denied",
        ),
        *("/dev/closed allowed", "rw", "1"),
    ]


def test_privileged_without_root(boot, base_layer, folder):
    user, image = boot().as_user(4000), docker_archive(folder / "image.tar", [base_layer])
    script = "mount -t tmpfs none /tmp && echo /dev/nvidia?"
    assert user.says(image, script, "--privileged", "--gpus=device=1") == ["/dev/nvidia1"]


def test_dev_dri_has_no_node_of_another_nvidia_gpu(host, rootfs):
    host.sh(
        "mknod /dev/dri/renderD140 c 226 140; mkdir /dev/dri/by-path; ln -s ../renderD128 /dev/dri/by-path/a"
    )
    script, own = "find /dev/dri -type c | sort", ["/dev/dri/renderD129", "/dev/dri/renderD140"]
    try:
        assert host.says(rootfs, script, "--device=/dev/dri", "--gpus=device=1") == own
        assert host.says(rootfs, script, "--device=/dev/dri") == own[1:]
        assert host.says(rootfs, script, *(f"--device={node}" for node in own), "--gpus=device=1") == own
        assert_refused(
            host.run(rootfs, ":", "--device=/dev/dri/renderD128", "--gpus=device=1"), "only with a grant"
        )
        host.configure('filesystem.devices = ["/dev/dri"]')
        assert host.says(rootfs, script, "--gpus=device=1") == own
    finally:
        host.sh("rm -r /dev/dri/renderD140 /dev/dri/by-path")
