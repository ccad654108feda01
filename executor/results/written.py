"""Where a task's writes go, and what was there before it began: history/ID/written.json.

The launcher notes this before the task starts, so that whichever process cleans up can keep its files.
"""

import os
import time
from collections.abc import Iterable, Mapping

from executor.job.keys.program import OUTPUT_FOLDER
from executor.job.request import KEPT_FOLDER, TaskRequest
from executor.results.tally import Tally
from executor.state.history import LOGS_FOLDER, History
from executor.state.records import TaskRecord
from isolators.base import storage
from isolators.base.host_view import HOST_ROOT

ROOT_FOLDER = "root"
"""What an ended task wrote outside its sandbox, each file at the path where the task had it."""

# Files get their times from CLOCK_REALTIME_COARSE, which Python has no name for.
_FILES_CLOCK = 5


class Written(storage.Record):
    folders: dict[str, str]
    """By their paths in the task. The one for / takes what is written anywhere else."""
    fingerprint: int | None = None
    """Of those and the sandbox, as the task found them."""
    kept_folders: list[str] = []  # noqa: RUF012
    """The paths, in each mount namespace that may clean up, of the Mesos sandbox's folder for its root."""
    has_unseen_logs: bool = False
    began: int = 0
    """When this was noted, in nanoseconds."""


def path_of(state_dir: str, task_id: str) -> str:
    return f"{History(state_dir).folder_of(task_id)}/written.json"


def read(state_dir: str, task_id: str) -> Written | None:
    return storage.read_record(path_of(state_dir, task_id), Written)


def tally_other_files(sandbox: str, others: Iterable[str], *, is_brief: bool = False) -> Tally:
    """All of a task's files but its $GPUEXEC_OUTPUT and its logs."""
    tally = Tally(is_brief=is_brief).add(sandbox, (OUTPUT_FOLDER, LOGS_FOLDER))
    for folder in others:
        tally.add(folder)
    return tally


def note(request: TaskRequest, record: TaskRecord, folders: Mapping[str, str], *, shows_logs: bool) -> None:
    kept_folders = []
    if workspace := request.workspace:
        kept_folders = [
            f"{path}/{KEPT_FOLDER}"
            for path in (workspace.path, workspace.on_host, HOST_ROOT + workspace.on_host)
        ]
        # Another executor has its own sandbox at the same path, so the folder bears the task's id.
        storage.make_folder(os.path.dirname(kept_folders[0]))
        storage.make_folder(f"{storage.make_folder(kept_folders[0])}/{record.id}")
    fingerprint = tally_other_files(record.sandbox, folders.values()).fingerprint
    written = Written(
        dict(folders),
        fingerprint,
        kept_folders,
        not (shows_logs or workspace),
        time.clock_gettime_ns(_FILES_CLOCK),
    )
    storage.write_record(path_of(request.state_dir, record.id), written)
