"""The table of stages, who gets a signal that is passed on, `warn_signal`, and the agent's limits."""

import signal
from signal import SIGINT, SIGQUIT, SIGUSR1

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor import api
from executor.backends.process_tree import LiveProcess, mask, receivers
from executor.job.request import Outcome
from executor.mesos import statuses
from executor.mesos.wire import Id, TaskStatus
from executor.scheduler.policy.instance import Fate, Instance, State, ending_of
from executor.supervisor.stages import TRANSITIONS, Action, Event, Stage, move
from isolators.errors import Cause

ORDER = list(Stage)


def walk(events):
    stage, actions = Stage.ACTIVE, []
    for event in events:
        if step := move(stage, event):
            assert ORDER.index(step.stage) >= ORDER.index(stage)
            stage = step.stage
            actions.append(step.action)
    return stage, actions


@pytest.mark.parametrize(
    ("events", "actions"),
    [
        ("PROCESS_EXITED CALLS_OVER COMMAND_EXITED", "KILL_CONTAINER"),
        ("PLAN_DECIDED ALL_GONE FINALS_DECIDED", "SEND_STOP_SIGNAL RUN_FINALS KILL_CONTAINER"),
        (
            "STOP CALLS_OVER PROCESS_EXITED COMMAND_EXITED ALL_GONE FINALS_DECIDED",
            "MAKE_CALLS SEND_STOP_SIGNAL LOOK_FOR_ORPHANS RUN_FINALS KILL_CONTAINER",
        ),
        (
            "STOP STOP STOP_AT_ONCE STOP GRACE_OVER ALL_GONE STOP_AT_ONCE TIME_UP",
            "MAKE_CALLS SEND_STOP_SIGNAL SHORTEN_GRACE KILL_PROCESSES RUN_FINALS KILL_CONTAINER",
        ),
        ("STOP_AT_ONCE TIME_UP ALL_GONE", "SEND_STOP_SIGNAL KILL_CONTAINER"),
    ],
)
def test_the_ways_through_the_stages(events, actions):
    assert walk(Event[name] for name in events.split()) == (
        Stage.ENDING,
        [Action[n] for n in actions.split()],
    )


@given(st.lists(st.sampled_from(Event), max_size=30))
def test_a_task_never_goes_back_or_repeats_a_step_and_time_always_ends_it(events):
    stage, actions = walk([*events, Event.TIME_UP])
    assert (stage, actions[-1]) == (Stage.ENDING, Action.KILL_CONTAINER)
    for once in (Action.MAKE_CALLS, Action.SEND_STOP_SIGNAL, Action.RUN_FINALS, Action.KILL_CONTAINER):
        assert actions.count(once) <= 1
    if Action.RUN_FINALS in actions:
        assert Action.SEND_STOP_SIGNAL in actions[: actions.index(Action.RUN_FINALS)]


def test_the_table_has_a_use_for_every_stage_event_and_action():
    assert set(TRANSITIONS) == set(Stage)
    assert {event for row in TRANSITIONS.values() for event in row} == set(Event)
    assert {step.action for row in TRANSITIONS.values() for step in row.values()} == set(Action)


SHELL, READY = {"is_shell": True, "caught": mask(SIGINT)}, {"caught": mask(SIGUSR1)}
BACKGROUND = {"ignored": mask(SIGINT, SIGQUIT)}


@pytest.mark.parametrize(
    ("number", "tree", "expected"),
    [
        (SIGUSR1, [(0, {}), (1, READY)], [1]),
        (SIGUSR1, [(0, SHELL), (1, READY), (2, READY)], [2]),
        (SIGUSR1, [(0, SHELL | READY), (1, READY)], [1]),
        (SIGUSR1, [(0, SHELL), (1, SHELL), (2, READY)], [3]),
        (SIGUSR1, [(0, SHELL), (1, READY), (1, {})], [2]),
        (SIGUSR1, [(0, SHELL), (1, {"awaited": -1})], [2]),
        (SIGUSR1, [(0, SHELL), (1, {})], [1]),
        (SIGUSR1, [(0, SHELL), (1, READY | BACKGROUND), (1, {})], [1]),
        (SIGINT, [(0, SHELL), (1, {}), (2, {}), (1, BACKGROUND)], [1, 2]),
        (SIGINT, [(0, {}), (1, {})], [1]),
    ],
)
def test_who_gets_a_signal_that_is_passed_on(number, tree, expected):
    everyone = [LiveProcess(pid, parent, **traits) for pid, (parent, traits) in enumerate(tree, 1)]
    assert [process.pid for process in receivers(everyone[0], number, everyone)] == expected


