"""A framework gets the statuses that the release gave, and a job that the release left can be finished."""

import json

import pytest
from support import DRIVER

from release.stored import restore
from release.surface import released

pytestmark = pytest.mark.mesos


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
    assert {"uuid", "mean_utilization", "peak_memory"} <= set(usage)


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


def test_a_killed_task(framework):
    (task := framework.launch({"command": ["sleep", "1000"]})).until("TASK_RUNNING")
    task.kill()
    assert ending(task.until()) == ("TASK_KILLED", None, "killed", "143")
    assert task.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLING", "TASK_KILLED"]


def test_the_detached_job_is_finished_on_a_new_cluster_without_repeating_what_was_done(cluster):
    [job] = released("answers")["ps --jobs"]
    host = restore(cluster.host)
    assert host.output("gpuexec", "attach", job["id"]) == "[1] 1 has finished\n"
    assert [(i["state"], i["attempts"]) for i in host.json("ps", job["id"])] == [
        ("finished", 1),
        ("finished", 2),
    ]
