"""What a launch gets from a kind of accelerator. NVIDIA's GPUs are the only kind, in gpu_allocation.py.

Another kind would bring three things, and nothing else in the core would change:

survey   a function like `gpu_allocation.allocate`, which finds the devices and takes them through `Leases`
edits    the isolator of the Allocation that it returns
monitor  a `Monitor`, in supervisor/monitor.py
"""

from typing import Protocol

from executor.backends.launched import Launched
from isolators.contract import ContainerConfig, Isolator


class Allocation(Protocol):
    """The devices that a task has been given, which may be none."""

    @property
    def isolator(self) -> Isolator: ...

    def shown_in(self, container: ContainerConfig) -> ContainerConfig:
        """Tells the other isolators of them."""

    def reported_in(self, launched: Launched) -> Launched:
        """Tells the supervisor of them."""
