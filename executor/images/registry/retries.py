"""Repeats a step of a pull until the registry's outage ends, or `images.retry_for` does."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from isolators.base import log
from isolators.errors import Failure

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

_BRIEF_SECONDS = 15.0
_QUIET_SECONDS = 2.0


class Transient(Failure):
    """A fault that may pass if the request is tried again.

    `is_doubtful` marks a fault that is more often a mistake or a spent quota, and is not waited out for
    long."""

    def __init__(self, problem: str, retry_after: float | None = None, *, is_doubtful: bool = False) -> None:
        super().__init__(problem, "Check the registry and the network, and try again.")
        self.retry_after, self.is_doubtful = retry_after, is_doubtful


class Unreachable(Transient):
    """The host gave no answer at all."""


class GivenUp(Failure):
    """A fault that might have passed, and has not in time."""


def _fault_of(state: "RetryCallState") -> Transient:
    fault = state.outcome.exception() if state.outcome else None
    assert isinstance(fault, Transient)
    return fault


class _Outage:
    """Decides whether a failing step is tried again, and after what pause.

    An outage is timed from its first fault, since an attempt can itself take long to fail."""

    def __init__(self, retry_for: float, is_quiet: bool) -> None:
        self._retry_for, self._has_warned, self._began = retry_for, is_quiet, time.monotonic()

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _limit(self, fault: Transient) -> float:
        return min(self._retry_for, _BRIEF_SECONDS) if fault.is_doubtful else self._retry_for

    def _pause(self, fault: Transient, backoff: float) -> float:
        return fault.retry_after or max(0, min(backoff, self._limit(fault) - self._seconds()))

    def _report(self, state: "RetryCallState") -> None:
        fault, pause = _fault_of(state), state.next_action.sleep if state.next_action else 0
        if self._seconds() + pause > _QUIET_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning("%s; trying again for up to %.0f s", fault.problem, max(self._limit(fault), pause))
        else:
            log.info("%s; trying again in %.1f s", fault.problem, pause)

    def wait_out(self, first: Transient, action: Callable[[], T]) -> T:
        """Pauses and repeats `action` until it succeeds, or raises its last fault once the time is up.

        `first` is the fault that `action` has just raised. It is raised again as the first attempt, so that
        it gets the same pause and report as a later fault."""
        # This import would add a twentieth to a launch that only asks the registry for a manifest.
        import tenacity

        backoff = tenacity.wait_exponential(0.2, 5) + tenacity.wait_random(0, 0.2)
        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Transient),
            stop=lambda state: self._seconds() >= self._limit(_fault_of(state)),
            wait=lambda state: self._pause(_fault_of(state), backoff(state)),
            before_sleep=self._report,
            reraise=True,
        ):
            with attempt:
                if attempt.retry_state.attempt_number == 1:
                    raise first
                result = action()
        return result


def retrying(action: Callable[[], T], retry_for: float, *, is_quiet: bool = False) -> T:
    """Repeats an action while it raises Transient, for up to `retry_for` seconds.

    It then raises GivenUp, which is not Transient, so that an outer step does not wait all over again."""
    try:
        return action()
    except Transient as fault:
        first = fault
    try:
        return _Outage(retry_for, is_quiet).wait_out(first, action)
    except Transient as fault:
        raise GivenUp(fault.problem, fault.remedy) from fault
