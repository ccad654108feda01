"""The commands give the same answers for an ended task of this host and for an ended submitted job."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from executor.scheduler.policy.instance import Ending, Fate, Instance, State
from executor.scheduler.policy.placement import Demand
from executor.scheduler.store.database import Database
from executor.scheduler.store.records import Standing, Step, StoredJob
from executor.state.history import History, Summary
from isolators.edits import User


def store_task(state_dir):
    history = History(state_dir)
    os.makedirs(folder := history.folder_of("0123456789ab"))
    end = {"state": "failed", "ended": 2.0, "exit_code": 3}
    history.save(Summary("0123456789ab", "train", None, None, folder, [], {}, 1.0, **end))


def store_job(state_dir):
    os.makedirs(f"{state_dir}/scheduler")
    database, own = Database(f"{state_dir}/scheduler/queue.db"), User(os.getuid(), os.getgid())
    facts = {
        "created": 1.0,
        "stamp": 1.0,
        "submitter": "ana",
        "account": own,
        "demand": Demand({"places": 1}),
    }
    database.add(StoredJob(id="job-0123456789ab", name="train", **facts), b"{}", Standing(), None)
    failed = Instance(0, State.FAILED, attempt=1, ending=Ending(Fate.FAILED, 3, "it failed", 2.0))
    database.add_step("job-0123456789ab", msgspec.json.encode(Step([failed])))
    database.close()


@pytest.fixture(params=[store_task, store_job])
def gpuexec(request, tmp_path):
    request.param(str(tmp_path))
    env = os.environ | {"GPUEXEC_STATE_DIR": str(tmp_path)}
    return lambda *words: subprocess.run(
        [sys.executable, "-m", "executor", *words], env=env, capture_output=True, text=True, check=False
    )


def test_ps_and_wait_and_attach_tell_of_the_same_end(gpuexec):
    [entry] = json.loads(gpuexec("ps", "--json", "train").stdout)
    assert (entry["state"], entry["exit_code"], entry["results"]) == ("failed", 3, None)
    assert "failed (3)" in gpuexec("ps", "train").stdout
    assert gpuexec("wait", "train").stdout == "3\n"
    assert gpuexec("attach", "train").returncode == 3


def test_exec_says_that_it_is_not_running(gpuexec):
    refused = gpuexec("exec", "train", "true")
    assert refused.returncode == 125 and "is not running" in refused.stderr


def test_stop_is_no_error_and_rm_forgets_it(gpuexec):
    assert [gpuexec(verb, "train").stdout for verb in ("stop", "rm")] == ["train\n"] * 2
    assert gpuexec("ps", "train").returncode == 2
