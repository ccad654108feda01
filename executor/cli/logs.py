"""`gpuexec logs`: what a task has printed."""

import argparse
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from executor import cleanup
from executor.config import state_folder
from executor.job.parts import is_job_reference
from executor.state import records
from executor.state.history import LOG_FILE, LOGS_FOLDER, History, Summary
from executor.supervisor.logs import open_beneath
from isolators.base import linux
from isolators.base.child import wait_readable
from isolators.errors import EXIT_USAGE, Failure, Invalid, printable

_CHUNK = 1 << 16
# Writes wake a follower at once. This is for the task's end, and for files in new folders.
_LOOK_SECONDS = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="ID", help="a task of this host, a submitted job, or JOB.INSTANCE")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    parser.add_argument("-p", "--process", metavar="NAME", help="only this process's")
    parser.add_argument("--executor", action="store_true", help="show gpuexec's own log instead")


class _Log(NamedTuple):
    folders: tuple[str, ...]
    name: str


def _names(top: int, folders: tuple[str, ...]) -> list[str]:
    with suppress(OSError):
        fd = open_beneath(top, folders)
        try:
            return os.listdir(fd)
        finally:
            os.close(fd)
    return []


def _logs(top: int, task: Summary, args: argparse.Namespace) -> Iterator[_Log]:
    if args.executor:
        yield _Log((), LOG_FILE)
    elif not task.processes:
        yield from (_Log((), name) for name in ("stdout", "stderr"))
    for process in [] if args.executor else [args.process] if args.process else task.processes:
        folders = "sandbox", LOGS_FOLDER, process
        for run in sorted(filter(str.isdecimal, _names(top, folders)), key=int):
            yield from (_Log((*folders, run), name) for name in ("stdout", "stderr"))


class _Reader:
    """Reads a task's log files.

    The task can write these folders, so no link is followed and only regular files are read.
    """

    def __init__(self, top: int, skip: dict[str, int]) -> None:
        self._top, self._skip = top, skip
        self._offsets: dict[tuple[_Log, int], int] = {}
        self._last: tuple[str, ...] = ()
        self.changes = linux.watch_folder(f"/proc/self/fd/{top}", writes=True)

    def show(self, log: _Log) -> None:
        prefix = f"{log.name}."
        backups = [
            n for n in _names(self._top, log.folders) if n.startswith(prefix) and n[len(prefix) :].isdecimal()
        ]
        for name in [*sorted(backups, key=lambda n: -int(n[len(prefix) :])), log.name]:
            with suppress(FileNotFoundError, NotADirectoryError):
                folder = open_beneath(self._top, log.folders)
                try:
                    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
                finally:
                    os.close(folder)
                try:
                    self._copy(log, handle)
                finally:
                    os.close(handle)

    def _copy(self, log: _Log, handle: int) -> None:
        if not stat.S_ISREG((found := os.fstat(handle)).st_mode):
            return
        # Rotation renames a file, so it is known by its inode; a shorter one has had its number reused.
        key = log, found.st_ino
        offset = self._offsets.get(key, 0 if log.folders else self._skip.get(log.name, 0))
        out = sys.stderr.buffer if log.name == "stderr" else sys.stdout.buffer
        with open(f"/proc/self/fd/{handle}", "rb") as file:
            file.seek(offset if offset <= found.st_size else 0)
            while data := file.read(_CHUNK):
                if log.folders != self._last:
                    self._last = log.folders
                    print(
                        printable(f"==> {log.folders[-2]}, run {log.folders[-1]}"),
                        file=sys.stderr,
                        flush=True,
                    )
                out.write(data)
                out.flush()
            self._offsets[key] = file.tell()


def main(args: argparse.Namespace) -> int:
    if is_job_reference(args.task):
        from executor.cli.jobs import show_logs

        return show_logs(args)
    cleanup.sweep(state_dir := state_folder())
    task = History(state_dir).find(args.task)
    if args.process and args.process not in task.processes:
        raise Invalid(
            f"the task has no process {args.process!r}",
            f"It has: {', '.join(task.processes) or 'none'}.",
            EXIT_USAGE,
        )
    if not os.path.isdir(task.folder):
        raise Failure(
            f"the task's sandbox {task.folder} is gone", "The agent's --gc_delay says how long it keeps one."
        )
    top = os.open(task.folder, os.O_RDONLY)
    reader = _Reader(top, task.output_offsets)
    while True:
        is_over = not args.follow or task.id not in records.live_ids(state_dir)
        for log in _logs(top, task, args):
            reader.show(log)
        if is_over:
            return 0
        if wait_readable(reader.changes, _LOOK_SECONDS):
            os.read(reader.changes, _CHUNK)
        else:
            cleanup.sweep(state_dir)
