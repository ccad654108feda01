"""Finds the programs that containers need: an OCI runtime, an init, its keeper, and a network's router.

A bundle brings its own copies. Those stand in for a configured path that only the host has, so that one
config serves both a host and a bundle.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from executor.config import RuntimeSettings
from isolators.base import elf, programs
from isolators.errors import Failure

BUNDLED = "libexec/gpuexec"
"""Where a bundle keeps its copies of these programs, below its Python's prefix."""
DEFAULT_RUNTIME, DEFAULT_INIT = "default-runtime", "default-init"

_RUNTIMES = ("crun", "runc")
_ROUTERS = ("pasta", "slirp4netns")
_INITS = ("catatonit", "tini-static", "docker-init")
_INIT_FOLDERS = ("/usr/libexec/podman", "/usr/libexec/catatonit", "/usr/libexec/docker")


def _installed(names: Sequence[str]) -> Iterator[str]:
    folders = [*programs.search_path(), *_INIT_FOLDERS]
    return filter(None, (programs.find_program(name, folders) for name in names))


def _candidates(chosen: str | None, default: str, usual: Sequence[str]) -> Iterator[str]:
    if chosen and os.path.isabs(chosen):
        yield from _installed([chosen])
    if bundled := programs.find_program(os.path.basename(chosen or default), [f"{sys.prefix}/{BUNDLED}"]):
        yield os.path.realpath(bundled)
    yield from _installed([chosen] if chosen else usual)


def _remedy(package: str, key: str) -> str:
    if os.path.isdir(folder := f"{sys.prefix}/{BUNDLED}"):
        held = ", ".join(sorted(set(os.listdir(folder)) - {DEFAULT_RUNTIME, DEFAULT_INIT}))
        return f"This bundle holds {held}. Name one as runtime.{key}, or build it again with this config."
    return f"Install one (`apt-get install {package}`), or name it in the config as runtime.{key}."


def find_runtime(settings: RuntimeSettings) -> str:
    if found := next(_candidates(settings.program, DEFAULT_RUNTIME, _RUNTIMES), None):
        return found
    raise Failure(
        f"no OCI runtime was found (looked for {settings.program or ' and '.join(_RUNTIMES)})",
        _remedy("crun", "program"),
    )


def _is_static(path: str) -> bool:
    with suppress(elf.ElfError), open(path, "rb") as file:
        return elf.read_elf(file.fileno()).interpreter is None
    return False


def find_init(settings: RuntimeSettings) -> str:
    if init := next(filter(_is_static, _candidates(settings.init, DEFAULT_INIT, _INITS)), None):
        return init
    raise Failure(
        f"no statically linked init was found (looked for {settings.init or ', '.join(_INITS)})",
        _remedy("catatonit", "init"),
    )


def find_loader() -> str:
    """Returns the path of the dynamic loader that this Python runs under."""
    with open("/proc/self/exe", "rb") as program:
        interpreter = elf.read_elf(program.fileno()).interpreter
    # The single-file executor starts the loader by name, and so has that as its program.
    return os.path.realpath(interpreter or "/proc/self/exe")


def find_router(name: str) -> str | None:
    return next(_candidates(name, name, ()), None)


def every_program() -> list[str]:
    """Returns each of the usual runtimes, inits and routers that this machine has."""
    return [*_installed((*_RUNTIMES, *_ROUTERS)), *filter(_is_static, _installed(_INITS))]
