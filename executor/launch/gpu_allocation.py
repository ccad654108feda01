"""The launcher's way to NVIDIA's GPUs. A task that asks for none imports nothing that finds them."""

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.job.request import TaskRequest
from executor.launch.allocation import Allocation
from isolators.contract import ContainerConfig
from isolators.gpu.isolator import GpuIsolator, Grant
from isolators.gpu.settings import GpuSettings


class _GpuAllocation:
    """The NVIDIA GPUs that a task has been given."""

    def __init__(self, granted: Grant | None, state_dir: str) -> None:
        self._granted, self.isolator = granted, GpuIsolator(granted, state_dir)

    def shown_in(self, container: ContainerConfig) -> ContainerConfig:
        return replace(container, gpus=self._granted.gpus) if self._granted else container

    def reported_in(self, launched: Launched) -> Launched:
        if (granted := self._granted) is None:
            return launched
        return replace(
            launched,
            gpus=tuple(granted.gpus),
            devices=tuple(granted.devices),
            driver_version=granted.driver.version,
            driver_volume=granted.driver.path,
            nvml=granted.driver.nvml,
        )


def allocate(request: TaskRequest, settings: GpuSettings, container: ContainerConfig) -> Allocation:
    if not request.job.gpus:
        return _GpuAllocation(None, request.state_dir)
    from executor.launch.gpu_setup import acquire_gpus

    image = container.rootfs if container.has_image else None
    return _GpuAllocation(
        acquire_gpus(request, settings, request.id, image, container.env), request.state_dir
    )
