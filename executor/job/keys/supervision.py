"""The job keys for a running task: its processes and their logs, its stop, and its life as a service."""

import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from executor.job.keys.program import Command
from executor.job.keys.resources import ResourceKeys
from isolators.base.units import Duration, Size
from isolators.contract import Settings
from isolators.errors import EXIT_USAGE, Invalid

USUAL_GRACE = Duration(10)
"""The grace of a task whose job names none, which is Docker's too."""

MAX_PROCESSES = 1000
Destination = Literal["file", "console", "both", "none"]


class LogSettings(Settings, frozen=True):
    """Where a process's output goes, and when its files are rotated."""

    destination: Destination | None = None
    max_size: Size = Size(100 << 20)
    """The size at which a log file is rotated. Zero turns rotation off."""
    backups: int = 5

    def __post_init__(self) -> None:
        if not 0 <= self.backups <= 1000:
            raise ValueError("backups must be from 0 to 1000")


class ProcessSpec(Settings, frozen=True, omit_defaults=True):
    """One of a job's `processes`: its command, and when it is run again."""

    name: str
    command: Command
    env: dict[str, str] = {}  # noqa: RUF012
    max_failures: int = 1
    daemon: bool = False
    ephemeral: bool = False
    final: bool = False
    min_duration: Duration = Duration(5)
    logs: LogSettings | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[^./][^/]*", self.name) or len(self.name.encode(errors="replace")) > 255:
            raise ValueError(
                f"{self.name[:80]!r} cannot name a process: it has a slash or a leading dot, or is too long"
            )
        if not self.command or self.max_failures < 0:
            raise ValueError(f"the process {self.name!r} has no command, or a negative max_failures")


class HealthCheck(Settings, frozen=True, omit_defaults=True):
    """How to tell whether a running task is healthy.

    A check runs `command`, or connects to `port`. With `http` it also asks that port for the path."""

    command: Command | None = None
    port: str | None = None
    http: str | None = None
    https: bool = False
    expected_status: int | None = None
    expected_body: str | None = None
    delay: Duration = Duration(0)
    interval: Duration = Duration(10)
    timeout: Duration = Duration(20)
    grace: Duration = Duration(10)
    failures: int = 3
    successes: int = 1

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.port) or (self.command and self.http):
            raise ValueError("a check needs either `command` or `port`")
        if self.interval < 0.01 or not self.timeout or self.failures < 0 or self.successes < 0:
            raise ValueError(
                "a check needs an interval of 10ms or more, a timeout, and counts that are not negative"
            )
        check_http_path(self.http or "/")


class DockerCheck(Struct, frozen=True, rename="pascal", omit_defaults=True):
    """An image's HEALTHCHECK, or the flags that change it. Times are in nanoseconds, and zero is unset."""

    test: tuple[str, ...] | None = None
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    retries: int = 0

    def over(self, other: "DockerCheck") -> "DockerCheck":
        """Returns this check, with each of its unset fields taken from `other`."""
        return DockerCheck(*(getattr(self, key) or getattr(other, key) for key in self.__struct_fields__))

    def as_ours(self) -> HealthCheck | None:
        """Returns the equivalent HealthCheck, with Docker's defaults, or None if nothing is to be checked."""
        kind, *words = self.test or ("NONE",)
        if kind not in ("CMD", "CMD-SHELL") or not any(words):
            return None

        def seconds(nanoseconds: int, default: float) -> Duration:
            return Duration(min(max(nanoseconds / 1e9, 0.1), 86400) if nanoseconds > 0 else default)

        interval = seconds(self.interval, 30)
        return HealthCheck(
            command=tuple(words) if kind == "CMD" else " ".join(words),
            delay=interval,
            interval=interval,
            timeout=seconds(self.timeout, 30),
            grace=seconds(self.start_period, 0),
            failures=self.retries if self.retries > 0 else 3,
        )


def check_http_path(path: str) -> None:
    if not re.fullmatch(r"/[!-~]*", path):
        raise ValueError(f"{path[:80]!r} is not an HTTP path; it starts with / and has no spaces")


class LifecycleCall(Settings, frozen=True, omit_defaults=True):
    """An HTTP POST that asks a task to stop, before any signal is sent."""

    port: str
    path: str
    wait: Duration = Duration(5)

    def __post_init__(self) -> None:
        check_http_path(self.path)


class Announce(Settings, frozen=True, omit_defaults=True):
    """Where in ZooKeeper a task publishes its address."""

    path: str
    primary_port: str = "http"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"/?[\w.:@+-]+(/[\w.:@+-]+)*", self.path) or {".", ".."} & set(
            self.path.split("/")
        ):
            raise ValueError(f"{self.path[:80]!r} is not a ZooKeeper path")


