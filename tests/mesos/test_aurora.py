"""Recorded Aurora payloads on a real agent, against what Thermos did with them."""

import base64
import json
import os
import subprocess
from pathlib import Path

import pytest
from support import DRIVER, LIB64, eventually, images
from support.cluster import Framework
from support.host import BIN
from support.services import ZooKeeper

CASES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("aurora-cases").glob("*.json"))
}


def payload(name, *edits):
    """`edits` change the job's JSON, and the Thrift length before it."""
    data = base64.b64decode(CASES[name]["task_info_data"])
    start = data.index(b'{"')
    size = int.from_bytes(data[start - 4 : start])
    job = json.loads(data[start : start + size])
    for edit in edits:
        edit(job)
    text = json.dumps(job).encode()
    return data[: start - 4] + len(text).to_bytes(4) + text + data[start + size :] if edits else data


def with_command(cmdline):
    return lambda job: job["task"]["processes"][0].update(cmdline=cmdline)


@pytest.fixture(scope="module")
def single_file(workspace):
    subprocess.run([BIN / "gpuexec", "bundle", "executor", "-o", workspace / "executor.pex"], check=True)
    return workspace / "executor.pex"


@pytest.mark.parametrize("taskfs", [None, "driverless"], ids=["no-image", "image"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "expect" in case])
def test_a_recorded_case_gives_thermoss_result(framework, name, taskfs):
    expect, task = CASES[name]["expect"], framework.launch(payload(name), taskfs=taskfs)
    task.until(expect["state"])
    trace, sandbox = task.read("sandbox/trace").splitlines(), task.sandbox / "sandbox"
    assert (trace if expect["trace_ordered"] else sorted(trace)) == expect["trace"]
    assert sorted(str(p.relative_to(sandbox)) for p in sandbox.glob(".logs/*/*/*")) == expect["log_files"]
    assert {process: len(list(sandbox.glob(f".logs/{process}/*"))) for process in expect["runs"]} == expect[
        "runs"
    ]
    if "rejected" in expect:
        assert task.states == expect["rejected"]["updates"] and "cycle" in task.updates[-1].message


def test_the_gpu_payload_runs_with_the_driver_through_the_single_file(
    cluster, framework, single_file, folder
):
    images.put(folder, "data/set"), (folder / "results").mkdir()
    # Mesos mounts these for the executor, on the agent's own filesystem, where the paths must exist.
    cluster.host.sh("mkdir -p /run/data /run/results")
    volumes = [
        {"host_path": f"{folder}/{name}", "container_path": f"/run/{name}", "mode": mode}
        for name, mode in (("data", "RO"), ("results", "RW"))
    ]
    recorded = CASES["payload-gpu-image-volumes"]["decoded"]["task"]["executorConfig"]["data"]["task"][
        "processes"
    ][0]["cmdline"]
    more = with_command(
        f"{recorded.replace(' /data', ' /run/data')}; probe load libcuda.so.1; probe cuda; touch /run/results/made; ! touch /run/data/no"
    )
    flags = "--mesos-containerizer-path=/usr/libexec/mesos/mesos-containerizer --no-create-user --from-a-later-thermos"
    command = f"PATH=/usr/bin:/bin exec {single_file} {flags}"
    task = framework.launch(
        payload("payload-gpu-image-volumes", more),
        gpus=2,
        taskfs="driverless",
        volumes=volumes,
        executor_command=command,
    )
    task.until("TASK_FINISHED")
    lines = task.read("sandbox/.logs/train/0/stdout").splitlines()
    assert {"set", "lib64", f"{LIB64}/libcuda.so.1 {DRIVER}", "error=0 devices=2"} <= set(lines)
    assert (folder / "results/made").exists() and "/executors/" in task.read("gpuexec.log")


def test_the_gpu_payload_as_it_was_recorded(framework, folder):
    (folder / "data").mkdir()
    layout = {"host_path": str(folder / "data"), "container_path": "unused", "mode": "RO"}
    task = framework.launch(
        payload("payload-gpu-image-volumes"), gpus=2, taskfs="with-data", volumes=[layout]
    )
    task.until("TASK_FINISHED")
    assert "/usr/local/nvidia:\nbin\n" in task.read("sandbox/.logs/train/0/stdout")


