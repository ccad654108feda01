"""What the operator lets a framework's job ask for."""

import base64
import json

import pytest
from support.cluster import Framework
from support.host import STATE
from support.images import entry, link, put, tar_of
from support.services import Registry, password_auth

SHARED_STATE = {"host_path": STATE, "container_path": STATE, "mode": "RW"}


def end_of(framework, job, **options):
    task = framework.launch({"command": "echo ran", **job}, **({"taskfs": "driverless"} | options))
    last = task.until()
    assert (last.state == "TASK_FINISHED") or "ran\n" not in task.read("stdout")
    return "finished" if last.state == "TASK_FINISHED" else last.message


@pytest.mark.parametrize(
    ("job", "closed", "opened"),
    [
        ({"capabilities": ["SYS_PTRACE"]}, "", 'policy.capabilities = ["sys_ptrace"]'),
        ({"devices": ["/dev/kmsg"]}, "", None),
        ({}, 'policy.users = ["1000-2000"]', "policy.users = [0]"),
        ({"user": "alice"}, "policy.groups = [100]", "policy.groups = [44, 100]"),
        ({"pids": 500}, "resources.pids = 100", "resources.pids = 500"),
        ({"pids": 0}, "resources.pids = 100", ""),
        ({"rlimits": {"nofile": 500}}, "resources.rlimits.nofile = 100", ""),
        ({"image": "127.0.0.1:1/team/app"}, 'policy.registries = ["127.0.0.1:1/te", "docker.io"]', None),
    ],
)
def test_a_job_gets_only_what_the_policy_opens(cluster, framework, job, closed, opened):
    cluster.host.configure(closed)
    assert "is not open to jobs on this agent" in end_of(framework, job)
    if opened is not None:
        cluster.host.configure(opened)
        assert end_of(framework, job) == "finished"


def test_only_the_operator_allows_no_image_or_picks_the_backend(cluster, framework):
    cluster.host.configure("policy.require_image = true")
    assert "policy.require_image" in end_of(framework, {}, taskfs=None)
    assert "`backend` is not a known key" in end_of(framework, {"backend": "host"})


def test_a_link_does_not_get_round_the_host_paths(cluster, framework, folder, rootfs):
    put(folder, "open/file"), put(folder, "open-not/file"), put(folder, "shared/file")
    (
        link(folder, "open/out", folder / "open-not"),
        link(folder, "open/image", rootfs),
        link(folder, "open/in", "."),
    )
    cluster.host.configure(f'policy.host_paths = ["{folder}/open", "{folder}/shared:ro"]')
    for volume in ("open/in:/x", "shared:/x:ro"):
        assert end_of(framework, {"volumes": [f"{folder}/{volume}"], "command": "cat /x/file"}) == "finished"
    for volume in ("open/out:/x", "open/../open-not:/x", "open-not:/x", "shared:/x"):
        assert "policy.host_paths" in end_of(framework, {"volumes": [f"{folder}/{volume}"]})
    assert "policy.host_paths" in end_of(framework, {"image": f"{folder}/open/image"})


def test_executors_share_the_store_but_a_private_image_goes_only_to_who_may_pull_it(new_cluster, base_layer):
    cluster = new_cluster()
    host, framework = cluster.host, Framework(cluster)
    Registry(host, 5000).push_layers("team/app", [base_layer, tar_of(entry("secret", "x"))])
    guarded = Registry(host, 5001, auth=password_auth(host.folder))
    job, auth = {"image": f"{guarded.address}/team/app"}, {"username": "alice", "password": "secret"}
    own_rootfs = {"own_rootfs": True, "volumes": [SHARED_STATE], "gpus": 1}
    assert end_of(framework, job | {"registry_auth": auth}, **own_rootfs) == "finished"
    downloads = guarded.blob_downloads()
    assert end_of(framework, job | {"registry_auth": auth}) == "finished"
    assert guarded.blob_downloads() == downloads > 0

    put(
        host.folder,
        ".docker/config.json",
        json.dumps({"auths": {guarded.address: {"auth": base64.b64encode(b"alice:secret").decode()}}}),
    )
    with_login = {
        "executor_command": f"DOCKER_CONFIG={host.folder}/.docker exec {host.env['PATH'].partition(':')[0]}/gpuexec-executor"
    }
    assert "wants credentials" in end_of(framework, job | {"pull": "never"}, **with_login)
    assert "refused the credentials" in end_of(
        framework, job | {"registry_auth": auth | {"password": "guess"}}
    )
    host.configure(f'policy.host_credentials = ["{guarded.address}/team"]')
    assert end_of(framework, job, **with_login) == "finished"


def test_the_tasks_disk_resource_is_its_limit(cluster, framework):
    cluster.host.configure('resources.disk_interval = "50ms"')
    task = framework.launch(
        {"command": "dd if=/dev/zero of=big bs=1M count=3; sleep 1000"}, taskfs="driverless", disk=2
    )
    assert task.until("TASK_FAILED").reason == "REASON_CONTAINER_LIMITATION_DISK"


@pytest.mark.parametrize("deployment", [(), ("--executor-image", "gpuexec")], ids=["host", "own-rootfs"])
def test_one_agent_serves_a_trusted_role_and_an_untrusted_one(cluster, deployment):
    layer = put(
        cluster.host.path("/etc/gpuexec"), "config.d/ml.toml", 'roles.ml.policy.capabilities = ["SYS_PTRACE"]'
    )
    try:
        job = *deployment, "--taskfs", "driverless", "--cap-add", "SYS_PTRACE", "--", "true"
        assert cluster.submit("--role", "ml/vision", *job).returncode == 0
        assert "policy.capabilities" in cluster.submit("--role", "guests", *job).stderr
    finally:
        layer.unlink()
