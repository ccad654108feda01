"""What is particular to the docker backend, on a real dockerd. The `runtime` fixture covers the rest."""

import json
import os
import signal
from contextlib import contextmanager

import pytest
from support import assert_refused, eventually
from support.images import entry, put, tar_of
from support.services import Dockerd, Registry, password_auth

DOCKER = ("--backend", "docker")
GPU = ("--gpus", "1")


@pytest.fixture
def docker(shared_dockerd, host):
    yield shared_dockerd
    assert shared_dockerd("ps", "-aq") + shared_dockerd("volume", "ls", "-q") == ""


@contextmanager
def stalled(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_an_image_that_only_docker_has(docker, host, base_layer, folder):
    changes = (
        "ENV A=image",
        "USER alice",
        "WORKDIR /new",
        "VOLUME /data",
        'ENTRYPOINT ["sh", "-c"]',
        "HEALTHCHECK CMD false",
    )
    docker("import", *(f"--change={line}" for line in changes), put(folder, "root.tar", base_layer), "mine:1")
    script = "echo $A $PWD; whoami; env -i /bin/probe cuda; echo ready; read _"
    task = host.spawn(
        "gpuexec", "run", "-i", *DOCKER, *GPU, "--image=mine:1", "-e", "TOKEN=hunter2", "--", script, stdin=-1
    )
    assert [task.stdout.readline() for _ in range(4)] == [
        "image /new\n",
        "alice\n",
        "error=0 devices=1\n",
        "ready\n",
    ]
    [container] = json.loads(shown := docker("inspect", f"gpuexec-{host.json('ps')[0]['id']}"))
    assert "/dev/nvidia0" in [device["PathInContainer"] for device in container["HostConfig"]["Devices"]]
    assert "hunter2" not in shown
    assert task.communicate("\n") == ("", "") and task.returncode == 0


def test_a_pull_with_the_jobs_credentials(shared_dockerd, _shared_host, base_layer, folder):
    host = _shared_host
    registry = Registry(host, 5000, password_auth(folder))
    try:
        image = registry.push_layers(
            "private:1", [base_layer, tar_of(entry("note", "pulled\n"))], None, "--dest-creds=alice:secret"
        )
        assert_refused(host.run(image, ":", *DOCKER, "--pull=never"), "Docker lacks", "docker pull")
        assert_refused(host.run(image, ":", *DOCKER), "Docker cannot pull", "auth")
        job = put(folder, "job.toml", 'registry_auth = {username = "alice", password = "secret"}')
        assert host.says(image, "cat /note", *DOCKER, job) == ["pulled"]
    finally:
        registry.stop()


def test_a_changed_folder_replaces_its_copy(docker, host, own_rootfs):
    before = set(docker("images", "-q").split())
    for text in ("one", "two"):
        os.link(put(own_rootfs, f"/é {text}", f"{text}\n"), own_rootfs / f"link-{text}")
        assert host.says(own_rootfs, f"cat '/é {text}'; stat -c %h /link-{text}", *DOCKER) == [text, "2"]
    assert len(set(docker("images", "-q").split()) - before) == 1


def test_binds_are_as_restricted_as_the_edits_say_and_disk_is_limited(docker, host, rootfs, folder):
    host.configure('resources.disk_interval = "50ms"')
    host.sh(f"mkdir {folder}/below; mount -t tmpfs tmpfs {folder}/below")
    script = "touch /data/below/new 2>&1; grep ' /usr/local/nvidia ' /proc/mounts; dd if=/dev/zero of=/big bs=1M count=3; sleep 1000"
    result = host.run(rootfs, script, *DOCKER, *GPU, "-v", f"{folder}:/data:ro", "--disk", "2m")
    host.sh(f"umount {folder}/below")
    assert "Read-only file system" in result.stdout and " ro,nosuid,nodev" in result.stdout
    assert (result.returncode, "its disk limit is 2 MiB" in result.stderr) == (137, True)


@pytest.mark.slow
def test_a_stalled_daemon_holds_up_nothing_but_the_lease(docker, host, rootfs):
    host.configure('runtime.docker_timeout = "3s"')
    task = host.start(rootfs, *DOCKER, "--gpus", "all", "--name", "first", after="read _; echo done; exit 3")
    with stalled(docker):
        assert host.output("gpuexec", "exec", "first", "echo", "alive") == "alive\n"
        stdout, stderr = task.communicate("\n")
        assert (stdout, task.returncode) == (
            "done\n",
            3,
        ) and "keeps its GPUs until Docker has removed" in stderr
        assert_refused(host.run(rootfs, ":", *GPU), "held by `gpuexec run` 'first'")
    assert host.says(rootfs, "echo mine", "--gpus", "all") == ["mine"]


def test_launches_that_docker_cannot_serve(docker, host, rootfs):
    host.configure('runtime.docker_timeout = "200ms"')
    with stalled(docker):
        assert_refused(host.run(rootfs, ":", *DOCKER, *GPU), "Docker did not", "runtime.docker_timeout")
    host.configure('runtime.docker_socket = "/run/absent.sock"')
    assert_refused(host.run(rootfs, ":", *DOCKER), "cannot reach Docker at /run/absent.sock: No such file")
    assert_refused(host.run(None, ":", *DOCKER), "needs an image", code=2)


def test_the_oci_backend_loads_nothing_of_dockers(host, rootfs):
    imports = host.run(rootfs, ":", *GPU, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "executor.launch\n" in imports and "docker" not in imports


def test_a_container_that_was_created_too_late_is_reaped(docker, host, rootfs):
    task = host.start(rootfs, *DOCKER)
    [live] = json.loads(docker("inspect", docker("ps", "-q").strip()))
    labels = live["Config"]["Labels"] | {"gpuexec.task": "long-gone"}
    flags = *(f"--label={key}={value}" for key, value in labels.items()), live["Image"], "true"
    docker("create", "--name=gpuexec-long-gone", *flags)
    # As one from a `docker commit` of a task has.
    someone_elses = docker("create", *flags).strip()
    host.says(rootfs, ":", *DOCKER)
    assert docker("ps", "-aq", "--no-trunc").split() == [someone_elses, live["Id"]]
    docker("rm", someone_elses)
    task.communicate("\n")


@pytest.mark.slow
def test_restarts_of_the_daemon(boot, rootfs):
    host = boot(gpus=1)
    docker = Dockerd(host)
    task = host.start(rootfs, *DOCKER, *GPU)
    docker.stop()
    assert task.wait() == 137 and "Docker ended the task's container" in task.stderr.read()

    docker.start("--live-restore")
    task = host.start(rootfs, *DOCKER, *GPU, "--name", "second", before="sleep 1001 & :")
    docker.stop()
    assert host.output("gpuexec", "exec", "second", "probe", "cuda") == "error=0 devices=1\n"
    # Even with no daemon, the task goes with its supervisor.
    task.kill()
    eventually(lambda: "sleep 1001 " not in host.processes().values())
    assert_refused(host.run(rootfs, ":", *GPU), "held by `gpuexec run` 'second'")

    docker.start("--live-restore")
    assert host.says(rootfs, "echo mine", *GPU) == ["mine"] and docker("ps", "-aq") == ""
