"""Records, in history/ID/written.json, which folders take a task's writes and what they held at first.

The launcher notes this before the task starts, so that whichever process cleans up can keep its files."""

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
"""The folder that keeps what an ended task wrote outside its sandbox, each file at its path in the task."""

# Files get their times from CLOCK_REALTIME_COARSE, which Python has no name for.
_FILES_CLOCK = 5


class Written(storage.Record):
    folders: dict[str, str]
    """Maps a path in the task to the folder that takes the writes below it. That of / takes all the rest."""
    fingerprint: int | None = None
    """The Tally's fingerprint of those folders and the sandbox, before the task started."""
    kept_folders: list[str] = []  # noqa: RUF012
    """Under Mesos, the sandbox's folder for the kept root, as each process that may clean up sees it."""
    has_unseen_logs: bool = False
    """The task's output goes only to its logs in the state folder, so its user has no other copy."""
    began: int = 0
    """When the record was written, in nanoseconds. A file that is newer than this is the task's own."""


def path_of(state_dir: str, task_id: str) -> str:
    return f"{History(state_dir).folder_of(task_id)}/written.json"


def read(state_dir: str, task_id: str) -> Written | None:
    return storage.read_record(path_of(state_dir, task_id), Written)


def tally_other_files(sandbox: str, others: Iterable[str], *, is_brief: bool = False) -> Tally:
    """Tallies a task's sandbox and the folders `others`, without its $GPUEXEC_OUTPUT and its logs."""
    tally = Tally(is_brief=is_brief).add(sandbox, (OUTPUT_FOLDER, LOGS_FOLDER))
    for folder in others:
        tally.add(folder)
    return tally


def note(request: TaskRequest, record: TaskRecord, folders: Mapping[str, str], *, shows_logs: bool) -> None:
    """Writes the record of a task that is about to start. With `shows_logs`, its user sees its output."""
    kept_folders = []
    if workspace := request.workspace:
        kept_folders = [
            f"{path}/{KEPT_FOLDER}"
            for path in (workspace.path, workspace.on_host, HOST_ROOT + workspace.on_host)
        ]
        # Another executor sees its own sandbox at the same path. A folder named for the task marks ours.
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
