"""Another engine's OCI bundle: reads what the isolators need, and writes their edits into it."""

import json
import os
import stat
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct

from executor.backends.oci.spec import DOCKER_LIFELINE, device_rule, device_spec, mount_spec
from executor.integrations.installation import HOOKS_MODULE
from executor.integrations.runtime_call import DOCKER_HOOK
from isolators.base import storage
from isolators.base.programs import SYSTEM_PATH
from isolators.edits import Device, Edits, Mount
from isolators.errors import Invalid, step
from isolators.gpu.devices import is_gpu


class _Capabilities(Struct):
    bounding: list[str] | None = None


class _Process(Struct):
    env: list[str] | None = None
    capabilities: _Capabilities | None = None


class _Root(Struct):
    path: str


class _Mount(Struct):
    destination: str
    source: str = ""


class _Device(Struct):
    path: str
    major: int = 0
    minor: int = 0


class _Rule(Struct):
    allow: bool = False
    type: str | None = None


class _Resources(Struct):
    devices: list[_Rule] | None = None


class _Hook(Struct):
    path: str = ""
    args: list[str] | None = None


class _Linux(Struct):
    devices: list[_Device] | None = None
    resources: _Resources | None = None


class _Spec(Struct):
    """The parts of an OCI spec that are read or changed. All else is written back as it came."""

    process: _Process
    root: _Root
    linux: _Linux
    mounts: list[_Mount] | None = None
    hooks: dict[str, list[_Hook] | None] | None = None


def _part(parent: dict[str, Any], key: str, empty: Any) -> Any:
    parent[key] = parent.get(key) or empty
    return parent[key]


class OciBundle:
    """The folder that an engine hands its runtime, with the container's spec open for editing."""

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
        self.mounts = [
            Mount(mount.destination, mount.source if "/" in mount.source else None)
            for mount in spec.mounts or ()
        ]
        hooks = [hook for stage in (spec.hooks or {}).values() for hook in stage or ()]
        self.docker_hook = next((h.path for h in hooks if os.path.basename(h.path) == DOCKER_HOOK), None)
        """The path of the hook that Docker adds for `--gpus`, if the spec has that hook."""
        held = spec.process.capabilities.bounding if spec.process.capabilities else None
        self.is_admin = "CAP_SYS_ADMIN" in (held or ())
        self.is_served = DOCKER_LIFELINE in self._mount_points or any(
            HOOKS_MODULE in (hook.args or ()) for hook in hooks
        )
        """Whether gpuexec has seen to the container's GPUs already: through its docker backend, its CDI spec,
        or an earlier pass through the wrapper."""
        rules = spec.linux.resources.devices if spec.linux.resources else None
        self.is_privileged = any(rule.allow and (rule.type or "a") == "a" for rule in rules or ())

    @property
    def has_gpu_nodes(self) -> bool:
        """Whether the engine has been asked for a GPU's node, by name or through another vendor's CDI spec. A
        privileged container has every node unasked."""
        return not self.is_privileged and any(map(is_gpu, self.devices))

    def refuse_other_gpus(self, granted: Collection[Device]) -> None:
        """Refuses a container that also asks for GPU nodes outside its grant, since another task may hold
        those. A privileged container is let through, because nothing can keep it from any GPU."""
        others = sorted(device.path for device in self.devices - set(granted) if is_gpu(device))
        if others and not self.is_privileged:
            raise Invalid(
                f"the container also asks for {others[0]}, which is not among the GPUs that it was granted",
                "Remove that device; the granted GPUs' nodes are added for it.",
            )

    def apply(self, edits: Edits) -> None:
        """Writes the edits into the spec. They replace the engine's mounts and devices at the same paths,
        such as the volume of a driver that is long gone."""
        raw, linux = self._raw, self._raw["linux"]
        # With no PATH of its own, the container would be left with only the driver's folder.
        env = edits.environment({"PATH": SYSTEM_PATH} | self.env)
        raw["process"]["env"] = [f"{name}={value}" for name, value in env.items()]
        taken = {mount.container_path for mount in edits.mounts}
        theirs = zip(self._mount_points, _part(raw, "mounts", []), strict=True)
        raw["mounts"] = [mount for point, mount in theirs if point not in taken]
        raw["mounts"] += [mount_spec(mount) for mount in edits.mounts]
        paths = {device.path for device in edits.devices}
        linux["devices"] = [node for node in _part(linux, "devices", []) if node["path"] not in paths]
        linux["devices"] += map(device_spec, edits.devices)
        _part(_part(linux, "resources", {}), "devices", []).extend(map(device_rule, edits.devices))

    def add_hook(self, stage: str, argv: list[str], env: list[str]) -> None:
        _part(_part(self._raw, "hooks", {}), stage, []).append({"path": argv[0], "args": argv, "env": env})

    def remove_docker_hook(self) -> None:
        for stage in filter(None, self._raw["hooks"].values()):
            stage[:] = [hook for hook in stage if hook.get("path") != self.docker_hook]

    def save(self) -> None:
        with step("write the container's spec"):
            # The spec holds the container's secrets, so it stays as private as it was.
            umask = os.umask(0o777 & ~stat.S_IMODE(os.stat(self._path).st_mode))
            try:
                storage.write_atomically(self._path, json.dumps(self._raw).encode())
            finally:
                os.umask(umask)
