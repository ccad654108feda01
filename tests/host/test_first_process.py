"""A container's PID 1: an init whose output is the task's, or with --init=false the command itself."""

import json
import os
import pty
import shutil

import pytest
from support import assert_refused, eventually
from support.engines import holders
from support.host import STATE
from support.images import docker_archive, put

NO_INIT = "--init=false"


@pytest.fixture(params=["crun", "runc"])
def program(request, host):
    host.configure(f'runtime.program = "{request.param}"')
    return request.param


def kill_supervisor(host):
    host.sh(f"kill -9 {min(pid for pid, line in host.processes().items() if 'gpuexec run' in line)}")


def test_the_command_is_pid_1_with_its_gpu_user_streams_and_code(host, program, either_root):
    script = "echo $$ $(id -u) /dev/nvidia?; cat; echo oops > /dev/stderr; exit 42"
    flags = NO_INIT, "-i", "--gpus=device=1", "-u", "1000", "-w", "/"
    result = host.run(either_root, script, *flags, input="typed\n")
    assert (result.returncode, result.stdout, result.stderr) == (42, "1 1000 /dev/nvidia1\ntyped\n", "oops\n")
    assert host.run(either_root, ":", NO_INIT, "-u", "1000", "-w", "/").returncode == 0
    assert host.path("/dev/null").stat().st_uid == 0


@pytest.fixture(params=["image", "host"])
def either_root(request, rootfs):
    return rootfs if request.param == "image" else None


def test_it_has_a_terminal(host, program, rootfs):
    ours, theirs = pty.openpty()
    os.write(ours, b"typed\n")
    assert host.says(rootfs, "read a; echo $$ $a $TERM $(tty)", NO_INIT, "-it", stdin=theirs)[-1] == (
        "1 typed xterm /dev/pts/0"
    )
    os.close(ours), os.close(theirs)


def test_it_can_be_entered_and_stopped_and_its_secrets_stay_off_the_disk(host, program, rootfs):
    script = "sleep 1000 & trap 'kill -0 $! && echo saved; exit 7' TERM; echo ready; wait"
    flags = NO_INIT, "-d", f"--name={program}", "--secret=TOKEN"
    assert host.run(rootfs, script, *flags, env={"TOKEN": "hunter2"}).returncode == 0
    eventually(lambda: host.output("gpuexec", "logs", program))
    assert "hunter2" in host.output("gpuexec", "exec", program, "cat", "/proc/1/environ")
    assert host.call("grep", "-rlD", "skip", "hunter2", STATE).stdout == ""
    host.output("gpuexec", "stop", program)
    assert host.output("gpuexec", "wait", program) == "7\n"
    assert host.output("gpuexec", "logs", program) == "ready\nsaved\n"


def test_one_that_ignores_its_stop_signal_is_killed_after_the_grace(host, program, rootfs):
    task = host.start(rootfs, NO_INIT, "--kill-grace=0.2s", after="exec sleep 1000")
    task.terminate()
    assert task.wait() == 137


def test_it_dies_with_its_supervisor(host, program, rootfs):
    task = host.start(rootfs, NO_INIT, "--gpus=all", after="exec sleep 1001")
    kill_supervisor(host), task.wait()
    eventually(lambda: "sleep 1001 " not in host.processes().values() and holders(host) == [None, None])


def test_it_dies_with_its_supervisor_without_root(boot, base_layer, folder):
    user, image = (host := boot()).as_user(4000), docker_archive(folder / "image.tar", [base_layer])
    task = user.start(image, NO_INIT, "--gpus=all", before="echo $$", after="exec sleep 1001")
    kill_supervisor(host), task.wait()
    eventually(lambda: "sleep 1001 " not in host.processes().values() and holders(user) == [None, None])
    assert task.lines == ["1"]


def test_what_cannot_be_pid_1_is_refused(host, program, rootfs):
    assert_refused(host.gpuexec("run", NO_INIT, rootfs, "absent"), "'absent' was not found", code=127)
    assert_refused(host.gpuexec("run", NO_INIT, rootfs, "/etc/passwd"), "not a program", code=126)
    assert_refused(host.run(rootfs, ":", NO_INIT, "--backend=docker"), "--backend oci")


@pytest.mark.parametrize("flags", [[], ["-u", "alice"], ["-t"]])
def test_what_is_written_to_the_inits_streams_is_shown_and_logged(host, program, rootfs, flags):
    result = host.run(rootfs, "echo out > /proc/1/fd/1; echo err > /proc/1/fd/2", "--name=cron", *flags)
    logged = host.gpuexec("logs", "cron")
    assert (result.stdout + result.stderr, logged.stdout + logged.stderr) == ("out\nerr\n", "out\nerr\n")


def test_a_job_of_processes_shows_it_too(host, rootfs, folder):
    job = put(
        folder, "job.json", json.dumps({"processes": [{"name": "a", "command": "echo out >/proc/1/fd/1"}]})
    )
    assert host.output("gpuexec", "run", job, "--image", rootfs) == "out\n"


def test_an_init_that_dies_as_it_starts_is_named(host, rootfs, folder):
    kills = "kill -9 $(cat pid); while [ -e /proc/$(cat pid)/root ]; do sleep 0.01; done"
    script = f'#!/bin/sh\n{shutil.which("crun")} "$@" || exit\ncase " $* " in *" start "*) {kills};; esac\n'
    host.configure(f'runtime.program = "{put(folder, "crun", script)}"')
    assert_refused(host.run(rootfs, ":"), "the container's init died")
