"""A job: what to run. Files, flags and TaskInfo.data all become one."""

import math
import os
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from isolators.container import Settings
from isolators.edits import Mount
from isolators.gpu.request import GpuRequest
from isolators.gpu.requirements import Needs
from isolators.units import Duration, Size

VERSION = 1
_LEAST_MEMORY = Size(6 << 20)
_LEAST_CPUS, _MOST_CPUS = 0.01, 100_000
# The kernel's limit on one argument or variable.
_MAX_TEXT = (128 << 10) - 1

Command = str | tuple[str, ...]


def check_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(f"version {version} is unknown to this gpuexec, which reads version {VERSION}")


def is_local_image(reference: str) -> bool:
    return reference.startswith(("/", ".")) or reference.lower().endswith(".tar")


def argv_of(command: Command) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


class Volume:
    def __init__(self, host_path: str, container_path: str, read_only: bool) -> None:
        self.host_path = host_path
        self.container_path = container_path
        self.read_only = read_only

    @classmethod
    def parse(cls, value: object) -> "Volume":
        host, *rest = value.split(":") if isinstance(value, str) else [""]
        if not host or not rest or [mode.lower() for mode in rest[1:]] not in ([], ["ro"], ["rw"]):
            raise ValueError(f"{value!r} is not a volume; write HOST:PATH or HOST:PATH:ro")
        path = os.path.normpath("/" + rest[0].lstrip("/"))
        if not rest[0].startswith("/") or path == "/":
            raise ValueError(f"the volume {value!r} needs an absolute path in the task, other than /")
        return cls(host, path, rest[-1].lower() == "ro")

    def at(self, host_path: str) -> "Volume":
        return Volume(host_path, self.container_path, self.read_only)

    def mount(self) -> Mount:
        return Mount(self.container_path, self.host_path, self.read_only)

    def __str__(self) -> str:
        return f"{self.host_path}:{self.container_path}{':ro' if self.read_only else ''}"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Struct):
        value = [getattr(value, name) for name in value.__struct_fields__]
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str | Volume):
        yield str(value)


def _check_text(text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[:60]!a} is not UTF-8 text") from error
    if "\0" in text:
        raise ValueError(f"{text[:60]!r} holds a NUL character")
    if size > _MAX_TEXT:
        raise ValueError(f"{text[:60]!r}... is longer than the kernel's limit of 128 KiB")


class Job(Settings, frozen=True, omit_defaults=True):
    version: int = VERSION
    name: str | None = None
    image: str | None = None
    command: Command | None = None
    entrypoint: Command | None = None
    env: dict[str, str] = {}  # noqa: RUF012
    user: str | None = None
    workdir: str | None = None
    volumes: tuple[Volume, ...] = ()
    gpus: GpuRequest = GpuRequest()
    cpus: float | None = None
    memory: Size | None = None
    requires: Needs = Needs()
    imex_channels: tuple[int, ...] = ()
    kill_grace: Duration | None = None

    def __post_init__(self) -> None:
        check_version(self.version)
        for text in _texts(self):
            _check_text(text)
        if self.image is not None and not self.image.strip():
            raise ValueError("`image` is empty")
        if isinstance(self.command, str) and not self.command.strip():
            raise ValueError("`command` is empty")
        if any(not name or "=" in name for name in self.env):
            raise ValueError("a name in `env` is empty or holds `=`")
        if self.workdir is not None and not self.workdir.startswith("/"):
            raise ValueError(f"`workdir` must be an absolute path, not {self.workdir!r}")
        # As in Docker, zero means no limit.
        if self.cpus and not (math.isfinite(self.cpus) and _LEAST_CPUS <= self.cpus <= _MOST_CPUS):
            raise ValueError(f"`cpus` must be from {_LEAST_CPUS} to {_MOST_CPUS}, not {self.cpus}")
        if self.memory and self.memory < _LEAST_MEMORY:
            raise ValueError(f"`memory` is {self.memory}, under {_LEAST_MEMORY}; give a unit, as in 512m")
