"""Docker's flags in a job that comes through Mesos: what is offered, and what the operator allows."""

import pytest
from support import eventually, routers
from support.cluster import MASTER
from support.host import BIN


@pytest.mark.parametrize("deployment", [[], ["--executor-image", "gpuexec"]], ids=["host", "own rootfs"])
def test_two_instances_listen_on_one_port_behind_the_offered_ones(cluster, deployment):
    host, script = (
        cluster.host,
        "echo {{instance}} > index.html; httpd -p 8000; echo first; echo ready; sleep 1000",
    )
    flags = "-d", "--instances=2", "-m", "128m", "--taskfs", "driverless", "-p", "8000:8000", *deployment
    result = host.gpuexec("submit", "--master", MASTER, *flags, "--", "sh", "-c", script)
    assert "Mesos chooses the host's port for 8000" in result.stderr, result.stderr
    eventually(lambda: host.output("gpuexec", "logs", result.stdout.strip()).count("ready") == 2, seconds=60)
    job = result.stdout.strip()
    assert host.output("gpuexec", "logs", "--tail=1", f"{job}.0") == "ready\n"
    assert host.output("gpuexec", "logs", "--tail=9", f"{job}.0") == "first\nready\n"
    assert "tcp8000" in host.output("gpuexec", "ps", job)
    tasks = host.json("ps")
    ports = [task["ports"]["tcp8000"] for task in tasks]
    assert [task["published"] for task in tasks] == [[f"0.0.0.0:{port}->8000/tcp"] for port in ports]
    pages = (host.output("busybox", "wget", "-qO-", f"http://127.0.0.1:{port}") for port in ports)
    assert sorted(pages) == ["0\n", "1\n"]
    host.output("gpuexec", "stop", job)


def test_an_executor_uses_the_agents_pasta_and_leaves_none(new_cluster):
    host = new_cluster().host
    # An executor has only the system's PATH.
    host.output("ln", "-s", routers.install_pasta(host), "/usr/local/bin")
    script = "echo served > index.html; httpd -p 80; echo ready; sleep 1000"
    flags = "-d", "-m", "128m", "--taskfs", "driverless", "-p", "80"
    job = host.output("gpuexec", "submit", "--master", MASTER, *flags, "--", "sh", "-c", script).strip()
    eventually(lambda: "ready" in host.output("gpuexec", "logs", job), seconds=60)
    [port] = (task["ports"]["tcp80"] for task in host.json("ps"))
    assert list(routers.running(host).values()) == ["pasta"]
    assert host.output("busybox", "wget", "-qO-", f"http://127.0.0.1:{port}") == "served\n"
    host.output("gpuexec", "stop", job)
    eventually(lambda: not routers.running(host), "the router to end")


def test_the_operators_network_maps_what_was_offered_and_nothing_else(cluster, framework):
    cluster.host.configure('filesystem.network = "private"')
    task = framework.launch({"command": "kill -SEGV $$", "publish": ["80"]}, ports=2)
    first, *rest = task.until("TASK_RUNNING").label("published").split(",")
    port = int(first.partition("->")[0].partition(":")[2])
    assert [first, *rest] == [
        f"0.0.0.0:{port}->80/tcp",
        *(f"0.0.0.0:{port + 1}->{port + 1}/{p}" for p in ("tcp", "udp")),
    ]
    end = task.until()
    assert (end.message, end.label("signal")) == ("the task was ended by SIGSEGV", "SIGSEGV")
    end = framework.launch({"command": "true", "publish": ["2222:22"]}, ports=1).until()
    assert end.reason == "REASON_TASK_INVALID" and "has no port 2222" in end.message


def test_a_named_volume_needs_the_operators_leave_and_no_host_folder_is_made(cluster, framework, folder):
    job = {"command": "echo run >> /v/f; cat /v/f", "volumes": ["team-a:/v:volume"]}
    assert "policy.volumes" in framework.launch(job, taskfs="driverless").until().message
    cluster.host.configure(f'policy.volumes = ["team-*"]\npolicy.host_paths = ["{folder}"]')
    for runs in 1, 2:
        (task := framework.launch(job, taskfs="driverless")).until("TASK_FINISHED")
        assert task.read("stdout").count("run\n") == runs
    end = framework.launch(job | {"volumes": [f"{folder}/new:/v"]}, taskfs="driverless").until()
    assert end.reason == "REASON_TASK_INVALID" and not (folder / "new").exists()


def test_an_executors_flag_may_not_name_both_a_sandboxs_file_and_an_allowed_volume(cluster, framework):
    cluster.host.output("gpuexec", "volume", "create", "stderr")
    command = f"{BIN}/gpuexec-executor -v stderr:/mnt/log:ro -- test -f /mnt/log"
    end = framework.launch_as_sent(command).until()
    assert end.state == "TASK_FINISHED", end.message
    cluster.host.configure('policy.volumes = ["*"]')
    assert "both a named volume and the path" in framework.launch_as_sent(command).until().message
