"""Checks that a command can start. A runtime's own error would not say why, nor tell 126 from 127."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from executor.backends.launched import Process
from isolators.base import elf
from isolators.base.child import Message, Send, WatchedChild
from isolators.base.loop import Loop
from isolators.base.rootfs import Root
from isolators.edits import User
from isolators.errors import EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND, EXITS_OF_A_BAD_COMMAND, Failure, Invalid

_SHEBANG_BYTES = 256
_LOOK_SECONDS = 10.0


def _may_execute(found: os.stat_result, user: User) -> bool:
    if user.uid == 0:
        return stat.S_ISDIR(found.st_mode) or bool(found.st_mode & 0o111)
    is_member = found.st_gid in (user.gid, *user.groups)
    return bool(found.st_mode & (0o100 if found.st_uid == user.uid else 0o010 if is_member else 0o001))


def _may_run(root: Root, path: str, found: os.stat_result, user: User) -> bool:
    if not stat.S_ISREG(found.st_mode) or not _may_execute(found, user):
        return False
    folders = filter(
        None, (root.find(path[:end]) for end, letter in enumerate(path) if end and letter == "/")
    )
    return all(_may_execute(folder, user) for _, folder in folders)


def _is_on_noexec(root: Root, path: str) -> bool:
    with root.open(path) as fd:
        return bool(os.fstatvfs(fd).f_flag & os.ST_NOEXEC)


def _interpreter(root: Root, path: str) -> str | None:
    with root.open(path) as fd:
        if (start := os.pread(fd, _SHEBANG_BYTES, 0)).startswith(b"#!"):
            line = start[2:].partition(b"\n")[0].replace(b"\t", b" ")
            return os.fsdecode(line.strip(b" ").partition(b" ")[0].partition(b"\0")[0]) or None
        with suppress(elf.ElfError):
            return elf.read_elf(fd).interpreter
    return None


def check_command(root: Root, process: Process) -> None:
    """Raises Invalid if the command cannot start. `root` is the container's root, with its mounts in
    place."""
    name = process.argv[0]
    folders = [""] if "/" in name else process.env.get("PATH", "").split(":")
    paths = [os.path.join(process.cwd, folder, name) for folder in folders]
    if any(path.startswith(("/proc/", "/dev/fd/", "/dev/std")) for path in paths):
        # Links there depend on who follows them.
        return
    present = list[tuple[str, os.stat_result]]()
    for path in paths:
        # As a shell does, this passes over a folder that it may not enter.
        with suppress(PermissionError):
            present += filter(None, [root.find(path)])
    if not present:
        where = "" if "/" in name else f" on the task's PATH, {process.env.get('PATH')}"
        remedy = "Check its name, and that the image has it."
        if name == "nvidia-smi":
            remedy = "A task gets it with a GPU (--gpus 1) and the `utility` driver capability."
        elif " " in name:
            remedy = "Give each word apart, or use `sh -c`."
        raise Invalid(f"the command {name!r} was not found{where}", remedy, EXIT_NOT_FOUND)
    runnable = next((path for path, found in present if _may_run(root, path, found, process.user)), None)
    if runnable is None:
        raise Invalid(
            f"{present[0][0]} is not a program that user {process.user.uid} may run",
            "Check its mode, or name its interpreter.",
            EXIT_NOT_EXECUTABLE,
        )
    if _is_on_noexec(root, runnable) and len(present) == 1:
        remedy = "Put it elsewhere, or give a tmpfs the option `exec`."
        raise Invalid(f"{runnable} is on a filesystem that is mounted noexec", remedy, EXIT_NOT_EXECUTABLE)
    if (interpreter := _interpreter(root, runnable)) and not root.is_file(
        os.path.join(process.cwd, interpreter)
    ):
        remedy = "Save it with Unix line ends." if "\r" in interpreter else "Use an image that has it."
        raise Invalid(f"{runnable} needs {interpreter!r}, which the task lacks", remedy, EXIT_NOT_FOUND)


def ask_why(loop: Loop, init: int, process: Process, answer: Callable[[Failure | None], None]) -> None:
    """Finds out why the runtime could not start a command. `answer` gets None if the command is not to blame.

    A child process does the looking, because the container's files may be on a server that hangs."""

    def look(_: Send) -> None:
        with Root(f"/proc/{init}/root") as root:
            check_command(root, process)

    def finish(failure: Failure | None) -> None:
        answer(failure if failure and failure.exit_code in EXITS_OF_A_BAD_COMMAND else None)

    WatchedChild(loop, look, "check the command", Message, on_end=finish, limit=_LOOK_SECONDS)
