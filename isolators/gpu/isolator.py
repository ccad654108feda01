"""Turns a GPU grant into edits: the driver, the loader's files, the nodes and the environment."""

import os
from collections.abc import Iterator

from msgspec import Struct

from isolators.base import log
from isolators.contract import ContainerConfig
from isolators.edits import Device, Edits, Mount
from isolators.gpu import visibility
from isolators.gpu.capabilities import GRAPHICS
from isolators.gpu.driver import compat, loader, usual_paths
from isolators.gpu.driver.locate import MOUNT_POINT, Driver
from isolators.gpu.model import Gpu

_SOCKETS = ("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket")
_SAFE = ("nosuid", "nodev")


class Grant(Struct, frozen=True, kw_only=True):
    """What a task has been given: its GPUs, their nodes and the driver."""

    gpus: list[Gpu]
    driver: Driver
    capabilities: frozenset[str]
    devices: list[Device]
    compat_folder: str | None
    """Where the image keeps the compat driver that is to be used in place of the host's."""
    driver_roots: list[str]
    as_uuids: bool
    """Whether CUDA_VISIBLE_DEVICES names the GPUs by UUID, and not by position."""
    host_files: list[Mount] = []
    mps_folder: Mount | None = None


def _sockets(grant: Grant) -> Iterator[Mount]:
    for path in _SOCKETS if "utility" in grant.capabilities else ():
        sources = (os.path.join(root, path.lstrip("/")) for root in (*grant.driver_roots, "/", "/var"))
        if source := next(filter(os.path.exists, sources), None):
            # The driver connects through /var/run, which an image may lack or link to /run.
            yield Mount(f"/var{path}", source, options=(*_SAFE, "noexec"))


def _visible_devices(grant: Grant, container: ContainerConfig) -> dict[str, str]:
    if not grant.gpus:
        return {"NVIDIA_VISIBLE_DEVICES": "none"}
    # With the host's /dev, CUDA may count other GPUs too, and then a position would name one of those.
    has_hosts_dev = any(m.container_path == "/dev" and m.host_path for m in container.others.mounts)
    asked, as_uuids = container.env.get(visibility.VARIABLE), grant.as_uuids or has_hosts_dev
    return {
        "NVIDIA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in grant.gpus),
        visibility.VARIABLE: visibility.cuda_visible_devices(grant.gpus, asked, as_uuids=as_uuids),
    }


class GpuIsolator:
    """Puts the granted GPUs and the host's driver into a container."""

    name = "gpu"

    def __init__(self, grant: Grant, state_dir: str) -> None:
        self._grant = grant
        self._state_dir = state_dir

    def prepare(self, container: ContainerConfig) -> Edits:
        grant, rootfs = self._grant, container.rootfs
        driver, compat_folder = grant.driver, grant.compat_folder
        if not compat_folder and compat.FOLDER in container.env.get("LD_LIBRARY_PATH", "").split(":"):
            log.warning("LD_LIBRARY_PATH names %s, but the host's driver is put before it", compat.FOLDER)
        free, edits = usual_paths.FreePaths(rootfs, container.others), Edits()
        if container.has_image:
            drawing = [] if grant.capabilities.isdisjoint(GRAPHICS) else grant.gpus
            env = {**container.env, **container.others.env}
            edits = usual_paths.edits_in(rootfs, free, driver, compat_folder, drawing, env)
            more = (*_sockets(grant), *grant.host_files)
            edits.mounts += [mount for mount in more if free.for_mount(mount.container_path)]
        edits.mounts.insert(0, Mount(MOUNT_POINT, driver.path, read_only=True, options=_SAFE))
        edits.mounts += filter(None, [grant.mps_folder])
        edits.devices = grant.devices
        loaders = loader.loader_files(container, driver, compat_folder, self._state_dir)
        edits.files |= {path: content for path, content in loaders.items() if not free.is_hidden(path)}
        edits.env |= _visible_devices(grant, container)
        # These go in front, so that a driver or a stub that was baked into the image never wins.
        edits.search_paths = {
            "PATH": [f"{MOUNT_POINT}/bin"],
            "LD_LIBRARY_PATH": loader.library_folders(driver, compat_folder),
        }
        return edits
