"""The tables and lists of a job."""

import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from isolators.base.units import Duration, Size
from isolators.contract import Settings

MAX_PROCESSES = 1000
MAX_INSTANCES = 100_000
JOB_REFERENCE = r"job-[0-9a-f]{4,12}(?:\.[0-9]{1,9})?"
CODE_FOLDER, OUTPUT_FOLDER = "code", "output"
"""In a task's sandbox."""

Command = str | tuple[str, ...]
PullPolicy = Literal["missing", "always", "never"]
Destination = Literal["file", "console", "both", "none"]


class RegistryAuth(Settings, frozen=True):
    username: str
    password: str


class LogSettings(Settings, frozen=True):
    """Where a process's output goes, and when its files are rotated."""

    destination: Destination | None = None
    max_size: Size = Size(100 << 20)
    """Zero turns rotation off."""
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

    A command; or a port, to connect to or, with `http`, to ask for that path.
    """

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
        return DockerCheck(*(getattr(self, key) or getattr(other, key) for key in self.__struct_fields__))

    def as_ours(self) -> HealthCheck | None:
        """With Docker's defaults. None if it checks nothing."""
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


class CarriedFile(Settings, frozen=True, omit_defaults=True):
    """A file for the task's sandbox. A client turns `source` into `base64` before the job travels."""

    path: str | None = None
    source: str | None = None
    text: str | None = None
    base64: bytes | None = None
    executable: bool = False

    def __post_init__(self) -> None:
        if [self.source, self.text, self.base64].count(None) != 2 or not (self.path or self.source):
            raise ValueError("a file needs a `source`, or a `path` with `text` or `base64`")
        names = (self.path or "").split("/")
        if self.path is not None and (not names[0] or ".." in names or names[-1] in ("", ".")):
            raise ValueError(f"{self.path[:80]!r} is not a file's path relative to the sandbox")


class Code(Settings, frozen=True, omit_defaults=True):
    """A project folder for the task to start in. A client turns `source` into one of the other three."""

    source: str | None = None
    without: str | tuple[str, ...] | None = None
    """The folders in `source` that are left out."""
    base64: bytes | None = None
    archive: str | None = None
    """The path of a tar.gz on shared storage."""
    digest: str | None = None
    image: str | None = None
    """In a registry. Its one layer is the folder."""

    def __post_init__(self) -> None:
        forms = [form for form in (self.source, self.base64, self.archive, self.image) if form is not None]
        if len(forms) != 1 or not forms[0]:
            raise ValueError("`code` needs a folder, or one of `source`, `base64`, `archive` and `image`")

    @property
    def left_out(self) -> tuple[str, ...]:
        paths = (self.without,) if isinstance(self.without, str) else self.without or ()
        return tuple(path for path in paths if path)


def is_job_reference(text: str) -> bool:
    """A submitted job's id or its start, or one of its instances."""
    return bool(re.fullmatch(JOB_REFERENCE, text))


def split_constraint(text: str) -> tuple[str, str, str]:
    match = re.fullmatch(r"([\w./-]{1,200})\s*(==|!=|<=|>=|[=~<>])\s*([^\s=~<>].{0,999})", text.strip())
    if not match or (match[2][0] in "<>" and not re.fullmatch(r"v?[0-9.]+ ?[A-Za-z]{0,3}", match[3])):
        raise ValueError(
            f"{text[:80]!r} is not a constraint; write one like rack=a, gpu_model~A100 or gpu_memory>=40g"
        )
    return match[1], match[2].replace("==", "="), match[3]


def signal_named(text: str) -> signal.Signals:
    """Reads USR1, sigusr1 or 10."""
    with suppress(KeyError, ValueError):
        if text.isdecimal():
            return signal.Signals(int(text))
        return signal.Signals[f"SIG{text.upper().removeprefix('SIG')}"]
    raise ValueError(f"{text[:80]!r} is not a signal")


def restart_limit(text: str) -> tuple[int, bool]:
    """How many runs of a command may fail, with 0 for any number, and whether it runs again after success."""
    if text in ("no", "always", "unless-stopped"):
        return int(text == "no"), text != "no"
    if not (match := re.fullmatch(r"on-failure(?::([0-9]{1,9}))?", text)):
        raise ValueError(f"`restart` is no, always, unless-stopped or on-failure[:N], not {text[:80]!r}")
    return (retries + 1 if (retries := int(match[1] or 0)) else 0), False


def split_warning(text: str) -> tuple[signal.Signals, Duration]:
    """The signal of a `warn_signal`, and how long before the deadline it is sent."""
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
    """Raises if the plan could never finish."""
    by_name = {process.name: process for process in processes}
    if len(by_name) != len(processes) or len(processes) > MAX_PROCESSES:
        raise ValueError(f"each process needs a name of its own, and there can be {MAX_PROCESSES} at most")
    before: dict[str, set[str]] = {name: set() for name in by_name}
    for chain in order:
        for name in (name for name in chain if name not in by_name):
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
    try:
        TopologicalSorter(before).prepare()
    except CycleError as error:
        raise ValueError(f"`order` has a cycle: {' -> '.join(error.args[1])}") from error
    return before
