"""What it means when the agent destroys a task's container for going over a limit. No I/O.

The executor dies with the container, so the status is the agent's, and has none of our labels. Yet the
fault is the task's and not the host's: another agent would do the same.
"""

from typing import NamedTuple

from executor.mesos.wire import TaskStatus
from isolators.errors import Cause, Failure

_MORE_MEMORY = "Give it more memory: the container's limit also covers its executor and its files in memory."

_BY_REASON = {
    "REASON_CONTAINER_LIMITATION_MEMORY": (Cause.OOM, "ran out of memory", _MORE_MEMORY),
    "REASON_CONTAINER_LIMITATION_DISK": (
        Cause.TASK,
        "went over its disk limit",
        "Write less, or raise `disk`.",
    ),
    # Mesos's isolator network/ports gives this reason.
    "REASON_CONTAINER_LIMITATION": (
        Cause.TASK,
        "went over a limit of the agent's",
        "Ask for what it uses, such as each port that it listens on.",
    ),
}


class Limitation(NamedTuple):
    """The limit that a task went over, as a cause and in words."""

    cause: Cause
    message: str
    """What happened and the remedy, on one line."""
    details: str
    """The rest of what the agent said, such as the cgroup's statistics."""


def limitation_of(status: TaskStatus) -> Limitation | None:
    """Returns the limit that the agent destroyed the task for.

    Returns None for any other status, and for a status that the executor has sent itself."""
    if status.reason not in _BY_REASON or status.label("cause") is not None:
        return None
    cause, what, remedy = _BY_REASON[status.reason]
    said, _, details = (status.message or status.reason).strip().partition("\n")
    problem = f"the task's container {what}, and the agent destroyed it: {said}"
    return Limitation(cause, str(Failure(problem, remedy)), details.strip())
