"""The launcher's way to NVIDIA's GPUs. A task that asks for none imports nothing that finds them."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import TaskRequest
from executor.launch.allocation import Allocation
from isolators.base import log
from isolators.contract import ContainerConfig, Isolator
from isolators.edits import Edits
from isolators.errors import Failure

if TYPE_CHECKING:
    from isolators.gpu.isolator import Grant

_VISIBLE = "NVIDIA_VISIBLE_DEVICES"


class _NoGpus:
    """The allocation of a task that has neither GPUs nor the driver, and its isolator."""

    name = "gpu"

    @property
    def isolator(self) -> Isolator:
        return self

    def prepare(self, container: ContainerConfig) -> Edits:
        return Edits(env={_VISIBLE: "void"})

    def shown_in(self, container: ContainerConfig) -> ContainerConfig:
        return container

    def reported_in(self, launched: Launched) -> Launched:
        return launched


class _GpuAllocation:
    """The NVIDIA GPUs that a task has been given."""

    def __init__(self, granted: "Grant", isolator: Isolator) -> None:
        self._granted, self.isolator = granted, isolator

    def shown_in(self, container: ContainerConfig) -> ContainerConfig:
        return replace(container, gpus=self._granted.gpus)

    def reported_in(self, launched: Launched) -> Launched:
        granted = self._granted
        return replace(
            launched,
            gpus=tuple(granted.gpus),
            devices=tuple(granted.devices),
            driver_version=granted.driver.version,
            driver_volume=granted.driver.path,
            nvml=granted.driver.nvml,
        )


def allocate(request: TaskRequest, config: Config, container: ContainerConfig) -> Allocation:
    """`none` is NVIDIA's word for the driver with no GPU. Schedulers also set it on hosts with no driver."""
    wants_gpus = bool(request.job.gpus)
    if not wants_gpus and container.env.get(_VISIBLE) != "none":
        if request.granted_gpus is None and request.job.env.get(_VISIBLE, "") not in ("", "void"):
            log.warning("%s grants no GPU: ask with --gpus", _VISIBLE)
        return _NoGpus()
    from executor.launch.gpu_setup import acquire_gpus
    from isolators.gpu.isolator import GpuIsolator

    try:
        granted = acquire_gpus(request, config, container)
    except Failure as failure:
        if wants_gpus:
            raise
        log.warning("%s=none asks for the driver, but the task gets none: %s", _VISIBLE, failure.problem)
        return _NoGpus()
    return _GpuAllocation(granted, GpuIsolator(granted, request.state_dir))
