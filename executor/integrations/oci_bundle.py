"""Another engine's OCI bundle: reads what the isolators need, and writes their edits into it."""

import json
import os
import stat
from typing import Any

import msgspec
from msgspec import Struct

from executor.runtimes.spec import device_rule, device_spec, mount_spec
from isolators import storage
from isolators.edits import Device, Edits
from isolators.errors import Invalid, step
from isolators.gpu.devices import CONTROL
from isolators.gpu.locate import MOUNT_POINT
from isolators.programs import SYSTEM_PATH


class _Process(Struct):
    env: list[str] | None = None


class _Root(Struct):
    path: str


class _Mount(Struct):
    destination: str


class _Device(Struct):
    path: str
    major: int = 0
    minor: int = 0


class _Resources(Struct):
    devices: list[Any] | None = None


class _Linux(Struct):
    devices: list[_Device] | None = None
    resources: _Resources | None = None


class _Spec(Struct):
    """The parts that are read or changed. All else is written back as it came."""

    process: _Process
    root: _Root
    linux: _Linux
    mounts: list[_Mount] | None = None
    hooks: dict[str, list[Any] | None] | None = None


def _part(parent: dict[str, Any], key: str, empty: Any) -> Any:
    parent[key] = parent.get(key) or empty
    return parent[key]


class Bundle:
    def __init__(self, folder: str, spec_path: str) -> None:
        self._path = spec_path
        with step("read the container's spec"), open(spec_path, "rb") as file:
            content = file.read()
        try:
            self._raw = json.loads(content)
            spec = msgspec.convert(self._raw, _Spec)
        except (ValueError, RecursionError) as error:
            raise Invalid(f"{spec_path} is not an OCI spec: {error}", "Have the engine write it.") from error
        self.rootfs = os.path.join(folder, spec.root.path)
        self.env = dict(entry.partition("=")[::2] for entry in spec.process.env or ())
        self.devices = {Device(node.path, node.major, node.minor) for node in spec.linux.devices or ()}
        self._mount_points = [os.path.normpath(mount.destination) for mount in spec.mounts or ()]

    @property
    def has_gpus_already(self) -> bool:
        """As it does from a CDI spec, from gpuexec's docker backend, or from an earlier pass through here."""
        nodes = {*self._mount_points, *(device.path for device in self.devices)}
        return MOUNT_POINT in self._mount_points and CONTROL in nodes

    def apply(self, edits: Edits) -> None:
        """Ours replace the engine's in the same place, such as the volume of a driver that is long gone."""
        raw, linux = self._raw, self._raw["linux"]
        # With no PATH of its own, the container would be left with only the driver's folder.
        env = edits.environment({"PATH": SYSTEM_PATH} | self.env)
        raw["process"]["env"] = [f"{name}={value}" for name, value in env.items()]
        taken = {mount.container_path for mount in edits.mounts}
        theirs = zip(self._mount_points, _part(raw, "mounts", []), strict=True)
        raw["mounts"] = [mount for point, mount in theirs if point not in taken]
        raw["mounts"] += [mount_spec(mount, False) for mount in edits.mounts]
        paths = {device.path for device in edits.devices}
        linux["devices"] = [node for node in _part(linux, "devices", []) if node["path"] not in paths]
        linux["devices"] += map(device_spec, edits.devices)
        _part(_part(linux, "resources", {}), "devices", []).extend(map(device_rule, edits.devices))

    def add_hook(self, stage: str, argv: list[str], env: list[str]) -> None:
        _part(_part(self._raw, "hooks", {}), stage, []).append({"path": argv[0], "args": argv, "env": env})

    def save(self) -> None:
        with step("write the container's spec"):
            # It holds the container's secrets, so it stays as private as it was.
            umask = os.umask(0o777 & ~stat.S_IMODE(os.stat(self._path).st_mode))
            try:
                storage.write_atomically(self._path, json.dumps(self._raw).encode())
            finally:
                os.umask(umask)
