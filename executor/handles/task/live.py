"""Finds the tasks that are live, and asks their supervisors what they use."""

import os
import time
from collections.abc import Sequence

from executor.state import records
from executor.state.history import History, Summary
from executor.supervisor import control
from isolators.base.child import wait_readable
from isolators.errors import Failure

_ANSWER_SECONDS = 2.0


def live_tasks(state_dir: str) -> list[Summary]:
    """Returns the tasks that have not ended, newest first. That includes crashed ones that await recovery."""
    found = filter(None, map(History(state_dir).get, records.live_ids(state_dir)))
    return sorted((task for task in found if task.ended is None), key=lambda s: -(s.stamp or s.created))


def is_supervised(state_dir: str, task_id: str) -> bool:
    """Says whether the task's supervisor still lives. It outlives the task while it copies the results."""
    has_folder = os.path.exists(records.folder_of(state_dir, task_id))
    return has_folder and not records.supervisor_is_gone(state_dir, task_id)


def ask_usage(task_ids: Sequence[str], state_dir: str) -> tuple[dict[str, control.TaskUsage], list[str]]:
    """Asks the tasks' supervisors what they use. Returns the answers by id, and the ids of the silent ones.

    All are asked before any is awaited, so those that do not answer cost one wait between them."""
    connections, usages, silent = {}, {}, []
    for task_id in task_ids:
        try:
            connection = control.connect(records.folder_of(state_dir, task_id))
            control.send(connection, control.AskUsage())
            connections[task_id] = connection
        except control.NoAnswer:
            silent.append(task_id)
        except (Failure, OSError):
            pass
    deadline = time.monotonic() + _ANSWER_SECONDS
    for task_id, connection in connections.items():
        with connection:
            if not wait_readable(connection.fileno(), deadline - time.monotonic()):
                silent.append(task_id)
            elif isinstance(
                usage := control.receive(connection, control.TaskUsage | control.Done)[0], control.TaskUsage
            ):
                usages[task_id] = usage
    return usages, silent