@pytest.mark.parametrize("text", ["USR1@2m", "sigusr1@120", f"{SIGUSR1:d} @ 2 min"])
def test_a_warning_is_due_ahead_of_the_deadline(text):
    assert api.load_job({"warn_signal": text, "deadline": "1h"}).warning() == (signal.SIGUSR1, 3480)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"warn_signal": "USR1"}, "does not say how long"),
        ({"warn_signal": "USR9@2m"}, "'USR9' is not a signal"),
        ({"warn_signal": "0@2m"}, "'0' is not a signal"),
        ({"warn_signal": "USR1@soon"}, "'soon' is not a duration"),
        ({"warn_signal": "USR1@0"}, "leaves no time"),
        ({"warn_signal": "KILL@2m"}, "no program can catch SIGKILL"),
        ({"warn_signal": "USR1@2m"}, "no deadline"),
        ({"warn_signal": "USR1@2m", "deadline": "1m"}, "120 s before the deadline, and that is only 60 s"),
    ],
)
def test_a_bad_warning_is_refused(keys, words):
    with pytest.raises(api.Failure, match=f"warn_signal.*{words}"):
        api.load_job(keys).warning()


@pytest.mark.parametrize(
    ("reason", "cause", "remedy"),
    [
        ("LIMITATION_MEMORY", "oom", "Give it more memory"),
        ("LIMITATION_DISK", "task", "raise `disk`"),
        ("LIMITATION", "task", "Ask for what it uses"),
    ],
)
def test_a_limit_that_the_agent_enforces_is_the_tasks_failure(reason, cause, remedy):
    status = {
        "task_id": {"value": "t"},
        "state": "TASK_FAILED",
        "reason": f"REASON_CONTAINER_{reason}",
        "message": "Over by 1MB\n\nrss 5\n",
    }
    ending = ending_of(msgspec.convert(status, TaskStatus), Instance(0, State.RUNNING), 1)
    assert (ending.fate, ending.cause, ending.exit_code) == (Fate.FAILED, cause, 137)
    assert "Over by 1MB. " in ending.message and remedy in ending.message
    assert api.result(status) == ("TASK_FAILED", cause, None, f"{ending.message}\nrss 5")


@pytest.mark.parametrize("message", [None, "the task was killed because it was ended by SIGBUS"])
@pytest.mark.parametrize(
    ("outcome", "fate", "ended_by", "is_plain"),
    [
        (Outcome(Cause.TASK, 3, ""), Fate.FAILED, None, True),
        (Outcome(Cause.TASK, 139, "", signal="SIGSEGV"), Fate.FAILED, "SIGSEGV", False),
        (Outcome(Cause.TASK, 3, "", notes=["Xid 31"]), Fate.FAILED, None, False),
        (Outcome(Cause.KILLED, 143, ""), Fate.KILLED, None, False),
        (Outcome(Cause.KILLED, 143, "", by_shutdown=True), Fate.LOST, None, False),
    ],
)
def test_an_end_is_read_from_its_labels_whatever_its_message(outcome, fate, ended_by, is_plain, message):
    status = statuses.terminal(Id("t"), outcome, had_started=True, succeeded=False)
    ending = ending_of(msgspec.structs.replace(status, message=message), Instance(0, State.RUNNING), 1)
    assert (ending.fate, ending.signal, ending.is_plain) == (fate, ended_by, is_plain)
