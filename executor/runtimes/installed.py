"""Finds the two programs that every container needs: an OCI runtime and an init."""

from contextlib import suppress

from executor.config import RuntimeSettings
from isolators import elf, programs
from isolators.errors import Failure

_RUNTIMES = ("crun", "runc")
_INITS = ("catatonit", "tini-static", "docker-init")
_INIT_FOLDERS = ("/usr/libexec/podman", "/usr/libexec/catatonit", "/usr/libexec/docker")


def find_runtime(settings: RuntimeSettings) -> str:
    names = [settings.program] if settings.program else _RUNTIMES
    if found := next(filter(None, map(programs.find_program, names)), None):
        return found
    raise Failure(
        f"no OCI runtime was found (looked for {' and '.join(names)})",
        "Install one (`apt-get install crun`), or name it in the config as runtime.program.",
    )


def _is_static(path: str) -> bool:
    with suppress(elf.ElfError), open(path, "rb") as file:
        return elf.read_elf(file.fileno()).interpreter is None
    return False


def find_init(settings: RuntimeSettings) -> str:
    names = [settings.init] if settings.init else _INITS
    found = (programs.find_program(name, [*programs.search_path(), *_INIT_FOLDERS]) for name in names)
    if init := next(filter(_is_static, filter(None, found)), None):
        return init
    raise Failure(
        f"no statically linked init was found (looked for {', '.join(names)})",
        "Install one (`apt-get install catatonit`), or name it in the config as runtime.init.",
    )