def test_running_waits_for_health_and_a_failed_check_fails_the_task(framework):
    script = "until [ -e go ]; do sleep 0.05; done; : > up.31020.0; until [ -e stop ]; do sleep 0.05; done; rm up.*; sleep 1000"

    def patient(job):
        job["health_check_config"].update(initial_interval_secs=600, interval_secs=0.1)

    def impatient(job):
        job["health_check_config"].update(initial_interval_secs=0.2, interval_secs=0.1)

    task = framework.launch(
        payload("payload-shell-health", with_command(script), patient), taskfs="driverless"
    )
    eventually(lambda: "starting work" in task.read("gpuexec.log") and task.states)
    assert task.states == ["TASK_STARTING"]
    (task.sandbox / "sandbox/go").touch()
    task.until("TASK_RUNNING"), task.kill(), task.until("TASK_KILLED")

    task = framework.launch(
        payload("payload-shell-health", with_command(script), impatient), taskfs="driverless"
    )
    assert "failed its health check" in task.until("TASK_FAILED").message
    assert "TASK_RUNNING" not in task.states
    framework.launch(payload("payload-shell-health"), taskfs="driverless").until("TASK_RUNNING")


def test_the_http_service_is_checked_announced_and_asked_to_stop(new_cluster):
    cluster = new_cluster()
    zookeeper = ZooKeeper(cluster.host)
    script = """echo fine > ready; mkdir cgi-bin; httpd -f -vv -p 127.0.0.1:{{thermos.ports[metrics]}} 2> requests &
        until grep -q url:/drain requests; do sleep 0.05; done"""

    def quick(job):
        job["health_check_config"].update(initial_interval_secs=60, interval_secs=0.1, timeout_secs=10)

    command = f"exec {BIN}/gpuexec-executor --announcer-ensemble={zookeeper.address} --announcer-allow-custom-serverset-path"
    task = Framework(cluster).launch(
        payload("payload-http-service", with_command(script), quick),
        taskfs="driverless",
        executor_command=command,
    )
    task.until("TASK_RUNNING")
    with zookeeper.client() as client:
        [node] = eventually(lambda: client.exists("/services/web") and client.get_children("/services/web"))
        http, health = ({"host": "localhost", "port": port} for port in (31027, 31020))
        endpoints = {"http": http, "aurora": http, "health": health, "metrics": health}
        assert json.loads(client.get(f"/services/web/{node}")[0]) == {
            "serviceEndpoint": http,
            "additionalEndpoints": endpoints,
            "status": "ALIVE",
            "shard": CASES["payload-http-service"]["decoded"]["instanceId"],
        }
        task.kill(), task.until("TASK_KILLED")
        assert node.startswith("member_") and not client.get_children("/services/web")
    assert "url:/drain" in task.read("sandbox/requests") and "serve exited with status 0" in task.read(
        "gpuexec.log"
    )


def test_the_user_and_logger_flags(framework):
    command = f"FROM_AGENT=yes exec {BIN}/gpuexec-executor --execute-as-user=daemon --preserve_env --runner-logger-destination=console --sandbox-mount-point=/box"
    task = framework.launch(
        payload("single-success", with_command("echo $(id -u) $(whoami) $PWD $FROM_AGENT {{thermos.user}}")),
        taskfs="driverless",
        executor_command=command,
    )
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("1 daemon /box yes daemon\n") and not os.path.exists(
        task.sandbox / "sandbox/.logs"
    )


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (payload("single-success", with_command("echo {{nothing}}")), "nothing binds {{nothing}}"),
        (payload("single-success")[:200], "cut short"),
    ],
    ids=["unbound", "cut-short"],
)
def test_a_bad_payload(framework, data, phrase):
    assert phrase in framework.launch(data).until("TASK_FAILED").message
