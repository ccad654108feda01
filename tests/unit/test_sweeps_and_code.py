"""What `--param` expands to, and what a retry or a kill does to a queue."""

import pytest
from executor.framework.storing import to_stored_job

from executor import documents
from executor.job import sweeps, templates
from executor.job.model import Job
from executor.scheduler.policy.instance import Agent, Ending, Fate
from executor.scheduler.pools.mesos.task_builder import Deployment
from executor.scheduler.store.records import Destination, Jobs, Request, Step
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


def new_record(tmp_path, **keys):
    return Jobs(str(tmp_path)).create(
        to_stored_job(job_of(**keys), None, Destination(master="m:1"), Deployment())
    )


def states(progress):
    return " ".join(instance.state for instance in progress.instances)


def test_a_killed_instance_spends_no_retry_and_each_request_is_obeyed_once(tmp_path):
    progress = (record := new_record(tmp_path, instances=3, retries=5)).progress()
    first = progress.launch_next(AGENT, 1)
    record.request(Request(stop=0, grace=2)), record.request(Request(stop=1))
    record.commit(record.apply_requests(progress))
    assert progress.to_kill == [first] and progress.launch_next(AGENT, 1).number == 2
    progress.end(first, Ending(Fate.FAILED, 1, "it failed as it stopped", 2))
    assert states(progress) == "failed killed launching"
    progress.retry([0, 1, 2])
    assert record.apply_requests(progress) is None and states(progress) == "waiting waiting launching"
    assert (progress.launch_next(AGENT, 3).attempt, progress.to_kill) == (2, [])


def test_a_gang_is_stopped_and_retried_whole_under_a_new_framework(tmp_path):
    progress = (record := new_record(tmp_path, instances=2, gang=True, retries=1)).progress()
    members = [progress.launch_next(AGENT, 1) for _ in range(2)]
    progress.stop_one(1, None)
    assert progress.to_kill == members
    (
        progress.end(members[0], Ending(Fate.FINISHED, 0, "", 2)),
        progress.end(members[1], Ending(Fate.FAILED, 1, "", 2)),
    )
    record.commit(Step(progress.take_changes(), framework_id=record.id, is_closed=True))
    record.ask_to_stop(), record.request(Request(retry=[1])), record.reopen()
    other = Jobs(str(tmp_path)).target(record.id).record
    assert states(other.progress()) == "waiting waiting" and not (other.is_closed or other.is_asked_to_stop)
    assert (other.current_framework, other.framework_of(members[0].round)) == (f"{record.id}-1", record.id)


def test_a_name_may_have_dots_and_must_not_fit_two_unfinished_jobs(tmp_path):
    jobs, record = Jobs(str(tmp_path)), new_record(tmp_path, name="v1.2", instances=4)
    found = [jobs.target(text) for text in ("v1.2", "v1.2.3", "v1.2.3.1", f"{record.id[:9]}.3")]
    assert [(t.record.id, *t[1:]) for t in found] == [
        (record.id, *rest) for rest in ((None, None), (3, None), (3, 1), (3, None))
    ]
    newer = new_record(tmp_path, name="v1.2")
    with pytest.raises(Invalid, match="fits several jobs"):
        jobs.target("v1.2")
    (progress := newer.progress()).stop()
    newer.commit(Step(progress.take_changes()))
    assert jobs.target("v1.2").record.id == record.id
