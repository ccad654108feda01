"""The scheduler beside other frameworks and under an operator, at Mesos's default allocation interval."""

import re
import time

import pytest
from support import assert_refused, eventually

pytestmark = pytest.mark.default_allocation


def noting(folder, name):
    return (
        "--",
        "sh",
        "-c",
        f"echo {name} >>{folder}/order; until [ -e {folder}/go-{name} ]; do sleep 0.05; done",
    )


def started(folder):
    return (folder / "order").read_text().split() if (folder / "order").exists() else []


def calls(cluster, kind):
    return len(re.findall(f"Processing {kind} call", cluster.log("master").read_text()))


def test_all_jobs_are_one_framework_that_takes_offers_only_while_they_wait(cluster, folder):
    jobs = [cluster.submit("-d", "--gpus=2", *noting(folder, n)).stdout.strip() for n in "abc"]
    eventually(lambda: started(folder) == ["a"])
    assert len(cluster.listed("frameworks")) == 1
    declined = calls(cluster, "DECLINE")
    time.sleep(6)
    assert calls(cluster, "DECLINE") <= declined + 2
    for name in "ab":
        (folder / f"go-{name}").touch()
    eventually(lambda: started(folder) == list("abc"))
    [framework] = cluster.listed("frameworks")
    last = re.findall(r"Processing (SUPPRESS|REVIVE) call", cluster.log("master").read_text())[-1]
    assert last == "SUPPRESS" and not framework.get("offers")
    (folder / "go-c").touch()
    assert cluster.host.gpuexec("wait", *jobs).stdout == "0\n" * 3
    cluster.wait_until_no_framework()


def test_many_peoples_waiting_jobs_keep_no_offer_from_one_that_runs(cluster, folder):
    sweep = cluster.submit(
        "-d", "--gpus=1", "--instances=4", *noting(folder, "$GPUEXEC_INSTANCE")
    ).stdout.strip()
    eventually(lambda: len(started(folder)) == 3)
    people = [{"GPUEXEC_STATE_DIR": f"{folder}/person-{n}"} for n in range(7)]
    large = [cluster.submit("-d", "--gpus=3", "--", "true", env=env).stdout.strip() for env in people]
    assert len(cluster.listed("frameworks")) == 8
    (folder / "go-1").touch()
    eventually(lambda: "3" in started(folder), "the sweep's last instance", 60)
    for number in 0, 2, 3:
        (folder / f"go-{number}").touch()
    assert cluster.host.gpuexec("wait", sweep).stdout == "0\n"
    for job, env in zip(large, people, strict=True):
        assert cluster.host.gpuexec("wait", job, env=env).stdout == "0\n"
    cluster.wait_until_no_framework()


@pytest.mark.parametrize("forgets", ["by the next teardown", "by a restart"])
def test_a_job_that_was_torn_down_never_runs_again(new_fleet, folder, forgets):
    fleet = new_fleet()
    flags = {"max_completed_frameworks": 1, "agent_ping_timeout": "1secs", "max_agent_ping_timeouts": 3}
    master = fleet.spawn_master("master", **flags)
    fleet.start_agent("a")
    running, waiting = (fleet.submit("-d", "--gpus=2", *noting(folder, n)).stdout.strip() for n in "ab")
    eventually(lambda: started(folder))
    fleet.host.kill_scheduler()
    fleet.ask("TEARDOWN", framework_id=fleet.listed("frameworks")[0]["framework_info"]["id"])
    eventually(lambda: not fleet.host.json("ps"), "the task's end")
    if forgets == "by a restart":
        master.kill(), master.wait()
        fleet.spawn_master("master", **flags)
        eventually(lambda: fleet.listed("agents"), "the agent", 60)
    else:
        assert fleet.submit("--", "true", env={"GPUEXEC_STATE_DIR": f"{folder}/other"}).returncode == 0
        fleet.wait_until_no_framework()
    for job in running, waiting:
        assert_refused(fleet.host.gpuexec("attach", job), "the master has removed the job")
        assert fleet.host.json("ps", job)[0]["cause"] == "torn_down"
    assert fleet.submit("--gpus=2", "--", "true").returncode == 0 and started(folder) == ["a"]
