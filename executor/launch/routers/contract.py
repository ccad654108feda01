"""What a router is told, and what it must do."""

import os
from typing import ClassVar, NamedTuple, Protocol

from executor.launch.routers.subnet import Subnet
from isolators.edits import Forward

TUN_DEVICE = os.makedev(10, 200)
"""The device through which every router exchanges frames with its task."""
START_SECONDS = 60.0
"""How long a router may take over each answer while it starts."""


class Wiring(NamedTuple):
    """What one task needs of its router."""

    subnet: Subnet
    forwards: tuple[Forward, ...]
    is_trusted: bool
    """Whether the task has all the rights of whoever launches it. A job on the team's scheduler has not."""


class Router(Protocol):
    """A program that connects a task's own network to the host's. The launcher calls both methods.

    Every router gives the task the subnet's addresses on `eth0`, opens only the wiring's forwards, and keeps
    the host's loopback closed but for its resolver. None lets an untrusted task send from a port that only
    root may use."""

    name: ClassVar[str]
    """The program's name."""
    package: ClassVar[str]
    """The Debian package that has the program."""

    def __init__(self, program: str) -> None:
        """`program` is the program's path."""

    def objection(self, wiring: Wiring) -> str | None:
        """Says why the program cannot serve that wiring on this host, as words that follow its name.

        This is asked before the task waits for a GPU."""

    def start(self, wiring: Wiring, init: int, scratch: str, lifeline: int) -> int:
        """Connects the container whose init has that pid, and returns the router's pid once the ports are
        open.

        The router is one process. It outlives the launcher, and ends when the supervisor's end of `lifeline`
        closes. A start that raises leaves no process, so that another router can be tried."""
