"""Where the single file unpacks itself, and what it says when it cannot. Here it is called as `gpuexec`."""

import os
import subprocess

import pytest
from support import assert_refused, images
from support.host import BIN

from executor import __version__

VERSION = f"gpuexec {__version__}\n"


@pytest.fixture(scope="module")
def file(workspace):
    (path := workspace / "single/gpuexec").parent.mkdir()
    subprocess.run([BIN / "gpuexec", "bundle", "executor", "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def machine(boot_for_module):
    return boot_for_module()


def test_an_ordinary_user_runs_a_gpu_task_with_unchanged_arguments(machine, file, rootfs):
    user = machine.as_user(1000)
    images.docker_archive(image := user.folder / "image.tar", [images.tar_of_folder(rootfs)])
    words = ["", "two  words", "$HOME `id` *", "line\nbreak", "--help", "é'\"\\"]
    task = "sh", "-c", 'nvidia-smi -L >&2 && printf "[%s]" "$@"', "sh", *words
    # A search path could not hold this name.
    env = {"XDG_CACHE_HOME": f"{user.folder}/a:b c", "PYTHONHOME": "/nowhere", "TAR_OPTIONS": "--bad"}
    result = user.call(
        "./gpuexec", "run", "--image", image, "--gpus", "1", "--", *task, cwd=file.parent, env=env
    )
    assert result.stdout == "".join(f"[{word}]" for word in words) and "GPU-" in result.stderr, result.stderr
    assert len(list(user.folder.glob("a:b c/gpuexec/*"))) == 1


@pytest.mark.parametrize("flaw", ["chown 1000 $S/executors/*", "chown 1000 $S", "chmod 777 $S/executors"])
def test_it_never_runs_a_copy_that_another_user_could_have_changed(machine, file, folder, flaw):
    digest = file.read_bytes().partition(b"home=$top/")[2][:16].decode()
    home = folder / "executors" / digest
    images.put(home, "probe", "#!/bin/sh\n")
    images.put(home, "opt/gpuexec/bin/python", "#!/bin/sh\necho planted")
    images.put(home, "place", f"{home}\n")
    env = {
        "GPUEXEC_STATE_DIR": str(folder),
        "S": str(folder),
        "HOME": "",
        "XDG_CACHE_HOME": "",
        "TMPDIR": "/absent",
    }
    assert machine.output(file, env=env) == "planted\n"
    machine.output("sh", "-c", flaw, env=env)
    assert_refused(machine.call(file, env=env), f"another user can change {folder}")


def test_noexec_folders_are_passed_over_or_named(machine, file, folder):
    machine.sh(f"cd {folder}; mkdir noexec tmp; mount -t tmpfs -o noexec,mode=755 tmpfs noexec")
    env = dict.fromkeys(["GPUEXEC_STATE_DIR", "MESOS_SANDBOX", "TMPDIR"], f"{folder}/noexec")
    assert_refused(machine.call(file, "--version", env=env), "/.gpuexec is mounted noexec", "TMPDIR")
    assert machine.output(file, "--version", env=env | {"TMPDIR": f"{folder}/tmp"}) == VERSION
    assert not machine.sh(f"find {folder} -type f")


def test_a_linked_sandbox_folder_and_a_cut_file_are_refused(machine, file, folder):
    (folder / ".gpuexec").symlink_to(folder)
    cut = images.put(folder, "gpuexec", file.read_bytes()[:100_000])
    env = {
        "MESOS_SANDBOX": str(folder),
        "MESOS_DIRECTORY": "/elsewhere",
        "TMPDIR": str(folder),
        "GPUEXEC_STATE_DIR": "/proc/no",
    }
    assert_refused(machine.call(cut, env=env), "is not the executor's own folder", "the file is damaged")
    assert sorted(os.listdir(folder)) == [".gpuexec", "gpuexec"]


def test_two_first_starts_share_one_copy(machine, file, folder):
    both = [machine.spawn(file, "--version", env={"GPUEXEC_STATE_DIR": str(folder)}) for _ in range(2)]
    assert [each.communicate() for each in both] == [(VERSION, "")] * 2
    assert len(os.listdir(folder / "executors")) == 1


def test_an_image_with_no_tar(machine, file, own_rootfs):
    (own_rootfs / "bin/tar").unlink()
    # The static busybox's own shell would find tar within itself.
    images.put(own_rootfs, "/bin/sh", (own_rootfs / "bin/bash").read_bytes())
    result = machine.run(own_rootfs, "/single/gpuexec --version", "-v", f"{file.parent}:/single:ro")
    assert_refused(result, "tar is not installed")


def test_a_plugins_missing_dependency_is_named(machine, rootfs, folder):
    images.put(folder, "needy-1.dist-info/METADATA", "Name: needy\nVersion: 1\nRequires-Dist: not-there")
    images.put(folder, "needy-1.dist-info/entry_points.txt", "[gpuexec.isolators]\nneedy = needy:Needy")
    images.put(folder, "needy.py", "import not_there")
    env = {"PYTHONPATH": str(folder)}
    assert_refused(
        machine.gpuexec("bundle", "image", "-o", folder / "x.tar", env=env),
        "needy needs the package not-there",
    )
    config = images.put(folder, "config.toml", "[isolators.needy]")
    assert_refused(machine.run(rootfs, ":", "--config", config, env=env), "needs the module not_there")


def test_the_image_runs_as_an_ordinary_user(machine, agent_images):
    script = "gpuexec --version; crun --version; runc --version; gpuexec-executor 2>&1 || :"
    said = "\n".join(machine.says(agent_images / "gpuexec.tar", script, "--user", "1234:1234"))
    assert all(part in said for part in (VERSION, "crun version", "runc version", "A Mesos agent starts"))
