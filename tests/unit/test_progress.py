"""A job's state machine, its journal, and how its output is split into lines."""

import msgspec
import pytest
from executor.framework.storing import to_stored_job
from hypothesis import given
from hypothesis import strategies as st

from executor.handles.job.showing.display import Writer
from executor.job.model import Job
from executor.mesos.wire import Id, Labels, TaskStatus
from executor.scheduler.policy.instance import FINAL, Agent, Instance, State, task_id_of
from executor.scheduler.policy.progress import MAX_MOVES, Progress
from executor.scheduler.pools.mesos.resending import Reconciliation
from executor.scheduler.pools.mesos.task_builder import Deployment
from executor.scheduler.store.records import Destination, Jobs, Step
from isolators.base.volumes import Volume
from isolators.errors import Failure

AGENT = Agent("a", "a", "a:1")
REPORTS = {
    "running": ("TASK_RUNNING", None),
    "finished": ("TASK_FINISHED", {"cause": "task", "exit_code": 0}),
    "failed": ("TASK_FAILED", {"cause": "task", "exit_code": 3}),
    "killed": ("TASK_KILLED", {"cause": "killed", "exit_code": 143}),
    "gpu_fault": ("TASK_FAILED", {"cause": "gpu_fault", "exit_code": 125}),
    "invalid": ("TASK_FAILED", {"cause": "invalid", "exit_code": 127}),
    "lost": ("TASK_UNREACHABLE", None),
    "dropped": ("TASK_DROPPED", None),
}


def status(task_id, report):
    state, labels = REPORTS[report]
    return TaskStatus(task_id=Id(task_id), state=state, labels=labels and Labels.of(labels))


def launch_all(progress):
    return [task_id_of("job", progress.launch_next(AGENT, 1)) for _ in range(progress.waiting)]


def attempts_until_the_end(job, *reports):
    progress = Progress("job", job, {})
    while not progress.is_over:
        [task_id] = launch_all(progress)
        for report in reports:
            progress.on_status(status(task_id, report), 2)
    return progress.instances[0].attempt


@pytest.mark.parametrize(
    ("report", "attempts"),
    [
        ("finished", 1),
        ("killed", 1),
        ("invalid", 1),
        ("failed", 3),
        ("lost", MAX_MOVES + 3),
        ("gpu_fault", MAX_MOVES + 3),
    ],
)
def test_what_spends_a_retry(report, attempts):
    assert attempts_until_the_end(Job(retries=2), "running", report) == attempts


def test_a_gang_whose_member_is_lost_moves_for_free_although_the_others_fail_first():
    first, second, third = launch_all(progress := Progress("job", Job(instances=3, gang=True), {}))
    progress.on_status(status(first, "failed"), 2)
    assert [instance.number for instance in progress.to_kill] == [1, 2] and not progress.waiting
    progress.on_status(status(second, "killed"), 3), progress.on_status(status(third, "lost"), 4)
    assert progress.waiting == 3 and not progress.to_kill and not progress.instances[0].retries


def test_a_lost_task_is_taken_back_only_until_it_is_replaced():
    [first] = launch_all(progress := Progress("job", Job(), {}))
    progress.on_status(status(first, "lost"), 2), progress.on_status(status(first, "running"), 3)
    assert progress.instances[0].state is State.RUNNING and not launch_all(progress)
    progress.on_status(status(first, "lost"), 4), launch_all(progress)
    assert progress.current(status(first, "finished")) is None


@given(
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from([*REPORTS, "launch", "crash"])), max_size=60),
)
def test_under_any_reports_and_restarts_no_id_repeats_and_an_end_is_kept(gang, steps):
    job, journal, task_ids, ends = Job(instances=3, gang=gang, retries=1), {}, [], {}
    progress = Progress("job", job, {})
    for choice, what in steps:
        if what == "launch":
            assert not gang or progress.waiting in (0, 3)
            task_ids += launch_all(progress)
        elif what == "crash":
            stored = {number: msgspec.json.decode(line, type=Instance) for number, line in journal.items()}
            before, progress = progress, Progress("job", job, stored)
            assert (progress.instances, list(progress.to_kill)) == (
                before.instances,
                sorted(before.to_kill, key=lambda i: i.number),
            )
        elif task_ids:
            progress.on_status(status(task_ids[choice % len(task_ids)], what), 2)
        journal |= {instance.number: msgspec.json.encode(instance) for instance in progress.take_changes()}
        assert len(set(task_ids)) == len(task_ids)
        assert all(progress.instances[number].state is state for number, state in ends.items())
        ends |= {
            instance.number: instance.state for instance in progress.instances if instance.state in FINAL
        }
    progress.stop()
    for instance in list(progress.to_kill):
        progress.on_status(status(task_id_of("job", instance), "killed"), 3)
    assert progress.is_over


def test_reconciliation_backs_off_and_waits_for_the_executors_own_word():
    rounds = Reconciliation()
    assert [now for now in range(20) if rounds.due(["t"], now)] == [0, 1, 3, 7, 15]
    bare = TaskStatus(
        task_id=Id("t"), state="TASK_FAILED", source="SOURCE_MASTER", reason="REASON_RECONCILIATION"
    )
    assert not rounds.accepts(bare, 20) and not rounds.due(["t"], 99)
    assert (rounds.overdue(30), rounds.overdue(40)) == ([], [bare])
    assert rounds.due(["t"], 900)


def test_a_torn_last_line_of_the_journal_is_dropped_and_other_damage_is_named(tmp_path):
    record = Jobs(str(tmp_path)).create(to_stored_job(Job(), None, Destination(master="m:1"), Deployment()))
    record.commit(Step(framework_id="f"))
    journal = tmp_path / "jobs" / record.id / "journal"
    journal.write_bytes(journal.read_bytes() + b'{"instances":[{"num')
    assert record.progress().waiting == 1
    record.commit(Step([Instance(0, State.FINISHED)]))
    other = Jobs(str(tmp_path)).target(record.id).record
    assert other.progress().is_over and other.framework_id == "f" and not other.attach()
    journal.write_bytes(b"?\n" + journal.read_bytes())
    with pytest.raises(Failure, match="damaged at byte 0"):
        other.progress()


@pytest.mark.parametrize(
    ("is_terminal", "shown"),
    [(True, b"[1] one\n[1] 2%\n[1] 3% done\n"), (False, b"[1] one\r\n[1] \r1%\r2%\r3% done\n")],
)
def test_prefixed_output_keeps_lines_whole_and_a_terminal_gets_a_progress_bars_latest(is_terminal, shown):
    writer = Writer((sent := []).append, b"[1] ", is_terminal)
    for data in (b"on", b"e\r", b"\n\r1%\r2%\r3%", b" done"):
        writer.write(data)
    writer.close()
    assert b"".join(sent) == shown


def test_a_stored_job_keeps_the_options_of_its_volumes(tmp_path):
    written = ["/a:/a:ro,bind", "/b:/b:ro", "/c:/c", "v:/v:nocopy,volume"]
    job = Job(volumes=tuple(map(Volume.parse, written)))
    record = Jobs(str(tmp_path)).create(to_stored_job(job, None, Destination(master="m:1"), Deployment()))
    assert list(map(str, Jobs(str(tmp_path)).target(record.id).record.job.volumes)) == written
