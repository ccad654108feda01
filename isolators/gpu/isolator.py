"""Turns a GPU grant into edits: the driver, the loader's files, the nodes and the environment."""

import os
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from isolators.base import log
from isolators.contract import ContainerConfig
from isolators.edits import Device, Edits, Mount
from isolators.gpu import compat, loader
from isolators.gpu.locate import MOUNT_POINT, Driver
from isolators.gpu.model import Gpu

_SOCKETS = ("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket")
_SAFE = ("nosuid", "nodev")


class Grant(Struct, frozen=True):
    """What a task has been given: its GPUs, their nodes and the driver."""

    gpus: list[Gpu]
    driver: Driver
    capabilities: frozenset[str]
    devices: list[Device]
    use_compat: bool
    driver_roots: list[str]


def _with_bare_library_names(config: bytes) -> bytes:
    """Some distributions name the library by a path that only the host has."""
    return re.sub(rb'(?m)(^|")/[^"\n]*/(lib[^/"\n]+)', rb"\1\2", config)


def _cuda_visible_devices(gpus: Sequence[Gpu], asked: str | None) -> str:
    """A job may narrow or reorder its grant. UUIDs mean the same in every numbering."""
    uuids = [gpu.uuid for gpu in gpus]
    if asked:
        # Ordinals stay ordinals, because some frameworks cannot read a UUID here.
        entries = [entry.strip() for entry in asked.split(",")]
        if set(entries) <= {*uuids, *map(str, range(len(uuids)))}:
            return ",".join(entries)
    if asked is not None:
        log.warning("CUDA_VISIBLE_DEVICES=%s is ignored: it does not name GPUs of the task's grant", asked)
    return ",".join(uuids)


def _sockets(grant: Grant) -> Iterator[Mount]:
    for path in _SOCKETS if "utility" in grant.capabilities else ():
        sources = (os.path.join(root, path.lstrip("/")) for root in (*grant.driver_roots, "/", "/var"))
        if source := next(filter(os.path.exists, sources), None):
            # The driver connects through /var/run, which an image may lack or link to /run.
            yield Mount(f"/var{path}", source, options=(*_SAFE, "noexec"))


class GpuIsolator:
    """Puts the granted GPUs and the host's driver into a container."""

    name = "gpu"

    def __init__(self, grant: Grant | None, state_dir: str) -> None:
        self._grant = grant
        self._state_dir = state_dir

    def prepare(self, container: ContainerConfig) -> Edits:
        if (grant := self._grant) is None:
            return Edits(env={"NVIDIA_VISIBLE_DEVICES": "void"})
        compat_folder = compat.FOLDER if grant.use_compat else None
        if not grant.use_compat and compat.FOLDER in container.env.get("LD_LIBRARY_PATH", "").split(":"):
            log.warning("LD_LIBRARY_PATH names %s, but the host's driver is put before it", compat.FOLDER)
        edits = Edits(
            mounts=[Mount(MOUNT_POINT, grant.driver.path, read_only=True, options=_SAFE)],
            devices=grant.devices,
            files=loader.loader_files(container, grant.driver, compat_folder, self._state_dir),
            env={
                "NVIDIA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in grant.gpus),
                "CUDA_VISIBLE_DEVICES": _cuda_visible_devices(
                    grant.gpus, container.job_env.get("CUDA_VISIBLE_DEVICES")
                ),
            },
            # In front, so that a driver or a stub that was baked into the image never wins.
            search_paths={
                "PATH": [f"{MOUNT_POINT}/bin"],
                "LD_LIBRARY_PATH": loader.library_folders(grant.driver, compat_folder),
            },
        )
        if container.has_image:
            edits.mounts += _sockets(grant)
            self._add_data_files(grant.driver, edits)
        return edits

    @staticmethod
    def _add_data_files(driver: Driver, edits: Edits) -> None:
        for file in (file for file in driver.files if file.kind == "data"):
            target = file.path.removeprefix("data")
            if target.endswith(".bin"):
                edits.mounts.append(Mount(target, file.source, read_only=True, options=_SAFE))
            else:
                with open(file.source, "rb") as config:
                    edits.files[target] = _with_bare_library_names(config.read())
