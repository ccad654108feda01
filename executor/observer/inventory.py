"""The host's GPUs and driver, and the state that each GPU is in."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from executor.config import ConfigFlags, load_config
from isolators.errors import Failure, as_failure
from isolators.gpu import allocator, capabilities, grant
from isolators.gpu.driver.locate import locate
from isolators.gpu.inventory import kernel, topology
from isolators.gpu.model import Gpu, Link

STATES = "free", "held", "quarantined", "faulty", "partitioned"


class HostGpus(Struct, kw_only=True):
    """What `gpuexec gpus` would find. If the driver cannot be used, `problem` says why."""

    driver: str | None = None
    cuda: str | None = None
    nvml: str = ""
    gpus: list[Gpu] = []
    leasable: list[str] = []
    links: list[Link] = []
    problem: str | None = None
    remedy: str = ""
    expects_driver: bool = True
    """This is False on a host that has no NVIDIA GPU at all."""


def read_inventory(config_flags: ConfigFlags, state_dir: str) -> HostGpus:
    """Lists the host's GPUs from what launches have stored, so that no GPU that is known already is
    opened."""
    try:
        settings = load_config(config_flags).gpu
        driver = locate(settings, state_dir, capabilities.DEFAULT)
        found = grant.take_inventory(settings, state_dir, driver)
    except (Failure, OSError) as error:
        failure = as_failure(error, "list the GPUs")
        return HostGpus(
            driver=(version := kernel.loaded_version()),
            problem=failure.problem,
            remedy=failure.remedy,
            expects_driver=bool(version or kernel.gpus_on_pci_bus()),
        )
    return HostGpus(
        driver=driver.version,
        cuda=found.cuda_version,
        nvml=driver.nvml,
        gpus=found.gpus,
        leasable=[gpu.uuid for gpu in allocator.leasable_gpus(found.gpus, settings.leasable)],
        links=topology.links(found.gpus),
    )


def quarantine_of(gpu: Gpu, quarantines: Mapping[str, str]) -> str | None:
    return quarantines.get(gpu.uuid) or quarantines.get(gpu.board_uuid) or quarantines.get(f"PCI-{gpu.pci}")


def state_of(gpu: Gpu, quarantines: Mapping[str, str], held: Collection[str]) -> str:
    if quarantine_of(gpu, quarantines):
        return "quarantined"
    if gpu.fault or not gpu.fabric_ready:
        return "faulty"
    return "held" if gpu.uuid in held else "partitioned" if gpu.mig_enabled else "free"
