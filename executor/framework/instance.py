"""What is known of one instance of a job, and what a terminal status means for it. No I/O."""

import re
import signal
from contextlib import suppress
from enum import StrEnum

import msgspec
from msgspec import Struct

from executor.framework.limitations import limitation_of
from executor.job.request import Kept
from executor.mesos.wire import TERMINAL_STATES, TaskStatus
from isolators.errors import EXIT_LAUNCH_FAILED, Cause

NOT_KNOWN = -1
"""Stands for an exit code that the agent has yet to report."""

# An unreachable or unknown task may still be running, but nobody can tell, so its attempt counts as ended.
ENDING_STATES = TERMINAL_STATES | {"TASK_UNREACHABLE", "TASK_UNKNOWN"}


class State(StrEnum):
    """How far an instance has come. progress.py draws the moves."""

    WAITING = "waiting"
    LAUNCHING = "launching"
    STARTING = "starting"
    RUNNING = "running"
    ENDED = "ended"
    """The instance's attempt has ended, and the rest of its gang has not."""
    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"


LIVE = frozenset((State.LAUNCHING, State.STARTING, State.RUNNING))
FINAL = frozenset((State.FINISHED, State.FAILED, State.KILLED))


class Fate(StrEnum):
    """What the end of an attempt means for its instance.

    In a gang, the earliest fate in this list that any member met decides for all members."""

    INVALID = "invalid"
    GPU_FAULT = "gpu_fault"
    LOST = "lost"
    MISFIRE = "misfire"
    """The task never began, for a reason that will pass."""
    HOST = "host"
    FAILED = "failed"
    KILLED = "killed"
    FINISHED = "finished"


class Ending(Struct, frozen=True, omit_defaults=True):
    """How one attempt ended."""

    fate: Fate
    exit_code: int
    message: str
    at: float = 0.0
    is_plain: bool = False
    """Whether the command exited by itself, so that its exit code says it all."""
    by_mesos: bool = False
    """Whether Mesos reported the end, and not the executor."""
    cause: str | None = None
    """The cause that the executor reported, or that stands for a limit which the agent enforced."""
    signal: str | None = None
    """The name of the signal that ended the command."""
    kept: Kept | None = None
    """What the task has left on its agent, if its executor has said."""

    @property
    def known_code(self) -> int | None:
        return None if self.exit_code == NOT_KNOWN else self.exit_code


class Agent(Struct, frozen=True):
    id: str
    hostname: str
    address: str

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0]


class Instance(Struct, omit_defaults=True):
    """One of a job's copies: its state, its latest attempt, and how often it has been tried again."""

    number: int
    state: State = State.WAITING
    attempt: int = 0
    """The number of the latest attempt, from 1. The fields from `agent` to `ending` describe that attempt."""
    agent: Agent | None = None
    launched: float | None = None
    offsets: dict[str, int] | None = None
    """Where the task's own output begins in the sandbox's stdout and stderr."""
    has_run: bool = False
    ending: Ending | None = None
    retries: int = 0
    moves: int = 0
    misfires: int = 0
    round: int = 0
    """The round that the job was in when the latest attempt was launched."""
    ports: dict[str, int] = {}
    healthy: bool | None = None
    is_stopping: bool = False
    """Whether this instance, as opposed to the whole job, has been asked to stop."""
    grace: float | None = None


def task_id_of(job_id: str, instance: Instance) -> str:
    return f"{job_id}.{instance.number}.{instance.attempt}"


def _executors_fate(status: TaskStatus, cause: str) -> Fate:
    if status.state == "TASK_FINISHED":
        return Fate.FINISHED
    if status.reason == "REASON_AGENT_DRAINING" or status.label("shutdown"):
        return Fate.LOST
    if cause == Cause.KILLED:
        return Fate.FAILED if status.healthy is False else Fate.KILLED
    return Fate(cause) if cause in (Cause.INVALID, Cause.GPU_FAULT, Cause.HOST) else Fate.FAILED


def _mesos_fate(status: TaskStatus, instance: Instance) -> Fate:
    message, has_begun = status.message or "", instance.state is not State.LAUNCHING
    if status.state == "TASK_FINISHED":
        return Fate.FINISHED
    if status.state == "TASK_ERROR":
        return Fate.INVALID
    if status.state == "TASK_KILLED" and status.reason != "REASON_AGENT_DRAINING":
        return Fate.KILLED
    if status.state != "TASK_FAILED":
        return Fate.LOST if has_begun or status.state == "TASK_UNREACHABLE" else Fate.MISFIRE
    # After a teardown the master offers GPUs again before the agent has them back. An executor that ends
    # without a word may be broken, or its agent may have died while starting it, so it gets a second chance.
    # The lack of GPUs has no reason of its own, so only Mesos's message tells of it.
    is_passing = re.search(r"Requested \d+ gpus but only \d+ available", message) or (
        status.reason == "REASON_EXECUTOR_TERMINATED" and not instance.misfires
    )
    return Fate.MISFIRE if is_passing and not has_begun else Fate.HOST


def _kept(status: TaskStatus) -> Kept | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(status.label("kept") or "", type=Kept)
    return None


def ending_of(status: TaskStatus, instance: Instance, now: float) -> Ending:
    message, code = status.message or status.state, status.label("exit_code") or ""
    if limit := limitation_of(status):
        return Ending(Fate.FAILED, 128 + signal.SIGKILL, limit.message, now, by_mesos=True, cause=limit.cause)
    if (cause := status.label("cause")) is None:
        fate = _mesos_fate(status, instance)
        exit_code = {Fate.FINISHED: 0, Fate.KILLED: 128 + signal.SIGTERM}.get(fate, EXIT_LAUNCH_FAILED)
        return Ending(
            fate, exit_code, f"the task ended as {status.state}: {message}", now, not exit_code, True
        )
    fate, exit_code = _executors_fate(status, cause), int(code) if code.isdecimal() else EXIT_LAUNCH_FAILED
    if fate is not Fate.FINISHED:
        exit_code = exit_code or 128 + signal.SIGTERM
    is_plain = cause == Cause.TASK and not status.reason and status.healthy is not False
    ended_by = status.label("signal")
    is_plain = is_plain and not ended_by and not status.label("driver_errors")
    return Ending(fate, exit_code, message, now, is_plain, cause=cause, signal=ended_by, kept=_kept(status))
