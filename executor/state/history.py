"""What `ps` and `logs` know of running and ended tasks: history/ID/summary.json.

The same folder holds the logs and the files of a task that has no Mesos sandbox; executor.results owns them.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from executor.job.owner import Owner
from executor.state.usage import Use
from isolators.base import storage
from isolators.errors import EXIT_USAGE, Invalid

LOGS_FOLDER = ".logs"
LOG_FILE = "gpuexec.log"
UNKILLABLE = "unkillable"
LOST = "lost"
"""The state of a task whose supervisor was killed, and in the ledger its cause too."""

_DAMAGED = "its record is damaged, as after a power cut"


class Summary(storage.Record):
    """What `gpuexec ps` shows of one task, while it runs and after it has ended."""

    id: str
    name: str | None
    mesos_task_id: str | None
    image: str | None
    folder: str
    """The folder on the host that holds stdout, stderr, the executor's log and sandbox/."""
    processes: list[str]
    ports: dict[str, int]
    created: float
    output_offsets: dict[str, int] = {}  # noqa: RUF012
    """Where the task's own output begins in files that the agent has written to."""
    state: str = "starting"
    gpus: list[str] = []  # noqa: RUF012
    ended: float | None = None
    exit_code: int | None = None
    cause: str | None = None
    message: str | None = None
    stamp: float | None = None
    """Orders tasks, as `created` would if the clock were never set back."""
    owner: Owner = Owner()
    started: float | None = None
    """When the task's container came up."""
    driver: str | None = None
    idle_since: float | None = None
    """Since when the task's GPUs have been idle. It is set only while the idle policy flags the task."""
    usage: Use | None = None
    """What the task has used in all. It is set when the task ends."""
    signal: str | None = None
    health: str | None = None
    published: list[str] = []  # noqa: RUF012
    labels: dict[str, str] = {}  # noqa: RUF012
    folder_is_the_sandbox: bool = False
    """Whether `folder` is itself the task's sandbox, as it is for a plain command under Mesos."""
    volumes_in_sandbox: list[str] = []  # noqa: RUF012
    """The relative paths of the sandbox's folders that had a volume mounted on them."""
    is_forgotten: bool = False
    """Whether the task loses its logs at its end, and is then listed only while it has unfetched results."""
    sandbox_path: str | None = None
    """Where the task saw its sandbox, which tells where its absolute links lead."""
    failed_process: str | None = None
    """The process whose end failed the task."""


class History:
    """Saves and finds the summaries in one state folder."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._folder, self._live = f"{state_dir}/history", f"{state_dir}/tasks"

    def folder_of(self, task_id: str) -> str:
        return f"{self._folder}/{task_id}"

    def ids(self) -> list[str]:
        return storage.list_folder(self._folder)

    def save(self, summary: Summary) -> None:
        # A full disk must not cost the task its clean-up or its last update.
        with suppress(OSError):
            storage.write_record(f"{storage.make_folder(self.folder_of(summary.id))}/summary.json", summary)

    def mark_unkillable(self, task_id: str) -> None:
        """Marks a task as unkillable. The mark is among its live files, so it goes when the task does."""
        os.close(os.open(f"{self._live}/{task_id}/{UNKILLABLE}", os.O_CREAT | os.O_WRONLY, 0o600))

    def is_unkillable(self, task_id: str) -> bool:
        return os.path.exists(f"{self._live}/{task_id}/{UNKILLABLE}")

    def get(self, task_id: str) -> Summary | None:
        if (summary := self._read(task_id)) and self.is_unkillable(task_id):
            summary.state, summary.ended = UNKILLABLE, None
        return summary

    def _stored(self, task_id: str) -> Summary | None:
        """Reads a task's summary.

        If that is torn or absent and the task has files, one is made up, so that the files can be reached."""
        folder = self.folder_of(task_id)
        with suppress(OSError):
            if summary := storage.read_record(f"{folder}/summary.json", Summary):
                return summary
        for name in ("summary.json", "sandbox"):
            with suppress(OSError):
                created = os.lstat(f"{folder}/{name}").st_mtime
                return Summary(task_id, None, None, None, folder, [], {}, created, message=_DAMAGED)
        return None

    def _read(self, task_id: str) -> Summary | None:
        # The live folder is looked for before and after the read, because the task may end or begin.
        is_live = os.path.exists(f"{self._live}/{task_id}")
        summary = self._stored(task_id)
        if summary and summary.ended is None and not (is_live or os.path.exists(f"{self._live}/{task_id}")):
            summary.state, summary.ended = LOST, summary.created
            summary.message = summary.message or "its end could not be recorded, as when the disk is full"
        return summary

    def all(self) -> list[Summary]:
        """Returns every task's summary, newest first."""
        return sorted(
            filter(None, map(self.get, self.ids())),
            key=lambda s: -(s.stamp or s.created),
        )

    def find(self, name: str) -> Summary:
        """Finds a task by its id, name, Mesos id or the start of its id.

        Of several tasks with one name, the running task is chosen, or else the newest."""
        tasks = self.all()
        found = [t for t in tasks if name in (t.id, t.name, t.mesos_task_id)]
        matches = found or [t for t in tasks if name and t.id.startswith(name)]
        rivals = [t for t in found if t.ended is None] if found else matches
        if not matches or len(rivals) > 1:
            problem = f"{name!r} fits several tasks" if matches else f"this host has no task {name!r}"
            raise Invalid(
                problem, "`gpuexec ps --all` lists their ids, and with --jobs your jobs.", EXIT_USAGE
            )
        return (rivals or matches)[0]

    def close(self, task_id: str, note_loss: Callable[[Summary], None]) -> Summary | None:
        """Closes the history of a task that is gone, and calls `note_loss` if its end is not recorded."""
        if (summary := self._read(task_id)) is None:
            storage.remove_tree(self.folder_of(task_id))
            return None
        storage.remove_unfinished(f"{self.folder_of(task_id)}/summary.json")
        if summary.ended is None:
            note_loss(summary)
        # The folder's time puts ended tasks in order, with no need to read their summaries.
        with suppress(OSError):
            os.utime(self.folder_of(task_id), (storage.next_stamp(self._state_dir),) * 2)
        return summary
