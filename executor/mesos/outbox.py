"""Keeps the status updates and tasks that the agent has yet to acknowledge. No I/O."""

from typing import Any

from msgspec import Raw

from executor.mesos.wire import Acknowledged, TaskStatus

_MOST_CHECK_UPDATES = 64


class Outbox:
    """Keeps status updates in order until they are acknowledged, so that they can be sent again."""

    def __init__(self) -> None:
        self._tasks: dict[str, Raw] = {}
        self._updates: dict[bytes, TaskStatus] = {}
        self._delivered: set[bytes] = set()

    def add_task(self, task_id: str, task: Raw) -> None:
        self._tasks[task_id] = task

    def add_update(self, status: TaskStatus) -> None:
        assert status.uuid
        self._updates[status.uuid] = status
        # A check can change its mind for as long as the agent is away, and each update replaces the last.
        checks = [
            uuid
            for uuid, each in self._updates.items()
            if each.state == "TASK_RUNNING" and each.reason and each.task_id == status.task_id
        ]
        for uuid in checks[:-_MOST_CHECK_UPDATES]:
            del self._updates[uuid]
            self._delivered.discard(uuid)

    def next_to_send(self) -> TaskStatus | None:
        return next((status for uuid, status in self._updates.items() if uuid not in self._delivered), None)

    def delivered(self, status: TaskStatus) -> None:
        """Notes that the agent has accepted the update.

        That is no acknowledgement, because the agent may yet die before it stores the update."""
        if status.uuid in self._updates:
            self._delivered.add(status.uuid)

    def acknowledge(self, acknowledged: Acknowledged) -> None:
        self._updates.pop(acknowledged.uuid, None)
        self._delivered.discard(acknowledged.uuid)
        self._tasks.pop(acknowledged.task_id.value, None)

    def resubscription(self) -> dict[str, Any]:
        """Returns the body of a SUBSCRIBE call, which holds all that is unacknowledged.

        Each update is then also sent again by itself, and the agent drops repeats."""
        self._delivered.clear()
        return {
            "unacknowledged_tasks": list(self._tasks.values()),
            "unacknowledged_updates": [{"status": status} for status in self._updates.values()],
        }

    def __bool__(self) -> bool:
        return bool(self._updates)
