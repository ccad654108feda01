"""Makes the lock on the resume folder outlast the launcher, until the container has ended."""

from executor import cleanup
from executor.launch.resume import hold
from executor.launch.steps import Launch

UNDONE_BY = (cleanup.end_container,)
"""The lock keeper exits when the container's init has, and the supervisor closes its own copy."""


def run(launch: Launch) -> None:
    assert launch.lock_socket is not None
    hold.hand_over(launch.resume_lock, launch.launched.pid, launch.lock_socket)
