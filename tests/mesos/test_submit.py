"""`gpuexec submit` against a real master and agent."""

import signal
import subprocess

import pytest
from support import DRIVER, LIB64, assert_refused, images
from support.cluster import MASTER, Framework
from support.host import BIN

from executor.framework.client import operator_call

DEPLOYMENTS = pytest.mark.parametrize(
    "deployment", [(), ("--executor-image", "gpuexec")], ids=["on-host", "own-rootfs"]
)


def frameworks(cluster):
    with cluster.host.network():
        return (
            operator_call(MASTER, {"type": "GET_FRAMEWORKS"}, dict)
            .get("get_frameworks", {})
            .get("frameworks", [])
        )


@DEPLOYMENTS
def test_it_shows_the_tasks_output_and_returns_its_exit_code(cluster, deployment):
    script = "probe load libcuda.so.1; echo oops >&2; exit 42"
    result = cluster.submit(*deployment, "--gpus", "2", "--taskfs", "driverless", "--", "sh", "-c", script)
    assert (result.returncode, result.stdout) == (42, f"{LIB64}/libcuda.so.1 {DRIVER}\n")
    assert [line for line in result.stderr.splitlines() if "gpuexec: warning" not in line] == ["oops"]
    assert not frameworks(cluster)


@DEPLOYMENTS
def test_a_local_image_and_volumes_are_mounted_by_mesos(cluster, deployment, base_layer, folder):
    archive = images.docker_archive(folder / "image.tar", [base_layer])
    flags = "--image", archive, "-v", f"{folder}:/out", "--gpus", "1"
    result = cluster.submit(*deployment, *flags, "--", "sh", "-c", "probe cuda > /out/result")
    assert result.returncode == 0, result.stderr
    assert (folder / "result").read_text() == "error=0 devices=1\n"


def test_an_executor_image_bundled_with_runc(cluster, agent_images, folder):
    (config := folder / "config.toml").write_text('[runtime]\nprogram = "runc"\ninit = "tini-static"')
    subprocess.run(
        [BIN / "gpuexec", "bundle", "image", "--config", config, "-o", agent_images / "with-runc.tar"],
        check=True,
    )
    result = cluster.submit(
        "--executor-image", "with-runc", "--gpus", "1", "--taskfs", "driverless", "--", "probe", "cuda"
    )
    assert result.stdout == "error=0 devices=1\n", result.stderr


def test_large_binary_output_arrives_whole(cluster, folder):
    (folder / "data").write_bytes(data := bytes(range(256)) * 12_000)
    assert cluster.submit("--", "cat", folder / "data", text=False).stdout == data


def test_ctrl_c_stops_the_task(cluster):
    script = "trap 'echo caught; exit' TERM; echo ready; sleep 1000 & wait"
    client = cluster.host.spawn("gpuexec", "submit", "--master", MASTER, "--", "sh", "-c", script)
    assert client.stdout.readline() == "ready\n"
    client.send_signal(signal.SIGINT)
    assert (client.stdout.read(), client.wait()) == ("caught\n", 130)
    assert not frameworks(cluster)


def test_it_waits_for_busy_gpus_and_says_why(cluster):
    framework = Framework(cluster)
    holder = framework.launch({"command": "sleep 1000"}, gpus=2)
    holder.until("TASK_RUNNING")
    framework.give_up_offers()
    result = cluster.submit("--gpus", "2", "--wait", "1s", "--", "true")
    assert_refused(result, "no offer fitted within 1 s", "needs 2 GPUs; the largest offer has 1")
    client = cluster.host.spawn("gpuexec", "submit", "--master", MASTER, "--gpus", "2", "--", "true")
    assert "waiting: the task needs 2 GPUs" in client.stderr.readline()
    framework.close()
    assert client.wait() == 0, client.stderr.read()


@pytest.mark.parametrize(
    ("argv", "code", "phrase"),
    [
        ("--gpus 4 -- true", 125, "needs 4 GPUs; the largest agent has 3"),
        ("--gpus 1.5 -- true", 2, "not a whole number"),
        ("--gpus all -- true", 2, "Give a count"),
        ("--image /absent.tar -- true", 125, "'/absent.tar' in HOST_PATH volume does not exist"),
        ("--taskfs absent -- true", 125, "absent"),
        ("--executor-command /absent -- true", 125, "/absent: not found"),
        ("-- absent", 127, "'absent' was not found"),
        ("--master 127.0.0.1:1 -- true", 125, "cannot reach Mesos at 127.0.0.1:1: Connection refused"),
        ("--master 127.0.0.1:5051 -- true", 125, "Check that it is a Mesos master"),
        ("--master host:port -- true", 2, "not a master's address"),
    ],
)
def test_bad_input_gets_one_message(cluster, argv, code, phrase):
    assert_refused(cluster.submit(*argv.split()), phrase, code=code)
    assert not frameworks(cluster)
