"""A job's state machine, and how its output is split into lines."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.handles.job.showing.display import Writer
from executor.job.model import Job
from executor.mesos.wire import Id, Labels, TaskStatus
from executor.scheduler.policy.instance import FINAL, Agent, Instance, State, task_id_of
from executor.scheduler.policy.progress import MAX_MOVES, Progress
from executor.scheduler.pools.mesos.resending import Reconciliation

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


@pytest.mark.parametrize("gang", [False, True])
def test_a_preempted_task_waits_again_for_free_however_often(gang):
    progress = Progress("job", Job(instances=2, gang=gang), {})
    for _ in range(MAX_MOVES + 2):
        launch_all(progress), progress.preempt(0, "job-other")
        assert [instance.number for instance in progress.to_kill] == [0, 1][: 1 + gang]
        for instance in progress.to_kill:
            # The second member of a gang fails by itself, because the first has gone.
            progress.on_status(
                status(task_id_of("job", instance), "failed" if instance.number else "killed"), 2
            )
    first = progress.instances[0]
    assert (first.state, first.retries, first.moves, first.ending.cause) == (State.WAITING, 0, 0, "preempted")


def test_a_task_that_finishes_as_it_is_preempted_has_finished():
    [task_id] = launch_all(progress := Progress("job", Job(), {}))
    progress.preempt(0, "job-other"), progress.on_status(status(task_id, "finished"), 2)
    assert progress.instances[0].state is State.FINISHED
