"""Chooses between a registry and its mirrors."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from executor.images.model import ImageError
from executor.images.registry.repository import Repository
from executor.images.registry.retries import Transient
from isolators.base import log
from isolators.errors import Failure

A = TypeVar("A")
T = TypeVar("T")


def _worth_waiting_out(failure: Failure) -> int:
    return (1 if failure.is_doubtful else 2) if isinstance(failure, Transient) else 0


def from_first_that_works(
    repositories: Sequence[Repository], ask: Callable[[Repository], A], finish: Callable[[Repository, A], T]
) -> T:
    """Asks each repository in turn, and finishes with the first that answers. The registry itself is last.

    A host that is down is passed over at once, and waited for only when no other will do."""
    registry, pending, reported = repositories[-1], list(repositories), set[Repository]()

    def one_round() -> T:
        failures: list[Failure] = []
        for repository in list(pending):
            try:
                return finish(repository, ask(repository))
            except Failure as failure:
                # The registry's word on its own image is final.
                if repository is registry and isinstance(failure, ImageError):
                    raise
                if repository is not registry and repository not in reported:
                    log.warning("the mirror %s is passed over: %s", repository.host, failure.problem)
                    reported.add(repository)
                if not isinstance(failure, Transient):
                    pending.remove(repository)
                failures.insert(0, failure)
        # The registry's failure is first in the list, so it wins a tie.
        raise max(failures, key=_worth_waiting_out)

    return registry.retrying(one_round)
