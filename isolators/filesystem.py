"""The files, devices and network that a task sees besides its image."""

import os
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec.structs import replace

from isolators.base.paths import is_within
from isolators.base.users import passwd_with
from isolators.base.volumes import Tmpfs, Volume, split_device
from isolators.contract import ContainerConfig, Settings
from isolators.edits import Device, Edits, Mount, merge
from isolators.errors import Invalid, blamed_on_the_host

SANDBOX_PATH = "/mnt/mesos/sandbox"
INFINIBAND = "/dev/infiniband"

Network = Literal["host", "private", "none"]

NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/hostname")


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
            if entry.startswith("/dev/"):
                split_device(entry)


def network_of(*asked: Network) -> Network:
    """Returns the tightest of the networks. A job can tighten the operator's network, but not loosen it."""
    return "none" if "none" in asked else "private" if "private" in asked else "host"


def check_root(*, read_only: bool, has_image: bool) -> None:
    if read_only and not has_image:
        raise Invalid("a read-only root needs an image", "Give the job one.")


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
        *,
        granted: Sequence[Device] = (),
        privileged: bool = False,
    ) -> None:
        """A job can tighten the operator's settings, but not loosen them. `granted` are the devices that come
        with the task's GPUs."""
        self._granted, self._privileged = granted, privileged
        self._settings, self._devices, self._network_files = settings, devices, network_files
        self._read_only = read_only or settings.read_only
        self._no_network = "none" in (network, settings.network)

    def _operators(self) -> Edits:
        volumes = _present([volume.mount() for volume in self._settings.volumes])
        return merge({self.name: Edits(mounts=volumes, devices=self._operators_devices())})

    def _operators_devices(self) -> list[Device]:
        """Returns the devices that the operator gives every task, and which every task's user may open."""
        if not self._settings.devices:
            return []
        from isolators import host_devices

        # One config may serve hosts with and without a device.
        entries = (entry for entry in self._settings.devices if os.path.exists(host_devices.parts(entry)[0]))
        found = (device for entry in entries for device in host_devices.named_by(entry))
        return [replace(device, mode=0o666, uid=0, gid=0) for device in found]

    def _with_the_jobs(self, operators: list[Device]) -> list[Device]:
        if not (self._devices or self._privileged):
            return operators
        from isolators import host_devices

        named = [device for entry in self._devices for device in host_devices.named_by(entry, self._granted)]
        taken = {device.path for device in (*operators, *named)}
        rest = host_devices.all_but_gpus() if self._privileged else ()
        return [*operators, *named, *(device for device in rest if device.path not in taken)]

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
            devices=self._with_the_jobs(operators.devices),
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
