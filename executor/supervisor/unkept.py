"""What is not kept of ended tasks: files in the default working folder, and old results past the limit."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from executor.backends.launched import Launched
from executor.job.parts import OUTPUT_FOLDER
from executor.job.request import TaskRequest
from executor.state.history import History
from executor.supervisor.disk_use import in_folders
from isolators.base import log, storage
from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.base.units import Size
from isolators.errors import Failure

# Files get their times from this clock, which Python has no name for.
_CLOCK_REALTIME_COARSE = 5
_MOST_LOOKS, _MOST_NAMED = 2000, 3
_SYSTEM_FOLDERS = (
    "bin",
    "dev",
    "etc",
    "home",
    "lib",
    "lib64",
    "mnt",
    "opt",
    "root",
    "run",
    "sbin",
    "tmp",
    "usr",
    "var",
)


def _files_in(root: Root, top: str, passed_over: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    """Each entry's path below `top`, and when it was last changed; zero for what is not a file."""
    folders = [""]
    for folder in folders:
        with (
            root.locate(f"{top}/{folder}") as at,
            os.scandir(f"/proc/self/fd/{at.folder_fd}/{at.name}") as entries,
        ):
            for entry in entries:
                path = folder + entry.name
                is_wanted = not (entry.name.startswith((".", "__pycache__")) or path in passed_over)
                if is_wanted and entry.is_dir(follow_symlinks=False):
                    folders.append(f"{path}/")
                is_file = is_wanted and entry.is_file(follow_symlinks=False)
                yield path, entry.stat(follow_symlinks=False).st_ctime_ns if is_file else 0


class UnkeptFiles:
    """Made just before the task's first process starts. It looks at few files, since the loop waits."""

    def __init__(self, request: TaskRequest, launched: Launched, sandbox: str) -> None:
        self._began, self._cwd = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE), launched.process["cwd"]
        self._where: tuple[str, str, tuple[str, ...]] | None = None
        seen = request.sandbox_path
        if request.job.workdir or not request.has_output:
            return
        if seen and is_within(self._cwd, seen):
            # A Mesos sandbox is kept whole.
            if request.workspace is None:
                inside = self._cwd.removeprefix(seen)
                self._where = sandbox, inside, () if inside else (OUTPUT_FOLDER,)
        elif request.has_image and launched.written:
            self._where = launched.written[0], self._cwd, _SYSTEM_FOLDERS if self._cwd == "/" else ()

    def warn(self) -> None:
        if self._where is None:
            return
        new: list[str] = []
        with suppress(OSError), Root(self._where[0]) as root:
            files = islice(_files_in(root, *self._where[1:]), _MOST_LOOKS)
            new += (path for path, changed in files if changed >= self._began)
        if new:
            more = f" and {len(new) - _MOST_NAMED} more" if len(new) > _MOST_NAMED else ""
            log.warning(
                "what the task wrote in %s is discarded: %s%s. Write results to $GPUEXEC_OUTPUT.",
                *(self._cwd, ", ".join(sorted(new)[:_MOST_NAMED]), more),
            )


def _size_of_output(history: History, task_id: str) -> int:
    """It is measured once, since an ended task's no longer changes."""
    if not (noted := storage.read_text(path := f"{history.folder_of(task_id)}/output-size")).isdecimal():
        with suppress(OSError, Failure):
            storage.write_atomically(path, (noted := str(in_folders([history.output_of(task_id)]))).encode())
    return int(noted) if noted.isdecimal() else 0


def limit_outputs(history: History, newest: str, live: Collection[str], limit: Size) -> None:
    """Removes the oldest tasks' $GPUEXEC_OUTPUT until the rest is within the limit. `newest` keeps its."""
    if (total := _size_of_output(history, newest)) > limit:
        log.warning(
            "the task's output is %s, over history_output (%s), so it stays only until another task "
            "has any: `gpuexec cp %s:output DIR` fetches it",
            *(Size(total), limit, newest),
        )
    for task in history.all():
        if task.id != newest and task.id not in live and os.path.isdir(folder := history.output_of(task.id)):
            total += _size_of_output(history, task.id)
            if total > limit:
                log.warning(
                    "the output of task %s is removed, to keep within history_output (%s)", task.id, limit
                )
                storage.remove_tree(folder)
