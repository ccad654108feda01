"""What `--param` expands to, and what a retry or a kill does to a queue."""

import pytest

from executor import documents
from executor.job import sweeps, templates
from executor.job.model import Job
from executor.scheduler.policy.instance import Agent, Ending, Fate
from executor.scheduler.policy.placement import Demand
from executor.scheduler.policy.progress import Progress
from executor.scheduler.server.finding import candidates, chosen
from executor.scheduler.server.trust import Caller
from executor.scheduler.store.database import Database
from executor.scheduler.store.records import Standing, StoredJob
from isolators.edits import User
from isolators.errors import Invalid

AGENT = Agent("a", "a", "10.0.0.1:5051")


def job_of(**keys):
    return documents.convert(keys, Job, "the job")


def every(params):
    return [" ".join(sweeps.values_of(params, n).values()) for n in range(sweeps.size_of(params))]


def test_a_grid_a_list_and_flags_over_each():
    grid, listed = (
        job_of(params={"lr": [0.1, 1], "net": "cnn"}),
        job_of(params=[{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
    )
    assert every(grid.params) == ["0.1 cnn", "1 cnn"] and every(listed.params) == ["1 2", "3 4"]
    flags = sweeps.grid_of([r"net=a\,b, c", "net=d"])
    assert every(sweeps.crossed(grid.params, flags))[:4] == ["0.1 a,b", "0.1 c", "0.1 d", "1 a,b"]
    assert every(sweeps.crossed(listed.params, {"b": ("x", "y")})) == ["1 x", "1 y", "3 x", "3 y"]
    assert documents.convert(documents.plain(listed), Job, "the record").params == listed.params


def test_values_reach_the_command_and_the_variables():
    job = job_of(params={"top-k": [1, 2]}, instance=3, command=["run", "k={{ params.top-k }}", "{{other}}"])
    bound = templates.for_task(job, {}, "id")
    assert (bound.command, bound.env) == (("run", "k=2", "{{other}}"), {"GPUEXEC_PARAM_TOP_K": "2"})
    with pytest.raises(Invalid, match="parameter 'lr', which it does not have"):
        templates.with_params(job_of(params={"k": 1}, command="echo {{params.lr}}"))


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"params": {"a": []}}, "not 0"),
        ({"params": {name: list(range(100)) for name in "abcdefgh"}}, "from 1 to 100000"),
        ({"params": [{"a": 1}, {"b": 1}]}, "same names"),
        ({"params": {"a b": 1}}, "cannot name"),
        ({"params": {"a-b": 1, "A_B": 2}}, "differ only"),
        ({"params": {"a": [1, 2]}, "gang": True}, "a gang is one run"),
        ({"resume": "/r", "resume_key": "../x"}, "names a folder"),
        ({"code": {"source": "a", "image": "b"}}, "needs a folder"),
    ],
)
def test_bad_keys_are_refused(keys, phrase):
    with pytest.raises(Invalid, match=phrase):
        job_of(**keys)


def states(progress):
    return " ".join(instance.state for instance in progress.instances)


def test_a_killed_instance_spends_no_retry():
    progress = Progress("job-1", job_of(instances=3, retries=5), {})
    first = progress.launch_next(AGENT, 1)
    progress.stop(0, grace=2), progress.stop(1)
    assert progress.to_kill == [first] and progress.launch_next(AGENT, 1).number == 2
    progress.end(first, Ending(Fate.FAILED, 1, "it failed as it stopped", 2))
    assert states(progress) == "failed killed launching"
    progress.retry([0, 1, 2])
    assert states(progress) == "waiting waiting launching"
    assert (progress.launch_next(AGENT, 3).attempt, progress.to_kill) == (2, [])


def test_a_gang_is_stopped_and_retried_whole():
    progress = Progress("job-1", job_of(instances=2, gang=True, retries=1), {})
    members = [progress.launch_next(AGENT, 1) for _ in range(2)]
    progress.stop(1)
    assert progress.to_kill == members
    progress.end(members[0], Ending(Fate.FINISHED, 0, "", 2))
    progress.end(members[1], Ending(Fate.FAILED, 1, "", 2))
    assert states(progress) == "finished failed"
    progress.retry([1])
    assert states(progress) == "waiting waiting" and not any(each.is_stopping for each in members)


def test_a_name_may_have_dots_and_must_not_fit_two_unfinished_jobs(tmp_path):
    database, caller = Database(str(tmp_path / "queue.db")), Caller(User(1234, 1234), "ann")

    def add(job_id, stamp, uid=1234):
        facts = {"created": stamp, "stamp": stamp, "submitter": "ann", "demand": Demand({"gpus": 1})}
        database.add(
            StoredJob(id=job_id, name="v1.2", account=User(uid, uid), **facts), b"", Standing(), None
        )

    def meaning(text):
        found = chosen(candidates(database, caller, text), text)
        return found.id, found.number, found.attempt

    add(first := "job-0123456789ab", 1), add("job-aaaaaaaaaaaa", 2, uid=4321)
    assert [meaning(text) for text in ("v1.2", "v1.2.3", "v1.2.3.1", f"{first[:9]}.3")] == [
        (first, *rest) for rest in ((None, None), (3, None), (3, 1), (3, None))
    ]
    add(newer := "job-bbbbbbbbbbbb", 3)
    with pytest.raises(Invalid, match="fits several jobs"):
        meaning("v1.2")
    database.update(newer, Standing(ended=4), None, is_active=False, is_dispensable=False)
    assert meaning("v1.2")[0] == first
