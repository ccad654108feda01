"""enroot's and Apptainer's images run where they lie."""

import os
import shutil

import pytest
from support import DRIVER, LIB64, assert_refused, eventually, images, need
from support.images import entry, put, tar_of
from support.squashfs import apptainer, loop_devices, squash

CONFIG = {
    "Env": ["PATH=/opt/bin:/bin", 'ODD=a "b" $c', "LD_LIBRARY_PATH=/opt/lib"],
    "Entrypoint": ["sh", "-c", 'echo "$0 $* in $PWD with $ODD"', "it's"],
    "Cmd": ["the default"],
    "WorkingDir": "/tmp",
}
SAID = 'it\'s the default in /tmp with a "b" $c\n'


@pytest.fixture(scope="module")
def plain(workspace, rootfs):
    return squash(rootfs, workspace / "plain.sqsh", "-force-uid", "1000")


@pytest.fixture(scope="module")
def layout(workspace, base_layer):
    return images.oci_layout(workspace / "for-squashfs", [base_layer], CONFIG)


@pytest.fixture(scope="module")
def sif(_shared_host, workspace, layout):
    apptainer(_shared_host, "build", path := workspace / "from-docker.sif", f"oci:{layout}")
    return path


@pytest.fixture(scope="module")
def user(_shared_host):
    need(shutil.which("squashfuse"), "squashfuse")
    return _shared_host.as_user(4321)


@pytest.fixture(params=["root", "user"])
def caller(request, host):
    return host if request.param == "root" else request.getfixturevalue("user")


def said(host, image, *words):
    return host.output("gpuexec", "run", "--image", image, *words)


def test_a_gpu_task_runs_in_it_with_no_copy_and_never_writes_to_it(host, runtime, plain):
    before = plain.read_bytes()
    script = "probe load libcuda.so.1; rm /bin/ls; echo new > /etc/passwd; cat /etc/passwd"
    assert host.says(plain, script, "--gpus", "1") == [f"{LIB64}/libcuda.so.1 {DRIVER}", "new"]
    assert plain.read_bytes() == before
    assert not [image for image in host.json("image", "ls")["images"] if "sqsh" in image["reference"]]
    eventually(lambda: not loop_devices(plain), "the loop device to be freed")


def test_without_root_every_file_is_the_users_own(host, user, plain):
    script = "probe load libcuda.so.1; echo more >> /etc/group; stat -c %u /bin/busybox"
    assert user.says(plain, script, "--gpus", "1") == [f"{LIB64}/libcuda.so.1 {DRIVER}", "0"]


@pytest.mark.parametrize("victims", ["the supervisor", "its guard too"])
def test_nothing_is_left_after_a_kill(host, caller, plain, victims):
    before = host.snapshot()
    task = caller.start(plain)
    helpers = [line for line in host.processes().values() if "squashfuse" in line]
    assert (len(loop_devices(plain)), len(helpers)) == ((1, 0) if caller is host else (0, 1))
    ours = {pid: line for pid, line in host.processes().items() if pid not in before["processes"]}
    for pid in [pid for pid, line in ours.items() if "gpuexec-guard" in line and victims == "its guard too"]:
        host.sh(f"kill -9 {pid}")
    task.kill(), task.wait()
    host.wait_until_like(before, "processes", "mounts")
    eventually(lambda: not loop_devices(plain), "the loop device to be freed")
    caller.output("gpuexec", "ps")


def test_a_kill_while_squashfuse_starts_leaves_nothing(host, user, plain, folder):
    os.mkfifo(gate := user.folder / "gate"), gate.chmod(0o666)
    put(folder, "squashfuse_ll", f'#!/bin/sh\n{shutil.which("squashfuse")} "$@" && cat {gate}')
    before = host.snapshot()
    task = user.spawn(
        "gpuexec", "run", "--image", plain, "--", "true", env={"PATH": f"{folder}:{host.env['PATH']}"}
    )
    with open(gate, "w"):
        task.kill(), task.wait()
    host.wait_until_like(before, "processes", "mounts")


def test_several_tasks_at_once_each_get_a_device(host, plain):
    tasks = [
        host.spawn("gpuexec", "run", "--image", plain.name, "--", "echo", n, cwd=plain.parent) for n in "abc"
    ]
    assert [task.communicate() for task in tasks] == [(f"{n}\n", "") for n in "abc"]


def test_a_sif_from_a_docker_image_keeps_its_config(caller, sif):
    assert said(caller, sif) == SAID
    assert said(caller, sif, "-e", "ODD=mine", "--", "$PATH") == "it's $PATH in /tmp with mine\n"


