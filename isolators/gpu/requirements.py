"""What an image (NVIDIA_REQUIRE_*) and a job need of the driver and of each GPU. No I/O."""

import operator
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from isolators.base.units import Size, version_key
from isolators.contract import Settings
from isolators.errors import Failure, Invalid, brief
from isolators.gpu.capabilities import is_legacy_image
from isolators.gpu.model import Gpu

DISABLE = "NVIDIA_DISABLE_REQUIRE"
_OVERRIDE = f"set {DISABLE}=1 in the job's environment to skip the image's check"
_MAX_LENGTH = 1 << 16
_SHOWN = 120
_COMPARE = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Needs(Settings, frozen=True, omit_defaults=True):
    """A job's `requires` table. Each key is a minimum, except `model`, which is a part of the GPU's name."""

    driver: str | None = None
    cuda: str | None = None
    compute_capability: str | None = None
    gpu_memory: Size | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        for version in (self.driver, self.cuda, self.compute_capability):
            if version is not None:
                version_key(version)


class Condition(NamedTuple):
    """One comparison in an image's requirements, such as `cuda>=12.4`."""

    key: str
    comparison: str
    value: str

    def holds(self, actual: Mapping[str, str]) -> bool:
        compare = _COMPARE[self.comparison]
        if self.key == "brand":
            return bool(compare(actual["brand"], self.value))
        return bool(compare(version_key(actual[self.key]), version_key(self.value)))


def _condition(text: str) -> Condition:
    match = re.fullmatch(r"(cuda|driver|arch|brand)(!=|<=|>=|=|<|>)([\w.]+)", text.lower())
    if not match:
        raise ValueError(f"{text[:_SHOWN]!r} is not a condition on cuda, driver, arch or brand")
    condition = Condition(*match.groups())
    if condition.key != "brand":
        version_key(condition.value)
    elif condition.comparison not in ("=", "!="):
        raise ValueError("a brand takes only = and !=")
    return condition


def parse_expression(text: str) -> list[list[Condition]]:
    """Returns an expression's choices. A space is OR, and a comma is AND, which binds tighter."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
    choices = ([_condition(part) for part in choice.split(",") if part] for choice in text.split())
    return [choice for choice in choices if choice]


def _expressions(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    if env.get(DISABLE, "").lower() not in ("", "0", "f", "false", "no", "off"):
        return
    for name, text in env.items():
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK"):
            yield name, text
    if is_legacy_image(env) and (match := re.match(r"[0-9]{1,3}(\.[0-9]{1,3})?", env["CUDA_VERSION"])):
        yield "CUDA_VERSION", f"cuda>={match[0]}"


class Host(Struct, frozen=True):
    """The driver and CUDA versions that requirements are checked against."""

    driver: str
    cuda: str
    compat_cuda: str | None = None
    """The CUDA version of the image's forward-compatible driver, where that would be used."""
    compat_refusal: str | None = None
    """Why the image's forward-compatible driver would not be used, if it has one."""


class Requirements:
    """Says why a GPU on this host does not meet the needs of a job and its image."""

    def __init__(self, needs: Needs, env: Mapping[str, str]) -> None:
        self._needs = needs
        self._expressions = []
        for name, text in _expressions(env):
            try:
                self._expressions.append((name, text, parse_expression(text)))
            except ValueError as error:
                raise Invalid(
                    brief(f"{name} is malformed: {error}"), f"Correct it, or {_OVERRIDE}."
                ) from error

    def unmet(self, host: Host, gpu: Gpu) -> Failure | None:
        """Says why the task cannot use this GPU, or returns None if it can."""
        actual = {
            "driver": host.driver,
            "cuda": host.cuda,
            "arch": gpu.compute_capability,
            "brand": gpu.brand,
        }
        for name, text, choices in self._expressions:
            if choices and not any(all(condition.holds(actual) for condition in c) for c in choices):
                shown = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
                return Failure(
                    f"the image needs {brief(name, _SHOWN)}={shown!r}, but this host has driver "
                    f"{host.driver}, CUDA {host.cuda}, brand {gpu.brand} and compute capability "
                    f"{gpu.compute_capability}",
                    f"Upgrade the driver, use an older image, or {_OVERRIDE}.",
                )
        if host.compat_refusal and (needed := self.newer_cuda_than(host.cuda)):
            return Failure(
                f"the image needs CUDA {needed} and driver {host.driver} has {host.cuda}; the image's compat "
                f"driver cannot stand in, because {host.compat_refusal}",
                f"Upgrade the driver, use an older image, or {_OVERRIDE}.",
            )
        if shortfall := next(self._shortfalls(host, gpu), None):
            return Failure(f"the job needs {shortfall}", "Use another host, or change the job's `requires`.")
        return None

    def newer_cuda_than(self, cuda: str) -> str | None:
        """Returns the CUDA version that the image asks for, if its major version is newer than `cuda`'s.

        Such an image lists older drivers only because its compat driver bridges them. Without that driver, a
        newer major version of CUDA finds no GPU."""
        conditions = (c for _, _, choices in self._expressions for choice in choices for c in choice)
        least = (c.value for c in conditions if c[:2] == ("cuda", ">="))
        return next((value for value in least if version_key(value)[:1] > version_key(cuda)[:1]), None)

    def _shortfalls(self, host: Host, gpu: Gpu) -> Iterator[str]:
        needs = self._needs
        for what, least, owner, actual in (
            ("driver", needs.driver, "this host", host.driver),
            ("CUDA", needs.cuda, "this host", host.compat_cuda or host.cuda),
            ("compute capability", needs.compute_capability, gpu, gpu.compute_capability),
        ):
            if least and version_key(actual) < version_key(least):
                yield f"{what} {least} or later, but {owner} has {actual}"
        if needs.gpu_memory and gpu.memory < needs.gpu_memory:
            yield f"{needs.gpu_memory} of GPU memory, but {gpu} has {gpu.memory >> 20} MiB"
        if needs.model and needs.model.lower() not in gpu.model.lower():
            yield f"the model {needs.model!r}, but {gpu} is {gpu.model!r}"
