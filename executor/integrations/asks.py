"""Which GPUs a container's environment asks the wrapper for. No I/O."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from executor.config.wrapper import WrapperSettings
from isolators.errors import Invalid
from isolators.gpu.allotment import matching
from isolators.gpu.model import Gpu
from isolators.gpu.request import GpuRequest

_SWARM, _VISIBLE = "DOCKER_RESOURCE_", "NVIDIA_VISIBLE_DEVICES"
_SHOWN = 100


class Ask(Struct, frozen=True):
    """The GPUs that a container wants, and the variable that says so."""

    source: str
    names: Sequence[str] = ()
    count: int | None = None
    """Where there are no names. None means all."""

    def request(self, gpus: Sequence[Gpu]) -> GpuRequest:
        uuids = []
        for name in self.names:
            if len(found := matching(name, gpus)) != 1:
                raise Invalid(
                    f"{self.source} names {name[:_SHOWN]!r}, which is not one GPU of this host",
                    "`gpuexec gpus` lists them, and `gpuexec gpus --docker-config` does so for a swarm.",
                )
            uuids.append(found[0].uuid)
        return GpuRequest(len(set(uuids)), tuple(uuids)) if uuids else GpuRequest(self.count)


def _entries(value: str) -> list[str]:
    return [entry.strip() for entry in value.split(",") if entry.strip()]


def _from_swarm(env: Mapping[str, str]) -> Ask | None:
    """Operators call the resource gpu, NVIDIA-GPU and more, so a GPU is known by its UUID."""
    granted = {name: _entries(value) for name, value in env.items() if name.startswith(_SWARM)}
    names: dict[str, list[str]] = {}
    counted = None
    for variable, entries in granted.items():
        is_for_gpus = variable.upper().endswith(("GPU", "GPUS"))
        # A node that lists `gpu=4` has its tasks told how many they got, and not which.
        if is_for_gpus and len(entries) == 1 and re.fullmatch("[0-9]{1,4}", entries[0]):
            counted = Ask(variable, count=int(entries[0]))
        elif entries and (is_for_gpus or entries[0].upper().startswith(("GPU-", "MIG-"))):
            names[variable] = entries
    if names:
        return Ask(" with ".join(names), [name for entries in names.values() for name in entries])
    return counted


def asked(env: Mapping[str, str], settings: WrapperSettings) -> Ask | None:
    if ask := _from_swarm(env):
        return ask if ask.count != 0 else None
    names = _entries(env.get(_VISIBLE, ""))
    if (lowered := [name.lower() for name in names]) in ([], ["void"], ["none"]):
        return None
    if lowered == ["all"]:
        return Ask(_VISIBLE) if settings.accept_all else None
    if not settings.accept_ids:
        raise Invalid(
            f"the container has {_VISIBLE}={env[_VISIBLE][:_SHOWN]!r}, which grants no GPU on this host",
            "Set wrapper.accept_ids = true in gpuexec's config, or set the variable to void.",
        )
    return Ask(_VISIBLE, names)