def test_a_sif_has_the_path_that_apptainer_gives_it(boot, sif):
    # Apptainer runs as it does for a cluster's users, without root.
    user = (host := boot()).as_user(4321)
    host.sh(f"echo sam:x:4321:4321::{user.folder}:/bin/sh >> /etc/passwd; echo sam:x:4321: >> /etc/group")
    theirs = apptainer(user, "exec", "--unsquash", "--cleanenv", sif, "sh", "-c", "echo $PATH")
    assert said(host, sif, "--entrypoint", "", "--", "sh", "-c", "echo $PATH") == theirs != "/opt/bin:/bin\n"


def test_a_sif_from_a_definition_has_the_environment_that_apptainer_gives(host, layout, folder):
    definition = f"""Bootstrap: oci\nFrom: {layout}
%environment
    export NVIDIA_REQUIRE_CUDA="cuda>=${{LEAST:-12.0}}" PATH=/first:$PATH  # read before the task starts
%setup
    echo 'export LATE=$(echo from a command)' >> $APPTAINER_ROOTFS/.singularity.d/env/91-environment.sh
%runscript
    echo "$1: ${{PATH%%:/bin*}} $LATE $NVIDIA_REQUIRE_CUDA"
"""
    apptainer(host, "build", built := folder / "built.sif", put(folder, "def", definition))
    assert said(host, built, "--", "given") == "given: /first:/opt/bin from a command cuda>=12.0\n"
    assert said(host, built, "--entrypoint", "", "--", "sh", "-c", "echo $LATE") == "from a command\n"
    apptainer(host, "build", "-F", built, put(folder, "def", definition.replace("12.0", "99.0")))
    assert_refused(host.gpuexec("run", "--image", built, "--gpus", "1"), "cuda>=99.0")


def test_an_export_runs_as_its_source_did(caller, base_layer, folder):
    folder.chmod(0o777)
    layers = [base_layer, tar_of(entry("etc/.wh.group", ""), entry("kept", "", uid=7, mode=0o4750))]
    archive = images.docker_archive(folder / "app.tar", layers, CONFIG | {"User": "alice"})
    caller.output("gpuexec", "image", "export", archive, "-o", exported := folder / "app.sqsh")
    assert sorted(path.name for path in folder.iterdir()) == ["app.sqsh", "app.tar"]
    assert said(caller, exported) == SAID
    look = "--entrypoint", "sh", "--", "-c", "id -u; stat -c '%u %a' /kept; [ -e /etc/group ] || echo gone"
    assert said(caller, exported, *look) == said(caller, archive, *look)
    # As enroot would start it.
    assert said(caller, exported, "-w", "/", "--entrypoint", "sh", "--", "/etc/rc") == SAID


def test_an_export_that_fails_leaves_the_earlier_file(host, layout, folder):
    host.sh(f"mount -t tmpfs -o size=64k tmpfs {folder}; echo earlier > {folder}/a.sqsh")
    try:
        assert_refused(host.gpuexec("image", "export", layout, "-o", folder / "a.sqsh"), "No space left")
        assert host.sh(f"ls -A {folder}; cat {folder}/a.sqsh") == "a.sqsh\nearlier\n"
    finally:
        host.sh(f"umount {folder}")
    assert_refused(host.gpuexec("image", "export", layout, "-o", folder / "no/a.sqsh"), "No such file")
    assert_refused(host.gpuexec("image", "export", layout, "-o", folder), "app.sqsh", code=2)


def test_its_device_nodes_give_no_access(host, own_rootfs, folder):
    image = squash(own_rootfs, folder / "nodes.sqsh", "-p", "gpu c 666 0 0 195 1")
    assert host.says(image, "probe open /gpu", "--gpus", "device=0") == ["/gpu denied"]


def test_damaged_files_are_named(host, caller, plain, sif, folder):
    whole = plain.read_bytes()
    for content, words in [
        (whole[: len(whole) // 2], "cut short"),
        (sif.read_bytes()[:5000], "cut short"),
        (b"<html>", "neither a squashfs nor a SIF"),
        (whole[:20] + b"\x63" + whole[21:], "cannot mount it"),
    ]:
        assert_refused(caller.run(bad := put(folder, "bad.sif", content), ":"), words)
        eventually(lambda: not loop_devices(bad), "the loop device to be freed")


def test_doctor_and_pull_take_one(host, sif):
    assert "meet its needs" in host.gpuexec("doctor", "--image", sif).stdout
    assert "used where it is" in host.output("gpuexec", "image", "pull", sif)
