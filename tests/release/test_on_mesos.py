"""A framework gets the statuses that the releases gave, and a job that a release left can be finished."""

import json
import subprocess
import sys

import pytest
from support import DRIVER, eventually
from support.images import put

from release.releases import FIRST, PREFIX, SECOND, WORK

pytestmark = pytest.mark.mesos

# The attributes that the test kit's manual shows, and that only an instance has.
KIT_ATTRIBUTES = """
def test_attributes(gpu_host, mesos_cluster):
    assert gpu_host.folder.is_dir()
    assert gpu_host.run("sh", "-c", "echo $GPUEXEC_MASTER").stdout.strip() == mesos_cluster.address
    offer = (framework := mesos_cluster.framework()).offer(cpus=1)
    task = framework.launch(offer, api.task_info(api.load_job({"command": "true"}), offer, "t"))
    last = task.until()
    assert task.updates[-1] is last and task.sandbox.is_dir()
    assert (last.state, last.reason, last.healthy) == ("TASK_FINISHED", None, None)
"""


def labels(status):
    return {label.key: label.value for label in status.labels.labels}


def ending(status):
    return status.state, status.reason, labels(status)["gpuexec.cause"], labels(status)["gpuexec.exit_code"]


def test_a_gpu_task_has_the_same_labels_at_each_state(cluster, framework):
    task = framework.launch({"command": "sleep 1000"}, gpus=1)
    starting, running = labels(task.until("TASK_STARTING")), labels(task.until("TASK_RUNNING"))
    assert starting["gpuexec.stdout_offset"].isdecimal() and starting["gpuexec.stderr_offset"].isdecimal()
    [gpu] = [g for g in cluster.host.json("gpus")["gpus"] if g["uuid"] == running["gpuexec.gpus"]]
    assert running["gpuexec.driver"] == DRIVER and DRIVER in running["gpuexec.driver_volume"]

    cluster.host.output("gpuexec-sim", "xid", gpu["id"], 79)
    last = task.until()
    cluster.host.output("gpuexec", "gpus", "clear")
    assert ending(last) == ("TASK_FAILED", None, "gpu_fault", "125")
    [usage] = json.loads(labels(last)["gpuexec.gpu_usage"])
    assert {"uuid", "samples", "mean_utilization", "peak_memory"} <= set(usage)


@pytest.mark.parametrize(
    ("job", "config", "expected"),
    [
        ({"command": "true"}, "", ("TASK_FINISHED", None, "task", "0")),
        ({"command": "exit 3"}, "", ("TASK_FAILED", None, "task", "3")),
        ({"no_such_key": 1}, "", ("TASK_FAILED", "REASON_TASK_INVALID", "invalid", "2")),
        (
            {"command": "true"},
            'runtime.program = "no-such-runtime"',
            ("TASK_FAILED", "REASON_CONTAINER_LAUNCH_FAILED", "host", "125"),
        ),
    ],
)
def test_each_end_has_the_same_state_reason_cause_and_code(cluster, framework, job, config, expected):
    cluster.host.configure(config)
    assert ending(framework.launch(job).until()) == expected


def test_a_task_that_a_signal_ends_has_its_name_in_a_label(framework):
    last = framework.launch({"command": ["sh", "-c", "kill -SEGV $$"]}).until()
    assert (labels(last)["gpuexec.signal"], labels(last)["gpuexec.exit_code"]) == ("SIGSEGV", "139")


def test_a_killed_task(framework):
    (task := framework.launch({"command": ["sleep", "1000"]})).until("TASK_RUNNING")
    task.kill()
    assert ending(task.until()) == ("TASK_KILLED", None, "killed", "143")
    assert task.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLING", "TASK_KILLED"]


def finish_the_detached_job(release, cluster):
    """The cluster is a new one, and the instance that had finished is not run again."""
    [job] = release["answers"]["ps --jobs"]
    host = release.restore(cluster.host)
    assert host.output("gpuexec", "attach", job["id"]) == "[1] 1 has finished\n"
    instances = host.json("ps", job["id"])
    assert [(each["state"], each["attempts"]) for each in instances] == [("finished", 1), ("finished", 2)]
    return host


def test_the_first_releases_detached_job_is_finished(cluster):
    finish_the_detached_job(FIRST, cluster)


def test_the_second_releases_detached_job_is_finished_from_its_code_and_its_checkpoint(new_cluster):
    host = finish_the_detached_job(SECOND, new_cluster())
    assert host.sh(f"cd {WORK}/project/results; grep -r . | sort").split() == ["0/tries:1", "1/tries:2"]
    assert host.output("gpuexec", "wait", "detached") == "0\n"


def test_a_job_that_the_releases_client_is_running_is_taken_over(new_cluster, folder):
    if not SECOND.is_in_git():
        pytest.skip(f"this checkout's history does not have {SECOND.commit}")
    SECOND.install(host := (cluster := new_cluster()).host)
    script = f"""echo $GPUEXEC_INSTANCE >>{folder}/runs; until [ -e {folder}/go ]; do sleep 0.05; done
        echo $TOKEN >$GPUEXEC_OUTPUT/token"""
    flags = (
        f"--master={cluster.address}",
        f"--executor-command={PREFIX}/bin/gpuexec-executor",
        "--secret=TOKEN",
    )
    words = *flags, "-d", "--gpus=2", "--instances=2", f"--output={folder}/out", "--", "sh", "-c", script
    job = host.output(f"{PREFIX}/bin/gpuexec", "submit", *words, env={"TOKEN": "kept"}).strip()
    eventually((folder / "runs").exists)

    def clients():
        return [line for line in host.processes().values() if PREFIX in line and "gpuexec-" not in line]

    assert clients()
    assert [(row["state"], row["id"]) for row in host.json("queue")] == [("running", job), ("waiting", job)]
    assert not clients()
    (folder / "go").touch()
    result = host.gpuexec("wait", job)
    assert result.stdout == "0\n", result.stderr
    assert (folder / "runs").read_text().split() == ["0", "1"]
    assert [path.read_text() for path in folder.glob("out/*/token")] == ["kept\n"] * 2
    cluster.wait_until_no_framework()


def test_the_tests_in_the_test_kits_manual_still_pass(folder):
    put(folder, "test_theirs.py", "\n".join([*SECOND["kit_examples"], KIT_ATTRIBUTES]))
    flags = "-q", "-p", "no:cacheprovider", "--strict-markers", "--require-gpu-host"
    said = subprocess.run(
        [sys.executable, "-m", "pytest", *flags], cwd=folder, capture_output=True, text=True
    )
    assert "3 passed" in said.stdout, said.stdout
