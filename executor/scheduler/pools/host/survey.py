"""Lists the host's GPUs for the scheduler, and cleans up after crashed tasks. Both can wait for the driver or
the kernel, so they are done in a child."""

import os

from msgspec.structs import replace

from executor import cleanup
from executor.config import Config
from isolators.base.child import Child, Message, Send
from isolators.errors import LOOK_IN_DMESG, Failure, as_failure
from isolators.gpu import allocator, capabilities, grant
from isolators.gpu.driver.locate import locate
from isolators.gpu.inventory import topology
from isolators.gpu.model import Gpu, Link

_PATIENCE = 300.0


class Survey(Message):
    gpus: list[Gpu] = []  # noqa: RUF012
    """Every GPU and MIG instance that this process can open."""
    leasable: list[str] = []  # noqa: RUF012
    links: list[Link] = []  # noqa: RUF012
    driver: str = ""
    cuda: str = ""
    problem: str | None = None
    """Why the host has no GPU to give."""
    remedy: str = ""


def _look(config: Config, state_dir: str) -> Survey:
    cleanup.recover(state_dir)
    driver = locate(config.gpu, state_dir, capabilities.DEFAULT)
    found = grant.take_inventory(config.gpu, state_dir, driver)
    if doubtful := found.in_doubt:
        found = grant.take_inventory(config.gpu, state_dir, driver, lambda gpu: gpu.index in doubtful)
    grant.look_for_occupants(found.gpus, state_dir, driver.nvml)
    leasable = [gpu.uuid for gpu in allocator.leasable_gpus(found.gpus, config.gpu.leasable)]
    return Survey(found.gpus, leasable, topology.links(found.gpus), driver.version, found.cuda_version)


def take_survey(config: Config, state_dir: str) -> Survey:
    """Returns the host's GPUs, or else why it has none. This blocks, for a limited time."""

    def work(send: Send) -> None:
        send(_look(config, state_dir))

    try:
        with Child(work, "list the GPUs", Survey) as child:
            if not (found := list(child.messages(_PATIENCE))):
                raise Failure("the listing of the GPUs ended with no word", LOOK_IN_DMESG)
    except (Failure, OSError) as error:
        failure = as_failure(error, "list the GPUs")
        return Survey(problem=failure.problem, remedy=failure.remedy)
    survey: Survey = found[0]
    return survey


def as_if_mended(gpus: list[Gpu]) -> list[Gpu]:
    """Returns the GPUs without their faults, since a job may wait for longer than a fault lasts."""
    return [replace(gpu, fault=None, drained=None, fabric_ready=True) for gpu in gpus]


def cpus() -> int:
    return len(os.sched_getaffinity(0))
