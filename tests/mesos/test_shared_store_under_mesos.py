"""An agent destroys a container when its executor exits, and the image is published all the same."""

import os

import pytest
from support import eventually
from support.cluster import AGENT, Framework
from support.host import BIN
from support.images import entry, put, tar_of
from support.services import Registry, password_auth
from support.shared_store import Store, publishers


@pytest.fixture(scope="module")
def registry(_shared_cluster):
    return Registry(_shared_cluster.host, 5000)


def new_image(registry, base_layer, folder, *flags):
    return registry.push_layers(
        folder.name.replace("_", "x"), [base_layer, tar_of(entry("name", folder.name))], None, *flags
    )


@pytest.mark.parametrize("container", ["usual", "own PID namespace", "own rootfs"])
def test_a_short_task_ends_at_once_and_its_image_is_still_published(
    new_cluster, base_layer, folder, container
):
    cluster, isolation = new_cluster(gpus=1), ",namespaces/pid" if container == "own PID namespace" else ""
    cluster.restart_agent(isolation=f"filesystem/linux,docker/runtime,cgroups/devices,gpu/nvidia{isolation}")
    store, gate = Store(cluster.host, folder), folder / "gate"
    os.mkfifo(gate)
    # The executor's mksquashfs waits for the gate. Its own image has the real one in /usr/local/bin.
    seen, options = folder, {"executor_command": f"PATH={folder}/bin:$PATH exec {BIN}/gpuexec-executor"}
    if container == "own rootfs":
        seen, volume = f"/host{folder}", {"host_path": "/", "container_path": "/host", "mode": "RW"}
        command = f"PATH={seen}/bin:$PATH exec gpuexec-executor"
        options = {"executor_command": command, "own_rootfs": True, "volumes": [volume]}
    put(folder, "bin/mksquashfs", f'#!/bin/sh\nread _ < {seen}/gate\nexec mksquashfs "$@"\n')
    image, framework = new_image(Registry(cluster.host, 5000), base_layer, folder), Framework(cluster)
    # The second task needs the first's GPU.
    for _ in range(2):
        assert (
            framework.launch({"image": image, "command": "true"}, gpus=1, **options).until().state
            == "TASK_FINISHED"
        )
    staying = 0 if container == "usual" else 1
    eventually(lambda: len(cluster.listed("containers", AGENT)) == staying, "the executors to exit")
    assert publishers(cluster.host) and not store.files()
    assert "/mesos" not in cluster.host.sh(f"cat /proc/{publishers(cluster.host)[0]}/cgroup")
    gate.write_text("\n")
    cluster.wait_until_idle()
    store.settle()
    assert (other := store.new_host()).says(image, "cat /name") == [folder.name] and not other.has_layers
    framework.close()


@pytest.mark.parametrize("deployment", [(), ("--executor-image", "gpuexec")], ids=["host", "own rootfs"])
def test_an_agent_publishes_and_runs_what_is_published(cluster, registry, base_layer, folder, deployment):
    store, image = Store(cluster.host, folder), new_image(registry, base_layer, folder)
    script = "cat /name; echo; mknod /tmp/c c 10 237; mv /tmp/c /dev/c; probe open /dev/c; true"
    for is_shared in (False, True):
        result = cluster.submit(*deployment, "--image", image, "--gpus", "1", "--", "sh", "-c", script)
        assert result.stdout.splitlines()[:1] == [folder.name] and "allowed" not in result.stdout, (
            result.stderr
        )
        cluster.wait_until_idle()
        store.settle()
        assert [each["shared"] for each in cluster.host.json("image", "ls")["images"]] == [is_shared]
        assert store.files() and cluster.host.output("gpuexec", "image", "gc", "--all")


def test_a_private_image_is_only_for_jobs_that_could_pull_it(
    cluster, framework, registry, base_layer, folder
):
    guarded = Registry(cluster.host, 5001, password_auth(folder))
    store, image = (
        Store(cluster.host, folder),
        new_image(guarded, base_layer, folder, "--dest-creds=alice:secret"),
    )
    job, login = {"image": image, "command": "true"}, {"username": "alice", "password": "secret"}
    assert framework.launch(job | {"registry_auth": login}).until().state == "TASK_FINISHED"
    cluster.wait_until_idle()
    store.settle()
    assert store.files() and cluster.host.output("gpuexec", "image", "gc", "--all")
    # The first round finds the agent with no record of the image, and the second finds it with one.
    for _ in range(2):
        assert "wants credentials" in framework.launch(job).until().message
        assert framework.launch(job | {"registry_auth": login}).until().state == "TASK_FINISHED"
    cluster.wait_until_idle()
    assert [each["shared"] for each in cluster.host.json("image", "ls")["images"]] == [True]
    cluster.host.output("gpuexec", "image", "gc", "--all")


def test_no_job_can_mount_the_store(cluster, framework, rootfs, folder):
    store = Store(cluster.host, folder, f'policy.host_paths = ["{folder}", "{rootfs}:ro"]')
    for path in folder, store.path, store.path / "image":
        job = {"image": str(rootfs), "command": "true", "volumes": [f"{path}:/mnt/x"]}
        assert "would expose the shared store" in framework.launch(job).until().message
