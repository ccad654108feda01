"""Connects the task's own network to the host's, and publishes its ports."""

from msgspec.structs import replace

from executor.backends.process_tree import needing_init
from executor.launch import router
from executor.launch.steps import Launch

UNDONE_BY = ()
"""The router leaves nothing on the host, and exits when the supervisor's end of the lifeline closes."""


def run(launch: Launch) -> None:
    forwards, network = launch.edits.forwards, launch.network
    assert network and forwards is not None
    network.release_ports()
    with needing_init(launch.launched.pid):
        pid = router.start(
            launch.launched.pid, network.subnet, forwards, launch.record.scratch, launch.lifeline
        )
    launch.launched = replace(launch.launched, router=pid, forwards=forwards)
