"""Finds the files of a task's logs on this host. The task can write their folders, so no link is followed,
and only regular files are opened."""

import os
import re
import stat
from contextlib import suppress
from typing import NamedTuple

from executor.handles.contract import Absent
from executor.handles.task.files import folder_beneath
from executor.state.history import LOG_FILE, LOGS_FOLDER, Summary

STREAMS = "stdout", "stderr"


class Log(NamedTuple):
    """One stream of one run, with its rotated files."""

    folders: tuple[str, ...]
    name: str


EXECUTORS_LOG = Log((), LOG_FILE)


def log_of(stream: str, process: str | None = None, run: int = 0) -> Log:
    return Log(("sandbox", LOGS_FOLDER, process, str(run)) if process else (), stream)


def runs_with_logs(task: Summary, process: str) -> list[int]:
    with suppress(OSError, Absent), folder_beneath(task, ("sandbox", LOGS_FOLDER, process)) as folder:
        return sorted(int(name) for name in os.listdir(folder) if re.fullmatch(r"0|[1-9][0-9]{0,8}", name))
    return []


def open_part(folder: int, name: str, number: int) -> int | None:
    """A handle of the file that has been rotated so many times."""
    with suppress(FileNotFoundError):
        handle = os.open(f"{name}.{number}" if number else name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        if stat.S_ISREG(os.fstat(handle).st_mode):
            return handle
        os.close(handle)
    return None


def part_numbers(folder: int, name: str) -> list[int]:
    """Newest first, which is the way that a rotation moves them, so that none slips past. Each comes with
    its neighbours, to which a rotation may be moving it."""
    found = (re.fullmatch(rf"{re.escape(name)}\.([0-9]{{1,9}})", entry) for entry in os.listdir(folder))
    return sorted({0, 1, *(int(match[1]) + step for match in found if match for step in (-1, 0, 1))} - {-1})
