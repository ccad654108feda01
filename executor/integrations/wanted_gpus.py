"""Which GPUs a container's environment asks the wrapper for. No I/O."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from executor.config.wrapper import WrapperSettings
from isolators.errors import Invalid
from isolators.gpu.capabilities import is_legacy_image
from isolators.gpu.model import Gpu
from isolators.gpu.request import GpuRequest

_SWARM, _VISIBLE = "DOCKER_RESOURCE_", "NVIDIA_VISIBLE_DEVICES"
_CDI_KIND = re.compile(r"^(runtime\.)?nvidia\.com/gpu=")
_SHOWN = 100


class WantedGpus(Struct, frozen=True):
    """The GPUs that a container wants, and the variable that says so."""

    source: str
    names: Sequence[str] = ()
    count: int | None = None
    """How many GPUs are wanted, if there are no names. None means all, and 0 the driver alone."""

    def request(self, gpus: Sequence[Gpu]) -> GpuRequest:
        uuids = []
        for name in self.names:
            if len(found := [gpu for gpu in gpus if gpu.is_called(name) or gpu.has_uuid_like(name)]) != 1:
                raise Invalid(
                    f"{self.source} names {name[:_SHOWN]!r}, which is not one GPU of this host",
                    "`gpuexec gpus` lists them, and `gpuexec gpus --docker-config` does so for a swarm.",
                )
            uuids.append(found[0].uuid)
        return GpuRequest(len(set(uuids)), tuple(uuids)) if uuids else GpuRequest(self.count)


def _entries(value: str) -> list[str]:
    return [entry.strip() for entry in value.split(",") if entry.strip()]


def _from_swarm(env: Mapping[str, str]) -> WantedGpus | None:
    """Reads the GPUs that Docker Swarm has granted. Operators call the resource gpu, NVIDIA-GPU and more, so
    a GPU is also known by its UUID."""
    granted = {name: _entries(value) for name, value in env.items() if name.startswith(_SWARM)}
    names: dict[str, list[str]] = {}
    counted = None
    for variable, entries in granted.items():
        is_for_gpus = variable.upper().endswith(("GPU", "GPUS"))
        # A node that lists `gpu=4` has its tasks told how many they got, and not which.
        if is_for_gpus and len(entries) == 1 and re.fullmatch("[0-9]{1,4}", entries[0]):
            counted = WantedGpus(variable, count=int(entries[0]))
        elif entries and (is_for_gpus or entries[0].upper().startswith(("GPU-", "MIG-"))):
            names[variable] = entries
    if names:
        return WantedGpus(" with ".join(names), [name for entries in names.values() for name in entries])
    return counted


def wanted_by_variables(env: Mapping[str, str], settings: WrapperSettings) -> WantedGpus | None:
    """Returns what a container's variables ask for, as far as the settings let variables ask, or None."""
    if wanted := _from_swarm(env):
        return wanted if wanted.count != 0 else None
    value = env.get(_VISIBLE, "all" if is_legacy_image(env) else "")
    names = [_CDI_KIND.sub("", name) for name in _entries(value)]
    if (lowered := [name.lower() for name in names]) in ([], ["void"]):
        return None
    if lowered == ["none"]:
        return WantedGpus(_VISIBLE, count=0)
    if lowered == ["all"]:
        return WantedGpus(_VISIBLE) if settings.accept_all else None
    if not settings.accept_ids:
        raise Invalid(
            f"the container has {_VISIBLE}={env[_VISIBLE][:_SHOWN]!r}, which grants no GPU on this host",
            "Set wrapper.accept_ids = true in gpuexec's config, or set the variable to void.",
        )
    return WantedGpus(_VISIBLE, names)


def wanted_through_docker(env: Mapping[str, str], count: int | None) -> WantedGpus | None:
    """Returns what `docker run --gpus` asks for. No image can make that request, so no setting has to allow
    it."""
    wanted = (
        WantedGpus("--gpus", count=count)
        if count
        else wanted_by_variables(env, WrapperSettings(accept_ids=True, accept_all=True))
    )
    return replace(wanted, source="--gpus") if wanted and wanted.source == _VISIBLE else wanted
