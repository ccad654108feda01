"""Decides from a health check's results whether a task is healthy.

This module does no I/O and reads no clock: the caller passes the time in."""

import math
from enum import Enum, auto

from executor.job.keys.supervision import HealthCheck


class Verdict(Enum):
    HEALTHY = auto()
    UNHEALTHY = auto()
    FATAL = auto()


class Judge:
    """Counts a check's passes and failures, and says when the task is healthy or has failed.

    The rules are Mesos's: failures are forgiven during the grace, until the task has once been healthy.
    """

    def __init__(self, check: HealthCheck, began: float) -> None:
        self._check, self._began = check, began
        self._attempts = self._successes = self._failures = 0
        self._was_healthy = self._is_healthy = False

    def _is_forgiven(self, now: float) -> bool:
        return not self._was_healthy and now - self._began <= self._check.grace

    def _is_overdue(self) -> bool:
        return False

    def judge(self, ok: bool, now: float) -> Verdict | None:
        """Counts one result of the check. Returns None if there is nothing new to report."""
        self._attempts += 1
        self._successes = self._successes + 1 if ok else 0
        if ok:
            self._failures = 0
            if self._successes >= self._check.successes and not self._is_healthy:
                self._was_healthy = self._is_healthy = True
                return Verdict.HEALTHY
        elif not self._is_forgiven(now):
            self._failures += 1
            self._is_healthy = False
            is_fatal = 0 < self._check.failures <= self._failures or self._is_overdue()
            return Verdict.FATAL if is_fatal else Verdict.UNHEALTHY
        return Verdict.FATAL if self._is_overdue() else None


class ThermosJudge(Judge):
    """Judges the health of an Aurora task, as Thermos does.

    The grace is a number of attempts, and health must come within a few more.
    """

    @property
    def _graced_attempts(self) -> int:
        return math.ceil(self._check.grace / self._check.interval)

    def _is_forgiven(self, now: float) -> bool:
        return self._attempts <= self._graced_attempts

    def _is_overdue(self) -> bool:
        allowed = self._graced_attempts + self._check.failures - 1 + self._check.successes
        return not self._was_healthy and self._attempts >= allowed
