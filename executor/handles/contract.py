"""What a command can ask of a task of this host and of a submitted job alike."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from isolators.base.paths import is_within
from isolators.edits import plain_path
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid
from isolators.filesystem import SANDBOX_PATH

if TYPE_CHECKING:
    from executor.results.tree import Tree


class End(NamedTuple):
    """How it ended, and whether the results that `--output` promised are in place."""

    own_code: int
    missing: Failure | None = None

    @property
    def exit_code(self) -> int:
        return self.own_code or (EXIT_LAUNCH_FAILED if self.missing else 0)


class LogChoice(NamedTuple):
    follows: bool = False
    tail: int | None = None
    process: str | None = None
    is_executors: bool = False


class Place(NamedTuple):
    """A path in a task: below its sandbox, or else below its root."""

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
    """The files of one task. `instance` is set where a job has several."""

    instance: int | None
    open: Callable[[], AbstractContextManager["Tree"]]


class Handle(Protocol):
    """Each method raises a Failure where it cannot do its work."""

    @property
    def id(self) -> str: ...

    @property
    def has_ended(self) -> bool: ...

    def wait(self) -> End:
        """Returns once it has ended, and its results have come or have failed to."""

    def ask_to_stop(self, grace: float | None) -> None: ...

    def await_stop(self) -> None:
        """Follows `ask_to_stop`. Returns only once it has ended and its results are in place."""

    def send_signal(self, number: int) -> None: ...

    def show_logs(self, choice: LogChoice) -> int:
        """Returns the command's exit code."""

    def sources(self, place: Place) -> Iterator[Source]:
        """The trees that hold that place."""

    def remove(self) -> int:
        """Removes all that this host keeps of one that has ended. Returns the bytes that this frees."""
