"""What a command can ask of a task of this host and of a submitted job alike."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from isolators.base.paths import is_within
from isolators.edits import plain_path
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid
from isolators.filesystem import SANDBOX_PATH

if TYPE_CHECKING:
    from executor.config import ConfigFlags
    from executor.results.tree import Tree
    from executor.state.history import Summary
    from executor.supervisor.control import TaskUsage


class Absent(Failure):
    """The task does not have the file, folder or log that was asked for, or no longer has it."""


class End(NamedTuple):
    """How a task or job ended. `missing` says which of the results that `--output` promised are absent."""

    own_code: int
    missing: Failure | None = None

    @property
    def exit_code(self) -> int:
        return self.own_code or (EXIT_LAUNCH_FAILED if self.missing else 0)


def outcome_fields(own_code: int | None, missing: Failure | None, *, owes_results: bool) -> dict[str, Any]:
    """Returns the keys of `ps --json` that tell of an end. The exit code is 0 only once results are in."""
    results = "missing" if missing else "coming" if owes_results else None
    is_open = own_code is None or (own_code == 0 and results == "coming")
    return {
        "exit_code": None if is_open else End(own_code or 0, missing).exit_code,
        "results": results,
        "missing": missing and missing.problem,
    }


class Measurements(NamedTuple):
    """Some of this host's tasks, and by id what their supervisors say that they use."""

    tasks: Sequence["Summary"]
    usages: Mapping[str, "TaskUsage"]


class Status(NamedTuple):
    """What `ps` shows: `entries` for programs, and the same as a table for people."""

    entries: Sequence[object]
    headings: Sequence[str]
    rows: Iterable[Sequence[object]]
    missing: Failure | None = None
    """This error says which results have failed to come. The command reports it after the listing."""
    measurements: Measurements | None = None
    """Metrics are made from these. They are None for what runs on other hosts."""


class LogChoice(NamedTuple):
    """Which logs to show, and how much of them."""

    follows: bool = False
    tail: int | None = None
    process: str | None = None
    is_executors: bool = False
    """If set, gpuexec's own log is shown in place of the task's output."""


class FollowChoice(NamedTuple):
    """How `attach` and `retry` stay with a job."""

    detaches: bool = False
    keeps_running: bool = False
    """If set, a signal ends only the command, and leaves the job running."""
    wait: float | None = None
    """The command gives up after this many seconds with nothing running and no room."""


class Command(NamedTuple):
    """A command to run inside a running task. The user and the folder are by default the task's own."""

    argv: list[str]
    env: dict[str, str]
    user: str | None = None
    workdir: str | None = None
    interactive: bool = False
    tty: bool = False


class Place(NamedTuple):
    """A path in a task. It is relative to the sandbox if it lies there, and otherwise full."""

    path: str
    is_in_sandbox: bool

    @classmethod
    def of(cls, given: str) -> "Place":
        if given.startswith("/") and not is_within(plain_path(given), SANDBOX_PATH):
            return cls(plain_path(given), False)
        relative = os.path.relpath(os.path.join(SANDBOX_PATH, given), SANDBOX_PATH)
        if relative.split("/")[0] == "..":
            remedy = "Give a full path for what the task wrote elsewhere."
            raise Invalid(f"{given} is not in the task's sandbox", remedy, EXIT_USAGE)
        return cls(relative, True)


class Source(NamedTuple):
    """A way to open the files of one task. `instance` is set only if a job has several."""

    instance: int | None
    open: Callable[[], AbstractContextManager["Tree"]]


class Handle(Protocol):
    """A task of this host or a submitted job. Each method raises a Failure where it cannot do its work."""

    @property
    def id(self) -> str: ...

    @property
    def has_ended(self) -> bool: ...

    @property
    def owes_results(self) -> bool:
        """Whether it has ended, and not all of its results have reached their `--output`."""

    def status(self) -> Status:
        """Describes the task, or each of the job's instances."""

    def show_logs(self, choice: LogChoice) -> int:
        """Prints the chosen logs, and returns the exit code for `gpuexec logs`."""

    def files(self, place: Place) -> Iterator[Source]:
        """Yields a way to open the tree that holds `place`: one for a task, and one for each instance."""

    def execute(self, command: Command, config_flags: "ConfigFlags") -> int:
        """Runs a command inside the task, on this process's standard streams, and returns its exit code.

        The config says how to reach another host."""

    def send_signal(self, number: int) -> None:
        """Sends a signal to the task's command, and does not begin a stop."""

    def ask_to_stop(self, grace: float | None) -> None:
        """Begins a stop and returns at once. With no `grace`, the job's own applies."""

    def await_stop(self) -> None:
        """Waits until the stop that `ask_to_stop` began is complete, and the results are in place."""

    def wait(self) -> End:
        """Waits until the task or job has ended, and its results have come or have failed to."""

    def attach(self, choice: FollowChoice) -> int:
        """Shows the output until the end, fetches any results that are missing, and returns the exit code."""

    def remove(self) -> int:
        """Removes all that this host keeps of an ended task or job, and returns the bytes freed."""
