"""The executor in its own root filesystem: one config with the host, and no rule skipped in silence."""

import pytest
from support import DRIVER, LIB64
from support.cluster import Framework
from support.host import STATE
from support.images import link, put

from executor import api
from executor.simulator.scenario import uuid_of

HOST_ROOT = {"host_path": "/", "container_path": "/host", "mode": "RW"}
DRIVER_CONTAINER = "/run/nvidia/driver"


def through_the_api(framework, **keys):
    job = api.load_job(keys)
    return framework.launch_info(
        lambda offer, task_id: api.task_info(
            job, offer, task_id, taskfs="driverless", executor_image="gpuexec"
        ),
        {"gpus": job.gpus.count, "cpus": 2},
    )


@pytest.mark.parametrize("driver_root", ["/", "/host"])
@pytest.mark.slow
def test_one_config_serves_the_host_and_both_deployments(cluster, framework, folder, rootfs, driver_root):
    put(folder, "real/for-all/a", "a\n"), put(folder, "real/open/b", "b\n"), put(folder, "closed/c")
    link(folder, "linked", folder / "real")
    cluster.host.configure(f"""
        gpu.driver_root = "{driver_root}"
        runtime.program = "runc"
        filesystem.volumes = ["{folder}/linked/for-all:/all:ro"]
        policy.host_paths = ["{folder}/linked/open:ro"]
    """)
    script, volume = "cat /all/a /open/b; probe load libnvidia-nvvm.so.4", f"{folder}/linked/open:/open:ro"
    expected = f"a\nb\n{LIB64}/libnvidia-nvvm.so.4"
    assert expected in cluster.host.run(rootfs, script, "--gpus", "1", "-v", volume).stdout
    for options in ({}, {"own_rootfs": True, "volumes": [HOST_ROOT]}):
        task = framework.launch(
            {"command": script, "volumes": [volume]}, gpus=1, taskfs="driverless", **options
        )
        task.until("TASK_FINISHED")
        assert expected in task.read("stdout")
        assert task.until("TASK_RUNNING").label("not_enforced") is None


def driver_seen(framework, **options):
    """Returns the version of a library that Mesos's own volume lacks, as a task in an image loads it."""
    job = {"command": "probe cuda && probe load libnvidia-nvvm.so.4"}
    task = framework.launch(job, gpus=1, own_rootfs=True, taskfs="driverless", **options)
    task.until("TASK_FINISHED")
    assert "error=0 devices=1" in task.read("stdout") and "lacks" not in task.read("stderr")
    return task.read("stdout").split(f"{LIB64}/libnvidia-nvvm.so.4 ")[1].split()[0]


@pytest.mark.parametrize("place", ["host", "container"])
def test_the_task_gets_the_hosts_whole_driver_before_and_after_an_upgrade(new_cluster, place):
    cluster = new_cluster(gpus=1)
    host, framework = cluster.host, Framework(cluster)
    host.sh(f"mkdir -p {DRIVER_CONTAINER}")

    def driver():
        # The agent needs the driver on the host when it starts, so the files are moved afterwards.
        if place == "container":
            found = "find /usr/lib -name '*.so.5[57]0.*' -type f"
            host.sh(f"{found} -exec cp --parents {{}} {DRIVER_CONTAINER} ';' -delete")
        return driver_seen(framework, volumes=[HOST_ROOT])

    assert driver() == DRIVER
    host.output("gpuexec-sim", "upgrade", "570.86.10")
    assert driver_seen(framework, volumes=[HOST_ROOT]) == DRIVER
    host.output("gpuexec-sim", "reload")
    assert driver() == "570.86.10"
    stale = framework.launch({"command": "true"}, gpus=1, own_rootfs=True).until("TASK_FAILED")
    assert "Mesos mounted no usable driver" in stale.message and "/host" in stale.message


def test_with_no_state_folder_on_the_host_the_driver_is_copied_for_the_one_task(new_cluster):
    cluster = new_cluster(gpus=1)
    cluster.host.sh(f"umount {STATE} && rmdir {STATE}")
    assert driver_seen(Framework(cluster), volumes=[HOST_ROOT]) == DRIVER
    cluster.wait_until_idle()
    assert not cluster.host.path(STATE).exists()
    assert not list(cluster.folder.glob("agent/slaves/*/frameworks/*/executors/*/runs/*/.gpuexec/state"))


def test_the_hosts_root_is_for_the_executor_alone(cluster, framework, folder):
    cluster.host.configure('policy.host_paths = ["/var/lib", "/etc"]')
    options = {"own_rootfs": True, "volumes": [HOST_ROOT]}
    for path in (folder, f"/host{folder}", f"/host{STATE}", "/var/lib", "/host/etc"):
        last = framework.launch({"command": "true", "volumes": [f"{path}:/x"]}, **options).until(
            "TASK_FAILED"
        )
        assert "policy.host_paths" in last.message or "the executor's own folder" in last.message
    task = framework.launch({"command": "echo /host/* /etc/gpuexec/*", "inherit": True}, **options)
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("/host/* /etc/gpuexec/*\n")


def test_without_the_shared_folders_it_says_what_is_not_enforced(cluster, framework):
    cluster.host.configure(f'filesystem.volumes = ["{STATE}/absent:/x"]')
    task = framework.launch({"command": "true"}, own_rootfs=True, taskfs="driverless")
    running = task.until("TASK_RUNNING")
    assert running.label("not_enforced") == "policy,leases,quarantine"
    for text in (running.message, task.read("gpuexec.log")):
        assert "not enforced: policy, because the host's /etc/gpuexec" in text
        assert f"leases and quarantine, because the host's {STATE}" in text
    task.until("TASK_FINISHED")


def test_the_apis_task_works_on_a_bare_agent_and_obeys_one_that_has_rules(new_cluster):
    cluster = new_cluster(gpus=1)
    host, framework = cluster.host, Framework(cluster)
    host.sh("rm -rf /etc/gpuexec")
    task = through_the_api(framework, command="probe cuda", gpus=1)
    task.until("TASK_FINISHED")
    assert task.until("TASK_RUNNING").label("not_enforced") is None
    assert "warning" not in task.read("stderr")
    host.configure('policy.users = ["1000-2000"]')
    assert "policy.users" in through_the_api(framework, command="true").until("TASK_FAILED").message
    host.configure("")
    faulty = framework.launch({"command": "sleep 1000"}, gpus=1)
    faulty.until("TASK_RUNNING"), host.output("gpuexec-sim", "xid", 0, 79), faulty.until("TASK_FAILED")
    assert host.path(f"{STATE}/quarantine/{uuid_of(0)}.json").exists()
    assert (
        through_the_api(framework, command="true", gpus=1).until("TASK_FAILED").label("cause") == "gpu_fault"
    )


@pytest.mark.parametrize(
    "config",
    [
        'filesystem.volumes = ["/srv/not-on-this-agent:/ds:ro"]',
        'filesystem.volumes = ["/tmp:/ds", "/var:/ds"]',
        'filesystem.devices = ["/etc/passwd"]',
        'security.user = "no-such-user"',
        'security.user = "5"\npolicy.users = [1000]',
        "no_such_key = 1",
        "[not toml",
    ],
)
def test_the_operators_mistake_has_the_cause_host(cluster, framework, config):
    cluster.host.configure(config)
    assert (
        framework.launch({"command": "true"}, taskfs="driverless").until("TASK_FAILED").label("cause")
        == "host"
    )