class SupervisionKeys(ResourceKeys, frozen=True):
    restart: str = "no"
    processes: tuple[ProcessSpec, ...] = ()
    order: tuple[tuple[str, ...], ...] = ()
    max_failures: int = 1
    max_concurrency: int = 0
    finalization_wait: Duration = Duration(30)
    logs: LogSettings | None = None

    kill_grace: Duration | None = None
    stop_signal: str | None = None
    stop_all: bool = False
    deadline: Duration | None = None
    warn_signal: str | None = None

    health_check: HealthCheck | None = None
    lifecycle: tuple[LifecycleCall, ...] = ()
    announce: Announce | None = None

    def _check_processes(self) -> None:
        predecessors(self.processes, self.order)
        if self.processes and (self.command or self.entrypoint):
            raise ValueError("a job has either a command or `processes`")
        if restart_limit(self.restart) != (1, False) and self.processes:
            raise ValueError("`restart` is for a single command; a process has `max_failures` and `daemon`")
        if self.processes and all(process.ephemeral or process.final for process in self.processes):
            raise ValueError("every process is ephemeral or final, so the task would end at once")
        if min(self.max_failures, self.max_concurrency) < 0:
            raise ValueError("`max_failures` and `max_concurrency` cannot be negative")

    def _check_stopping(self) -> None:
        if self.warn_signal is not None:
            split_warning(self.warn_signal)
        if self.stop_signal is not None:
            signal_named(self.stop_signal)

    @property
    def stop_seconds(self) -> float:
        """How long a stop may take, with the grace, the lifecycle calls and the final processes."""
        seconds = (USUAL_GRACE if self.kill_grace is None else self.kill_grace) + sum(
            c.wait for c in self.lifecycle
        )
        return float(seconds + (self.finalization_wait if self.processes else 0))

    def warning(self) -> tuple[signal.Signals, float] | None:
        """Returns the `warn_signal`, and how many seconds after the task's start it is due.

        Raises Invalid if the warning does not fit the deadline. That is not checked with the other keys,
        because a TaskInfo may bring the deadline later."""
        if self.warn_signal is None:
            return None
        number, notice = split_warning(self.warn_signal)
        if not self.deadline:
            remedy = "Give the job a `deadline`, or its TaskInfo a max_completion_time."
            raise Invalid("`warn_signal` has no deadline to warn of", remedy, EXIT_USAGE)
        if notice >= self.deadline:
            problem = f"`warn_signal` is due {notice} before the deadline, and that is only {self.deadline}"
            raise Invalid(problem, "Give less notice, or the task more time.", EXIT_USAGE)
        return number, self.deadline - notice


def signal_named(text: str) -> signal.Signals:
    """Returns the signal that is written as USR1, sigusr1 or 10."""
    with suppress(KeyError, ValueError):
        if text.isdecimal():
            return signal.Signals(int(text))
        return signal.Signals[f"SIG{text.upper().removeprefix('SIG')}"]
    raise ValueError(f"{text[:80]!r} is not a signal")


def restart_limit(text: str) -> tuple[int, bool]:
    """Reads `restart` as two facts: how many runs of the command may fail, with 0 for any number, and whether
    the command runs again after a success."""
    if text in ("no", "always", "unless-stopped"):
        return int(text == "no"), text != "no"
    if not (match := re.fullmatch(r"on-failure(?::([0-9]{1,9}))?", text)):
        raise ValueError(f"`restart` is no, always, unless-stopped or on-failure[:N], not {text[:80]!r}")
    retries = int(match[1] or 0)
    return (retries + 1 if retries else 0), False


def split_warning(text: str) -> tuple[signal.Signals, Duration]:
    """Reads `warn_signal` as the signal, and how long before the deadline it is sent."""
    name, at, notice = text.partition("@")
    try:
        if not at:
            raise ValueError(f"{text[:80]!r} does not say how long before the deadline")
        number, seconds = signal_named(name.strip()), Duration.parse(notice[:80])
        if number in (signal.SIGKILL, signal.SIGSTOP):
            raise ValueError(f"no program can catch {number.name}")
        if not seconds:
            raise ValueError("a warning at the deadline itself leaves no time")
    except ValueError as error:
        raise ValueError(f"`warn_signal` takes SIGNAL@DURATION, as in USR1@2m: {error}") from error
    return number, seconds


def predecessors(processes: Sequence[ProcessSpec], order: Sequence[Sequence[str]]) -> dict[str, set[str]]:
    """Returns, for each process, the names of those that must finish before it starts.

    Raises ValueError if the processes could never all run in that order."""
    by_name = {process.name: process for process in processes}
    if len(by_name) != len(processes) or len(processes) > MAX_PROCESSES:
        raise ValueError(f"each process needs a name of its own, and there can be {MAX_PROCESSES} at most")
    before: dict[str, set[str]] = {name: set() for name in by_name}
    for chain in order:
        for name in chain:
            if name not in by_name:
                raise ValueError(f"`order` names {name!r}, which is not a process")
        for first, second in pairwise(by_name[name] for name in chain):
            for is_wrong, why in (
                (first.daemon, "a daemon never finishes"),
                (first.ephemeral and not second.ephemeral, "the task does not wait for an ephemeral process"),
                (first.final != second.final, "final processes are ordered only among themselves"),
            ):
                if is_wrong:
                    raise ValueError(f"{second.name!r} cannot wait for {first.name!r}: {why}")
            before[second.name].add(first.name)
    if order:
        _refuse_cycles(before)
    return before


def _refuse_cycles(before: dict[str, set[str]]) -> None:
    from graphlib import CycleError, TopologicalSorter

    try:
        TopologicalSorter(before).prepare()
    except CycleError as error:
        raise ValueError(f"`order` has a cycle: {' -> '.join(error.args[1])}") from error
