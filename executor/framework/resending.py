"""Decides when to repeat a call to the master that has had no effect yet. No I/O; the time is handed in."""

from collections.abc import Collection, Iterable

from executor.mesos.wire import TaskStatus

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_ROUND_SECONDS = 900.0
_KILL_SECONDS = 10.0
_FULL_REPORT_SECONDS = 20.0


class Reconciliation:
    """Decides when to ask the master for the states of tasks, in case an update was missed.

    It works in rounds. In each, it asks about every live task until the master has answered for that task."""

    def __init__(self) -> None:
        self._unanswered: set[str] = set()
        self._next_round = self._next_try = self._pause = 0.0
        self._hearsay: dict[str, tuple[float, TaskStatus]] = {}

    def restart(self) -> None:
        self._next_round = 0.0

    def begins_round(self, now: float) -> bool:
        return now >= self._next_round

    def due(self, live: Iterable[str], now: float) -> Collection[str]:
        if self.begins_round(now):
            self._unanswered, self._next_round = set(live), now + _ROUND_SECONDS
            self._next_try, self._pause = now, _FIRST_PAUSE
        if now < self._next_try or not self._unanswered:
            return ()
        self._next_try, self._pause = now + self._pause, min(self._pause * 2, _LONGEST_PAUSE)
        return self._unanswered

    def accepts(self, status: TaskStatus, now: float) -> bool:
        """Notes the master's answer for a task, and returns whether to act on the status now.

        The master's own word that a task failed has no cause or exit code. The agent is about to send the
        executor's status again, so the master's is held back for a while, and then comes from `overdue`."""
        self._unanswered.discard(task_id := status.task_id.value)
        is_bare = status.source == "SOURCE_MASTER" and status.reason in (
            "REASON_RECONCILIATION",
            "REASON_AGENT_REREGISTERED",
        )
        if is_bare and status.state in ("TASK_FAILED", "TASK_KILLED"):
            self._hearsay.setdefault(task_id, (now + _FULL_REPORT_SECONDS, status))
            return False
        return True

    def overdue(self, now: float) -> list[TaskStatus]:
        late = [task_id for task_id, (deadline, _) in self._hearsay.items() if now >= deadline]
        return [self._hearsay.pop(task_id)[1] for task_id in late]


class Kills:
    """Decides when to send a KILL again, because one can be lost on its way to the agent."""

    def __init__(self) -> None:
        self._next: dict[str, float] = {}

    def restart(self) -> None:
        self._next.clear()

    def is_due(self, task_id: str, now: float) -> bool:
        if is_due := now >= self._next.get(task_id, 0):
            self._next[task_id] = now + _KILL_SECONDS
        return is_due
