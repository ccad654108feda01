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
        self._sent: dict[str, tuple[float | None, float]] = {}

    def restart(self) -> None:
        self._sent.clear()

    def forget(self, task_id: str) -> None:
        self._sent.pop(task_id, None)

    def is_due(self, task_id: str, grace: float | None, now: float) -> bool:
        """A KILL with another grace than the last is due at once."""
        last = self._sent.get(task_id)
        if is_due := last is None or last[0] != grace or now >= last[1] + _KILL_SECONDS:
            self._sent[task_id] = grace, now
        return is_due


class Revivals:
    """Decides when to have the master lift the framework's filters.

    That costs other frameworks their turns at the offers. So it is done only for new work, or for a job that
    has room by the master's own count, and ever less often while it brings no launch."""

    def __init__(self) -> None:
        self._has_filters = self._has_new_work = False
        self._last, self._pause = -_ROUND_SECONDS, 0.0

    def note_new_work(self) -> None:
        self._has_new_work = True

    def note_filter(self) -> None:
        self._has_filters = True

    def note_launch(self) -> None:
        self._has_filters, self._pause = True, 0.0

    def note_revival(self, now: float) -> None:
        self._has_filters = self._has_new_work = False
        self._last, self._pause = now, min(max(self._pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)

    def is_due(self, has_room: bool, now: float) -> bool:
        pauses = [_ROUND_SECONDS, *[self._pause] * has_room, *[_FIRST_PAUSE] * self._has_new_work]
        return self._has_filters and now >= self._last + min(pauses)
