"""Drives crun or runc. Neither stays resident: the container's init becomes the supervisor's child."""

import json
import logging
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from executor.config import RuntimeSettings
from executor.runtimes.container import runtime_errors
from executor.runtimes.spec import HostFeatures, container_spec
from isolators import elf, linux, programs
from isolators.cgroups import TaskCgroups
from isolators.edits import Edits
from isolators.errors import ASK_DOCTOR, Failure, step

log = logging.getLogger("gpuexec")

_RUNTIMES = ("crun", "runc")
_INITS = ("catatonit", "tini-static", "docker-init")
_INIT_FOLDERS = ("/usr/libexec/podman", "/usr/libexec/catatonit", "/usr/libexec/docker")
_PATIENCE = 120.0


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


class OciRuntime:
    def __init__(self, settings: RuntimeSettings, bundle: str, container_id: str) -> None:
        self._bundle, self._id, self.init = bundle, container_id, find_init(settings)
        # With its state in the bundle, removing the bundle and the cgroups is all of `delete`.
        self.command = [find_runtime(settings), "--root", f"{bundle}/runtime", "--log-format", "json"]

    def _call(self, verb: str, *arguments: str, stdio: Sequence[int] | None = None) -> None:
        log_path = f"{self._bundle}/runtime.log"
        result = programs.run(
            [*self.command, "--log", log_path, verb, *arguments, self._id], _PATIENCE, stdio
        )
        if result.status != 0:
            name = os.path.basename(self.command[0])
            raise Failure(
                f"{name} cannot {verb} the container: {runtime_errors(log_path) or result}", ASK_DOCTOR
            )

    def start(self, root: str, edits: Edits, cgroups: TaskCgroups, lifeline: int) -> int:
        """Returns the init's PID. The caller is in a private mount namespace."""
        with step("make the task's cgroups"):
            visible = cgroups.expose()
        host = HostFeatures(
            self.init, cgroups.runtime_path, visible, cgroups.accounts_swap(), linux.kernel_at_least(5, 12)
        )
        with open(f"{self._bundle}/config.json", "w") as file:
            file.write(json.dumps(container_spec(root, edits, host)))
        log.info("starting container %s with %s", self._id, self.command[0])
        os.umask(0o022)
        stdio = subprocess.DEVNULL, lifeline, subprocess.DEVNULL
        self._call("create", "--bundle", self._bundle, "--pid-file", f"{self._bundle}/pid", stdio=stdio)
        self._call("start")
        with open(f"{self._bundle}/pid") as file:
            return int(file.read())
