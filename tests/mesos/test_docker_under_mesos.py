"""The docker backend under a real agent, with a real dockerd beside it."""

from support import eventually
from support.services import Dockerd


def test_the_container_belongs_to_the_mesos_container(cluster, framework, rootfs, folder):
    host, docker = cluster.host, Dockerd(cluster.host)
    host.configure(f'runtime.backend = "docker"\npolicy.host_paths = ["{rootfs}", "{folder}"]')
    (folder / "note").write_text("from the volume\n")
    job = {"image": str(rootfs), "volumes": [f"{folder}:/data:ro"]}

    refused = framework.launch(job | {"command": "true", "backend": "oci"}).until()
    assert refused.label("cause") == "invalid" and "backend" in refused.message

    task = framework.launch(job | {"command": "cat /data/note; probe cuda; exec sleep 1001"}, gpus=1)
    task.wait_for_output("from the volume\nerror=0 devices=1\n")
    container, docker_id = task.sandbox.name, docker("ps", "-q", "--no-trunc").strip()
    [pid] = eventually(lambda: [pid for pid, line in host.processes().items() if line == "sleep 1001 "])
    cgroups = host.sh(f"cat /proc/{pid}/cgroup")
    for controller in ("devices", "freezer", *["memory"] * cluster.has_memory_cgroup):
        assert f"{controller}:/mesos/{container}/{docker_id}\n" in cgroups
    task.kill(), task.until("TASK_KILLED")
    assert docker("ps", "-aq") == ""
    eventually(lambda: not [path for path in host.cgroups() if container in path], "its cgroups to go")

    # With the executor and its guard gone, it is the agent that ends the container.
    task = framework.launch(job | {"command": "echo ready; exec sleep 1001"}, gpus=1)
    task.wait_for_output("ready")
    container = task.sandbox.name
    ours = [
        pid for pid, line in host.processes().items() if "gpuexec-guard" in line or "gpuexec-executor" in line
    ]
    host.call("kill", "-9", *sorted(ours, reverse=True))
    task.until("TASK_FAILED")
    assert "sleep 1001 " not in host.processes().values()
    host.output("gpuexec", "ps")
    assert docker("ps", "-aq") == "" and not [path for path in host.cgroups() if container in path]
