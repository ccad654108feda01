"""Adds mounts and device nodes to a container that its runtime has made, but not yet started.

A hook runs at that point. It cannot change the spec any more, so it does by hand what the spec would ask.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from executor.backends import systemd_devices
from isolators.base import linux
from isolators.base.cgroups import host_cgroups
from isolators.base.rootfs import Root
from isolators.edits import Device, Mount
from isolators.errors import step

_FLAGS = {"nosuid": os.ST_NOSUID, "nodev": os.ST_NODEV, "noexec": os.ST_NOEXEC}


@contextmanager
def _pinned(rootfs: Root, path: str) -> Iterator[str]:
    """Yields a name for the path that no link in the container can lead elsewhere."""
    with rootfs.locate(path) as at:
        fd = os.open(at.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=at.folder_fd)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)


def _bind(rootfs: Root, mount: Mount) -> None:
    assert mount.host_path
    (rootfs.make_folder if os.path.isdir(mount.host_path) else rootfs.make_file)(mount.container_path)
    with _pinned(rootfs, mount.container_path) as target:
        linux.bind(mount.host_path, target)
    flags = sum(_FLAGS[option] for option in mount.options)
    if mount.read_only:
        flags |= linux.MS_RDONLY
    with _pinned(rootfs, mount.container_path) as mounted:
        linux.mount("", mounted, flags=linux.MS_REMOUNT | linux.MS_BIND | flags)


def _make_node(rootfs: Root, device: Device) -> None:
    with rootfs.locate(device.path, follow=False, create=True) as at, suppress(FileExistsError):
        os.mknod(at.name, stat.S_IFCHR | 0o666, os.makedev(device.major, device.minor), dir_fd=at.folder_fd)


def allow(pid: int, container_id: str, devices: Sequence[Device]) -> None:
    """Adds the devices to the container's rules. That works only on cgroup v1: on v2 the rules are a program,
    which only the runtime can write."""
    own = next(path for name, path in host_cgroups.own_cgroups(pid).items() if "devices" in name.split(","))
    with step("allow the container its devices"):
        systemd_devices.add_to_unit(own, container_id, devices)
        for device in devices:
            with open(f"{host_cgroups.TOP}/devices{own}/devices.allow", "w") as rules:
                rules.write(f"c {device.major}:{device.minor} rw")


def add(pid: int, rootfs_path: str, mounts: Sequence[Mount], devices: Sequence[Device] = ()) -> None:
    """Makes the mounts and nodes in the container. This process stays in the container's mount namespace,
    where the host's files are still in sight."""
    if not (mounts or devices):
        return
    with step("add the driver to the container"), open(f"/proc/{pid}/ns/mnt", "rb") as namespace:
        linux.setns(namespace.fileno())
        os.umask(0)
        with Root(rootfs_path) as rootfs:
            for mount in mounts:
                _bind(rootfs, mount)
            for device in devices:
                _make_node(rootfs, device)
