"""What is known of one instance of a job, and what a terminal status means for it. No I/O."""

import re
import signal
from contextlib import suppress
from enum import StrEnum
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from executor.job.request import Kept
from executor.mesos.wire import TERMINAL_STATES, TaskStatus
from executor.scheduler.policy.limitations import limitation_of
from isolators.errors import EXIT_LAUNCH_FAILED, Cause
from isolators.gpu.health.judgement import Usage

T = TypeVar("T")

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
    PREEMPTED = "preempted"
    """The task was stopped because its priority is `low`, and another needed its room."""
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
    """The cause that the executor reported, or else `preempted`, `drained` or `lost`, or the cause that
    stands for a limit which the agent enforced."""
    stopped_by: str | None = None
    """The user who stopped the task, if that was not the job's own."""
    signal: str | None = None
    """The name of the signal that ended the command."""
    kept: Kept | None = None
    """What the task has left on its agent, if its executor has said."""
    cpu_seconds: float | None = None
    gpu_usage: list[Usage] = []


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
    framework_id: str | None = None
    launched: float | None = None
    started: float | None = None
    gpus: list[str] = []
    offsets: dict[str, int] | None = None
    """Where the task's own output begins in the sandbox's stdout and stderr."""
    has_run: bool = False
    ending: Ending | None = None
    retries: int = 0
    moves: int = 0
    misfires: int = 0
    ports: dict[str, int] = {}
    published: list[str] = []
    """The host's ports that lead to the latest attempt's, each written as in `0.0.0.0:8080->80/tcp`."""
    shared_gpu: str | None = None
    """Under Mesos, the resource that the latest attempt has its share of a GPU from."""
    healthy: bool | None = None
    trouble: str | None = None
    """What the executor has said of a process that cannot be killed."""
    is_stopping: bool = False
    """Whether the instance has been asked to stop, and is not to run again."""
    grace: float | None = None
    stopped_by: str | None = None
    preempted_by: str | None = None
    """What needs the room of the latest attempt, which is therefore being stopped."""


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


def json_label(status: TaskStatus, name: str, kind: type[T]) -> T | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(status.label(name) or "", type=kind)
    return None


def _as_reported(status: TaskStatus, instance: Instance, now: float) -> Ending:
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
    return Ending(
        *(fate, exit_code, message, now, is_plain),
        cause=cause,
        signal=ended_by,
        kept=json_label(status, "kept", Kept),
        cpu_seconds=json_label(status, "cpu_seconds", float),
        gpu_usage=json_label(status, "gpu_usage", list[Usage]) or [],
    )


def stopped(by: str | None, when: str = "") -> Ending:
    """Returns the ending of an instance that was asked to stop. `by` is None for the job's own user."""
    message = f"it was stopped{f' by {by}' if by else ''}{when}"
    return Ending(Fate.KILLED, 128 + signal.SIGTERM, message, cause=Cause.KILLED, stopped_by=by)


def ending_of(status: TaskStatus, instance: Instance, now: float) -> Ending:
    """Returns how an attempt has ended. An executor cannot know why it was told to stop, so that is added."""
    ending = _as_reported(status, instance, now)
    if ending.fate is Fate.KILLED and instance.is_stopping:
        return replace(ending, message=stopped(instance.stopped_by).message, stopped_by=instance.stopped_by)
    if ending.fate is Fate.KILLED and instance.preempted_by:
        message = f"it was preempted for {instance.preempted_by}"
        return replace(ending, fate=Fate.PREEMPTED, cause="preempted", message=message)
    if ending.fate is not Fate.LOST:
        return ending
    if status.reason == "REASON_AGENT_DRAINING":
        return replace(ending, cause="drained", message="its agent was drained")
    message = f"the task ended as {status.state}, with its agent lost: {status.message or 'no details'}"
    return replace(ending, cause="lost", message=message if ending.by_mesos else ending.message)
