"""Connects the task's own network to the host's, and publishes its ports."""

from msgspec.structs import replace

from executor.backends.process_tree import needing_init
from executor.launch.routers.contract import Router
from executor.launch.steps import Launch
from isolators.base import log
from isolators.errors import Failure, step

UNDONE_BY = ()
"""The router leaves nothing on the host, and ends when the supervisor's end of the lifeline closes."""


def _connect(launch: Launch, router: Router) -> None:
    assert launch.network
    wiring, init = launch.network.wiring, launch.launched.pid
    log.info("connecting the task's network with %s", router.name)
    with step("connect the task's network"):
        pid = router.start(wiring, init, launch.record.scratch, launch.lifeline)
    launch.launched = replace(launch.launched, router=pid, router_name=router.name, forwards=wiring.forwards)


def run(launch: Launch) -> None:
    assert launch.network
    launch.network.release_ports()
    *faster, last = launch.network.routers
    with needing_init(launch.launched.pid):
        # Only a start shows whether a security module, or a lack of capabilities, keeps a router from its
        # work.
        for router in faster:
            try:
                _connect(launch, router)
                return
            except Failure as failure:
                log.warning("%s; trying a slower router", failure.problem)
        _connect(launch, last)
