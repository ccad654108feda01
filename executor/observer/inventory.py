"""Asks the driver for the host's GPUs, and says what state each is in."""

from typing import Any

from msgspec import Struct

from executor.config import ConfigFlags, load_config
from executor.handles.task.live import live_tasks
from executor.observer import gpu_listing
from isolators.errors import Failure, as_failure
from isolators.gpu import allocator, capabilities, grant
from isolators.gpu.driver.locate import locate
from isolators.gpu.inventory import gpu_list, kernel, topology
from isolators.gpu.model import Gpu, Link
from isolators.gpu.settings import GpuSettings, IdleSettings
from isolators.leasing.quarantine import Drains, Quarantine

UNKNOWN = "unknown"
"""The state of a GPU that would be free, if the driver's last answer and the config could be trusted."""


class Trouble(Struct):
    """A Failure, as data."""

    problem: str
    remedy: str = ""

    @classmethod
    def of(cls, failure: Failure) -> "Trouble":
        return cls(failure.problem, failure.remedy)


class HostGpus(Struct, kw_only=True):
    """What `gpuexec gpus` would find."""

    driver: str | None = None
    cuda: str | None = None
    nvml: str = ""
    gpus: list[Gpu] = []
    leasable: list[str] = []
    links: list[Link] = []
    idle_below: float = IdleSettings().below
    idle_after: float = 0
    trouble: Trouble | None = None
    """Why the driver cannot be used."""
    config_trouble: Trouble | None = None
    """Why the config cannot be read. The GPUs are then listed with the default settings."""
    expects_driver: bool = True
    """This is False on a host that has no NVIDIA GPU at all."""
    is_current: bool = True
    """This is False for a list that the driver has not confirmed of late."""


def _read(settings: GpuSettings, state_dir: str, *, asks_afresh: bool) -> HostGpus:
    # A task's monitor reports the faults of its GPUs. Only the driver can tell that any other still answers.
    # A drained GPU is left alone, so that it can be reset.
    left_alone = {uuid for task in live_tasks(state_dir) for uuid in task.gpus} | Drains(
        state_dir
    ).reasons().keys()
    try:
        driver = locate(settings, state_dir, capabilities.DEFAULT)
        found = grant.take_inventory(
            settings, state_dir, driver, afresh=lambda gpu: asks_afresh and gpu.uuid not in left_alone
        )
        grant.look_for_occupants(found.gpus, state_dir, driver.nvml, only_shared=True)
    except (Failure, OSError) as error:
        return HostGpus(
            driver=(version := kernel.loaded_version()),
            trouble=Trouble.of(as_failure(error, "list the GPUs")),
            expects_driver=bool(version or kernel.gpus_on_pci_bus()),
        )
    return HostGpus(
        driver=driver.version,
        cuda=found.cuda_version,
        nvml=driver.nvml,
        gpus=found.gpus,
        leasable=[gpu.uuid for gpu in allocator.leasable_gpus(found.gpus, settings.leasable)],
        links=topology.links(found.gpus),
        idle_below=settings.idle.below,
        idle_after=float(settings.idle.after),
    )


def read_inventory(config_flags: ConfigFlags, state_dir: str) -> HostGpus:
    """Lists the host's GPUs. A GPU that hangs makes this take as long as gpu.nvml_timeout."""
    try:
        settings = load_config(config_flags).gpu
    except Failure as failure:
        # No GPU is asked afresh, because the default time limit might quarantine one that is only slow.
        host = _read(GpuSettings(), state_dir, asks_afresh=False)
        host.config_trouble = Trouble.of(failure)
        return host
    return _read(settings, state_dir, asks_afresh=True)


def listing(host: HostGpus, state_dir: str) -> list[dict[str, Any]]:
    """Returns the entries of `gpuexec gpus --json`, with the leases and quarantines as they are now.

    Each also has `quarantined`, the time since which it has been, and the `remedy` for its fault."""
    gpus = gpu_list.with_new_faults(host.gpus, state_dir)
    entries = gpu_listing.entries(gpus, [gpu for gpu in gpus if gpu.uuid in host.leasable], state_dir)
    quarantined = Quarantine(state_dir).times()
    for gpu, entry in zip(gpus, entries, strict=True):
        if entry["state"] == "free" and (host.config_trouble or not host.is_current):
            entry["state"] = UNKNOWN
        names = gpu.uuid, gpu.board_uuid, f"PCI-{gpu.pci}"
        entry["quarantined"] = next((quarantined[name] for name in names if name in quarantined), None)
        objection = allocator.objection(gpu, lambda _: None) if entry["fault"] else None
        entry["remedy"] = objection and objection.remedy
    return entries
