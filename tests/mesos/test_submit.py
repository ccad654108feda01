"""`gpuexec submit` against a real master and agent."""

import signal
import subprocess

import msgspec
import pytest
from support import DRIVER, LIB64, assert_refused, images
from support.cluster import MASTER, Framework
from support.host import BIN

from executor import api

DEPLOYMENTS = pytest.mark.parametrize(
    "deployment", [(), ("--executor-image", "gpuexec")], ids=["on-host", "own-rootfs"]
)


@DEPLOYMENTS
def test_it_shows_the_tasks_output_and_returns_its_exit_code(cluster, deployment):
    script = "probe load libcuda.so.1; echo oops >&2; exit 42"
    result = cluster.submit(*deployment, "--gpus", "2", "--taskfs", "driverless", "--", "sh", "-c", script)
    assert (result.returncode, result.stdout) == (42, f"{LIB64}/libcuda.so.1 {DRIVER}\n")
    job = cluster.host.json("ps", "--jobs", "--all")[0]["id"]
    said = [line for line in result.stderr.splitlines() if "gpuexec: warning" not in line]
    assert said == [f"gpuexec: submitted {job}", "oops"]
    cluster.wait_until_no_framework()


@DEPLOYMENTS
def test_a_local_image_and_volumes_are_mounted_by_mesos(cluster, deployment, base_layer, folder):
    archive = images.docker_archive(folder / "image.tar", [base_layer])
    flags = "--image", archive, "-v", f"{folder}:/out", "--gpus", "1"
    result = cluster.submit(*deployment, *flags, "--", "sh", "-c", "probe cuda > /out/result")
    assert result.returncode == 0, result.stderr
    assert (folder / "result").read_text() == "error=0 devices=1\n"


@pytest.mark.slow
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
    cluster.wait_until_no_framework()


@pytest.mark.default_allocation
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
        ("--master zk://user:hunter2@127.0.0.1:2181 -- true", 2, "needs the masters' path"),
        ("--master https://127.0.0.1:5050 --ca-file /absent -- true", 2, "cannot read the certificates"),
        ("--role a/../b -- true", 125, "the master refused the framework"),
        ("--credential /etc/passwd -- true", 2, "does not hold one credential"),
        ("--constraint rack -- true", 2, "is not a constraint"),
        ("--constraint rack=a -- true", 125, "needs rack=a; the agents have none"),
        ("--instances 0 -- true", 2, "`instances` must be from 1"),
        ("--instances 4 --gang --gpus 1 -- true", 125, "room for 4 at once; the agents have room for 3"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_one_message(cluster, argv, code, phrase):
    assert_refused(cluster.submit(*argv.split()), phrase, code=code)
    cluster.wait_until_no_framework()


def test_the_python_api_builds_a_task_for_another_framework(framework, folder):
    (folder / "token").write_text("hunter2\n")
    keys = {"gpus": 1, "ports": ["http"], "secrets": {"T": f"file:{folder}/token"}}
    job = api.load_job(keys | {"command": "probe cuda; echo $PORT_HTTP $T >&2; exit 3"})

    def build(offer, task_id):
        assert api.why_not(job, offer) is None
        assert (
            api.why_not(api.load_job({"gpus": 9}), [offer])
            == "the task needs 9 GPUs; the largest offer has 3"
        )
        command = str(BIN / "gpuexec-executor")
        return api.task_info(job, offer, task_id, taskfs="driverless", executor_command=command)

    last = (task := framework.launch_info(build, {"gpus": 3})).until()
    results = [api.result(msgspec.to_builtins(status)) for status in task.updates]
    assert results == [None, None, ("TASK_FAILED", "task", 3, last.message)]
    assert "devices=1" in task.read("stdout") and last.message.endswith("31000 ***")


@pytest.mark.parametrize("keys", [{"secrets": {"A": "file:/etc/shadow"}}, {"files": ["/etc/shadow"]}])
def test_an_executor_reads_no_file_that_a_job_names(framework, keys):
    status = framework.launch({"command": "true", **keys}).until("TASK_FAILED")
    assert status.label("cause") == "invalid" and "reads none of its host's" in status.message
