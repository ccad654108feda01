"""Names the logs that a task of this host has: its streams, its processes' runs, and gpuexec's own."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from executor.handles.contract import Absent
from executor.handles.task.files import folder_beneath
from executor.state.history import LOG_FILE, LOGS_FOLDER, Summary

STREAMS = "stdout", "stderr"


class Log(NamedTuple):
    """One stream of one run, with its rotated files. `folders` leads to it from the task's folder."""

    folders: tuple[str, ...]
    name: str


EXECUTORS_LOG = Log((), LOG_FILE)


def log_of(stream: str, process: str | None = None, run: int = 0) -> Log:
    return Log(("sandbox", LOGS_FOLDER, process, str(run)) if process else (), stream)


def runs_with_logs(task: Summary, process: str) -> list[int]:
    """Returns the numbers of the runs of a process that have a folder of logs, in order."""
    with suppress(OSError, Absent), folder_beneath(task, ("sandbox", LOGS_FOLDER, process)) as folder:
        return sorted(int(name) for name in os.listdir(folder) if re.fullmatch(r"0|[1-9][0-9]{0,8}", name))
    return []
