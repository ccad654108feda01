"""The files, devices and network that a task sees besides its image."""

import os
import stat
from collections.abc import Iterator, Sequence
from typing import Literal

from isolators.base.cgroups.host_cgroups import is_forbidden
from isolators.base.paths import is_within
from isolators.base.users import passwd_with
from isolators.base.volumes import Tmpfs, Volume, split_device
from isolators.contract import ContainerConfig, Settings
from isolators.edits import Device, Edits, Mount, merge
from isolators.errors import Failure, Invalid, blamed_on_the_host
from isolators.gpu.inventory.kernel import character_majors

SANDBOX_PATH = "/mnt/mesos/sandbox"
INFINIBAND = "/dev/infiniband"

Network = Literal["host", "private", "none"]

NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/hostname")
_NVIDIA_MAJOR = 195


class FilesystemSettings(Settings, frozen=True):
    """The [filesystem] table of the operator's config, which says what every task gets."""

    volumes: tuple[Volume, ...] = ()
    tmpfs: tuple[Tmpfs, ...] = ()
    devices: tuple[str, ...] = ()
    read_only: bool = False
    network: Network = "host"
    rdma: tuple[str, ...] = ("*",)
    """Patterns of the names of the RDMA devices that are offered to tasks."""

    def __post_init__(self) -> None:
        if not all(path.startswith("/") for path in (*self.devices, *(v.host_path for v in self.volumes))):
            raise ValueError("devices and volumes must have absolute paths")
        for entry in self.devices:
            _parts(entry)


def network_of(*asked: Network) -> Network:
    """Returns the tightest of the networks. A job can tighten the operator's network, but not loosen it."""
    return "none" if "none" in asked else "private" if "private" in asked else "host"


def check_root(*, read_only: bool, has_image: bool) -> None:
    if read_only and not has_image:
        raise Invalid("a read-only root needs an image", "Give the job one.")


def _parts(entry: str) -> tuple[str, str, str]:
    return split_device(entry) if entry.startswith("/dev/") else (entry, entry, "rw")


def _devices_at(entry: str) -> Iterator[Device]:
    """Yields the devices that an entry names. A folder stands for its character devices alone."""
    path, inner, access = _parts(entry)
    inside = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in sorted(names)]
    gpu_majors = {_NVIDIA_MAJOR, *(major for name, major in character_majors().items() if "nvidia" in name)}
    for node in inside if os.path.isdir(path) else [path]:
        found = os.stat(node) if os.path.exists(node) else None
        is_block = found is not None and node == path and stat.S_ISBLK(found.st_mode)
        if not found or not (is_block or stat.S_ISCHR(found.st_mode)):
            if node == path:
                raise Invalid(
                    f"{path} is not a character device, a folder of them or a block device",
                    "Correct the path.",
                )
        elif not is_block and os.major(found.st_rdev) in gpu_majors:
            raise Invalid(
                f"{node} is the NVIDIA driver's, and comes only with a grant", "Ask for GPUs instead."
            )
        elif is_forbidden(node):
            raise Failure(
                f"the cgroup that gpuexec runs in does not allow {node}",
                "Add it to the agent's --allowed_devices.",
            )
        else:
            numbers = os.major(found.st_rdev), os.minor(found.st_rdev)
            moved = node if inner != path else None
            yield Device(
                f"{inner}/{node.removeprefix(path)}", *numbers, "b" if is_block else "c", access, moved
            )


def _present(mounts: Sequence[Mount]) -> list[Mount]:
    for mount in mounts:
        if not os.path.exists(mount.host_path or "/"):
            raise Invalid(f"the volume {mount.host_path} does not exist", "Create it, or correct the path.")
    return list(mounts)


def _hidden(container: ContainerConfig, taken: set[str]) -> Iterator[Mount]:
    """Yields empty mounts that hide the executor's own folders from a task with no image."""
    covered = set(taken)
    for path in sorted({os.path.realpath(path) for path in container.private_paths if os.path.isdir(path)}):
        if not any(is_within(path, mounted) for mounted in covered):
            covered.add(path)
            yield Mount(path, read_only=True)


class FilesystemIsolator:
    """Gives a task its sandbox, volumes, devices and network, and the host's files for resolving names."""

    name = "filesystem"

    def __init__(
        self,
        settings: FilesystemSettings,
        devices: Sequence[str],
        read_only: bool,
        network: Network,
        network_files: Sequence[str] = NETWORK_FILES,
    ) -> None:
        """A job can tighten the operator's settings, but not loosen them."""
        self._settings, self._devices, self._network_files = settings, devices, network_files
        self._read_only = read_only or settings.read_only
        self._no_network = "none" in (network, settings.network)

    def _operators(self) -> Edits:
        volumes = _present([volume.mount() for volume in self._settings.volumes])
        # One config may serve hosts with and without a device.
        paths = (entry for entry in self._settings.devices if os.path.exists(_parts(entry)[0]))
        devices = [device for path in paths for device in _devices_at(path)]
        return merge({self.name: Edits(mounts=volumes, devices=devices)})

    def prepare(self, container: ContainerConfig) -> Edits:
        with blamed_on_the_host():
            operators = self._operators()
        mounts = [*_present(container.volumes), *operators.mounts]
        if container.sandbox:
            mounts.append(container.sandbox)
        taken = {mount.container_path for mount in mounts}
        mounts += [tmpfs.mount() for tmpfs in self._settings.tmpfs if tmpfs.path not in taken]
        edits = Edits(
            mounts=mounts,
            devices=operators.devices + [device for path in self._devices for device in _devices_at(path)],
            read_only_root=self._read_only,
            no_network=self._no_network,
        )
        check_root(read_only=self._read_only, has_image=container.has_image)
        if not container.has_image:
            edits.mounts += _hidden(container, taken)
            return edits
        for path in filter(os.path.isfile, self._network_files):
            with open(path, "rb") as file:
                edits.files[path] = file.read()
        edits.files |= passwd_with(container.rootfs, container.user)
        edits.files = {path: content for path, content in edits.files.items() if path not in taken}
        return edits
