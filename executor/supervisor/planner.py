"""Decides which of a task's processes run next, and when they are done.

This module does no I/O and reads no clock: the caller passes the time in."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from executor.job.keys.supervision import ProcessSpec
from executor.job.request import Rules

_OURS = Rules()


class ProcessState(Enum):
    WAITING = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class Planner:
    """Follows a set of processes through their order and retries, and says which may start now."""

    def __init__(
        self,
        processes: Sequence[ProcessSpec],
        before: Mapping[str, set[str]],
        *,
        max_failures: int = 1,
        max_concurrency: int = 0,
        rules: Rules = _OURS,
    ) -> None:
        self._specs = {process.name: process for process in processes}
        self._max_failures, self._max_concurrency, self._rules = max_failures, max_concurrency, rules
        self.states = dict.fromkeys(self._specs, ProcessState.WAITING)
        self.runs = dict.fromkeys(self._specs, 0)
        self.failed: list[str] = []
        self._failures = dict.fromkeys(self._specs, 0)
        self._unmet = {name: set(before[name]) for name in self._specs}
        self._after: dict[str, list[str]] = {name: [] for name in self._specs}
        for name, firsts in self._unmet.items():
            for first in firsts:
                self._after[first].append(name)
        # The time from which each process may start. A process that waits for another is not listed.
        self._ready = {name: float("-inf") for name, unmet in self._unmet.items() if not unmet}
        self._running: set[str] = set()
        self._awaited = {name for name, spec in self._specs.items() if not spec.ephemeral}
        self._last_was_ok: dict[str, bool] = {}
        self._may_restart = True

    def _has_room(self) -> bool:
        return not self._max_concurrency or len(self._running) < self._max_concurrency

    def start_next(self, now: float) -> ProcessSpec | None:
        """Returns the process to start now, if any, and counts it as running.

        The process that has been ready longest goes first, so that a daemon cannot starve the others."""
        name = min(self._ready, key=self._ready.__getitem__, default=None)
        if name is None or self._ready[name] > now or not self._has_room() or self.succeeded is not None:
            return None
        del self._ready[name]
        self._running.add(name)
        self.states[name] = ProcessState.RUNNING
        self.runs[name] += 1
        return self._specs[name]

    def next_start(self) -> float | None:
        return (
            min(self._ready.values(), default=None) if self._has_room() and self.succeeded is None else None
        )

    def ended(self, name: str, now: float, *, ok: bool, by_signal: bool = False) -> None:
        self._running.remove(name)
        self._failures[name] += not ok and not (by_signal and self._rules.forgives_signals)
        self._last_was_ok[name] = ok
        self._settle(name, now)

    def end_restarts(self, now: float) -> None:
        """Lets no process run a second time. The last run of one that is waiting to do so is its result."""
        self._may_restart = False
        for name in [name for name in self._ready if self.runs[name]]:
            del self._ready[name]
            self._settle(name, now)

    def _settle(self, name: str, now: float) -> None:
        """Decides whether a process whose run has ended has succeeded, has failed, or is to run again."""
        spec, ok = self._specs[name], self._last_was_ok[name]
        is_spent = 0 < spec.max_failures <= self._failures[name] or (
            0 < self._rules.max_runs <= self.runs[name]
        )
        is_spent |= not self._may_restart
        if (ok and not (spec.daemon and self._may_restart)) or (is_spent and spec.ephemeral):
            self.states[name] = ProcessState.SUCCEEDED
            self._awaited.discard(name)
            for follower in self._after[name]:
                self._unmet[follower].remove(name)
                if not self._unmet[follower]:
                    self._ready[follower] = now
        elif is_spent:
            self.states[name] = ProcessState.FAILED
            self._awaited.discard(name)
            self.failed.append(name)
        else:
            self.states[name] = ProcessState.WAITING
            self._ready[name] = now + spec.min_duration

    @property
    def succeeded(self) -> bool | None:
        """Whether the processes as a whole have succeeded. It is None until that is decided."""
        if 0 < self._max_failures <= len(self.failed):
            return False
        if not self._awaited:
            return True
        can_go_on = any(name in self._running or name in self._ready for name in self._awaited)
        return None if can_go_on else False
