"""Drives crun or runc. Neither stays resident: the container's init becomes the supervisor's child."""

import json
import logging
import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from executor.config import RuntimeSettings
from executor.runtimes.command import check_command
from executor.runtimes.spec import HostFeatures, Process, container_spec
from isolators import elf, linux, programs
from isolators.cgroups import TaskCgroups
from isolators.edits import Edits
from isolators.errors import ASK_DOCTOR, Failure, step
from isolators.rootfs import Root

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
    def __init__(self, program: str, init: str, bundle: str, container_id: str) -> None:
        self._program, self._init, self._bundle, self._id = program, init, bundle, container_id

    @classmethod
    def find(cls, settings: RuntimeSettings, bundle: str, container_id: str) -> "OciRuntime":
        return cls(find_runtime(settings), find_init(settings), bundle, container_id)

    def _errors(self) -> str:
        lines = []
        with suppress(OSError), open(f"{self._bundle}/runtime.log", errors="replace") as file:
            for line in file:
                with suppress(ValueError, KeyError):
                    lines.append(json.loads(line)["msg"].strip())
        return "; ".join(lines[-3:])

    def _call(self, verb: str, *arguments: str, stdio: Sequence[int] | None = None) -> None:
        # With its state in the bundle, removing the bundle and the cgroups is all of `delete`.
        common = "--root", f"{self._bundle}/runtime", "--log", f"{self._bundle}/runtime.log"
        argv = [self._program, *common, "--log-format", "json", verb, *arguments, self._id]
        result = programs.run(argv, _PATIENCE, stdio)
        if result.status != 0:
            raise Failure(
                f"{os.path.basename(self._program)} cannot {verb} the container: {self._errors() or result}",
                ASK_DOCTOR,
            )

    def create(
        self, root: str, process: Process, edits: Edits, cgroups: TaskCgroups, stdio: Sequence[int]
    ) -> int:
        """Returns the init's PID. The caller is in a private mount namespace."""
        with step("make the task's cgroups"):
            visible = cgroups.expose()
        host = HostFeatures(
            self._init, cgroups.runtime_path, visible, cgroups.accounts_swap(), linux.kernel_at_least(5, 12)
        )
        with open(f"{self._bundle}/config.json", "w") as file:
            file.write(json.dumps(container_spec(root, process, edits, host)))
        owners = {fd: os.fstat(fd) for fd in stdio}
        log.info("starting container %s with %s", self._id, self._program)
        os.umask(0o022)
        try:
            self._call("create", "--bundle", self._bundle, "--pid-file", f"{self._bundle}/pid", stdio=stdio)
        finally:
            # The runtime gives these to the task's user, who must not be left owning the caller's terminal.
            for fd, before in owners.items():
                if stat.S_ISCHR(before.st_mode) and os.fstat(fd).st_uid != before.st_uid:
                    os.fchown(fd, before.st_uid, before.st_gid)
        with open(f"{self._bundle}/pid") as file:
            pid = int(file.read())
        with Root(f"/proc/{pid}/root") as mounted:
            check_command(mounted, process)
        return pid

    def start(self) -> None:
        self._call("start")
