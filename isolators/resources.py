"""How much of the machine a task may use."""

from isolators.container import ContainerConfig, Settings
from isolators.edits import Edits, Mount
from isolators.units import Size


class ResourceSettings(Settings, frozen=True):
    shm_size: Size | None = None


class ResourcesIsolator:
    name = "resources"

    def __init__(self, settings: ResourceSettings) -> None:
        self._settings = settings

    def prepare(self, container: ContainerConfig) -> Edits:
        edits = Edits(limits=container.limits)
        if all(volume.container_path != "/dev/shm" for volume in container.volumes):
            # Shared memory counts towards the memory limit, so a smaller cap would only break PyTorch.
            size = int(self._settings.shm_size or container.limits.memory or 0) or "50%"
            edits.mounts.append(Mount("/dev/shm", options=("nosuid", "nodev", "mode=1777", f"size={size}")))
        return edits
