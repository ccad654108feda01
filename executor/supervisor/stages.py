"""The stages that a started task goes through, and what moves it from one to the next. No I/O.

    ACTIVE ──> CALLING ──> CLEANING ──> FINALIZING ──> ENDING

ACTIVE      The job's processes run as its plan says. The first verdict, the plan's own or that of a stop,
            ends this stage, and stands whatever happens later.
CALLING     A task that is being stopped gets its `lifecycle` calls, one by one.
CLEANING    The task has had its stop signal, and has its grace to exit in. Then what is left gets SIGKILL.
FINALIZING  The task's other processes are gone, and its final processes run.
ENDING      The container's init is killed, and the kernel kills whatever remains.

A task may skip stages, but never goes back. `TRANSITIONS` has every move: for a stage and an event, the
next stage and the action to take on arrival. An event that a stage does not list changes nothing, so one
that comes late or twice is harmless. execution.py reports the events and carries out the actions.
"""

from enum import Enum, auto
from typing import NamedTuple


class Stage(Enum):
    """Where a started task is on its way to the end."""

    ACTIVE = auto()
    CALLING = auto()
    CLEANING = auto()
    FINALIZING = auto()
    ENDING = auto()


class Event(Enum):
    """Something that has happened to a task, and may move it on."""

    STOP = auto()
    """Someone asks for a stop, with some grace."""
    STOP_AT_ONCE = auto()
    """Someone asks for a stop, with no grace."""
    COMMAND_EXITED = auto()
    """The job has only one command, and that command has exited."""
    PLAN_DECIDED = auto()
    """A job of several processes has succeeded or failed; some may still be running."""
    PROCESS_EXITED = auto()
    """A process that the plan started has exited. Its children may live on."""
    CALLS_OVER = auto()
    """Every `lifecycle` call has been made, or no process is left to hear one."""
    GRACE_OVER = auto()
    """The grace has run out, and the container must stay up for the job's final processes."""
    ALL_GONE = auto()
    """Every process that the stop was waiting for has exited."""
    FINALS_DECIDED = auto()
    """The final processes have succeeded or failed."""
    TIME_UP = auto()
    """Nothing more is to be waited for."""


class Action(Enum):
    """What is to be done to a task as it moves."""

    MAKE_CALLS = auto()
    SEND_STOP_SIGNAL = auto()
    SHORTEN_GRACE = auto()
    LOOK_FOR_ORPHANS = auto()
    KILL_PROCESSES = auto()
    RUN_FINALS = auto()
    KILL_CONTAINER = auto()


class Move(NamedTuple):
    stage: Stage
    action: Action


_CLEAN = Move(Stage.CLEANING, Action.SEND_STOP_SIGNAL)
_END = Move(Stage.ENDING, Action.KILL_CONTAINER)

TRANSITIONS: dict[Stage, dict[Event, Move]] = {
    Stage.ACTIVE: {
        Event.STOP: Move(Stage.CALLING, Action.MAKE_CALLS),
        Event.STOP_AT_ONCE: _CLEAN,
        Event.PLAN_DECIDED: _CLEAN,
        # As in Docker, nothing that a single command leaves behind is waited for.
        Event.COMMAND_EXITED: _END,
        Event.TIME_UP: _END,
    },
    Stage.CALLING: {
        Event.CALLS_OVER: _CLEAN,
        Event.STOP_AT_ONCE: _CLEAN,
        Event.TIME_UP: _END,
    },
    Stage.CLEANING: {
        Event.STOP: Move(Stage.CLEANING, Action.SHORTEN_GRACE),
        Event.STOP_AT_ONCE: Move(Stage.CLEANING, Action.SHORTEN_GRACE),
        Event.PROCESS_EXITED: Move(Stage.CLEANING, Action.LOOK_FOR_ORPHANS),
        Event.GRACE_OVER: Move(Stage.CLEANING, Action.KILL_PROCESSES),
        Event.ALL_GONE: Move(Stage.FINALIZING, Action.RUN_FINALS),
        Event.TIME_UP: _END,
    },
    Stage.FINALIZING: {
        Event.FINALS_DECIDED: _END,
        Event.TIME_UP: _END,
    },
    Stage.ENDING: {},
}


def move(stage: Stage, event: Event) -> Move | None:
    """Returns the next stage and its action, or None if the event means nothing in this stage."""
    return TRANSITIONS[stage].get(event)
