"""Measures and removes the files that an ended task keeps in the state folder, and tells which have
copies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape, iglob

from msgspec.structs import replace

from executor.job.keys.program import OUTPUT_FOLDER
from executor.job.request import Kept
from executor.results import written
from executor.results.delivery import TaskOutput
from executor.results.folder import FolderTree
from executor.results.tally import Tally
from executor.results.tree import Node, walk
from executor.results.written import ROOT_FOLDER
from executor.state import records
from executor.state.history import LOGS_FOLDER, History, Summary
from isolators.base import storage

_SECOND = 10**9


class _Measured(storage.Record):
    kept: Kept
    has_lost_its_copy: bool = False


def measure(sandbox: str, root: str, fingerprint_at_start: int | None, *, is_brief: bool = False) -> Kept:
    """Returns the size of a task's sandbox and kept root, and whether the task has made files there.

    A file that cannot be read counts as one that the task made, so that it is never removed unasked."""
    output = Tally(is_brief=is_brief).add(f"{sandbox}/{OUTPUT_FOLDER}")
    rest = written.tally_other_files(sandbox, [root], is_brief=is_brief)
    logs = Tally(is_brief=is_brief).add(f"{sandbox}/{LOGS_FOLDER}")
    has_more = rest.fingerprint is None or rest.fingerprint not in (0, fingerprint_at_start)
    return Kept(
        size=output.size + rest.size + logs.size, has_output=output.fingerprint != 0, has_more=has_more
    )


def _is_copied(output: str, copy: str) -> bool:
    """Whether each file in `output` is still in `copy` with the same size and time, as `rsync` judges."""
    with FolderTree(output) as ours, FolderTree(copy) as theirs:
        way: list[Node] = [theirs.top]
        for node in walk(ours, ours.top):
            if (twin := theirs.child(way[node.depth - 1], node.name)) is None:
                return False
            way[node.depth :] = [twin]
            one, other = node.entry, twin.entry
            if node.is_file and (one.size != other.size or abs(one.modified - other.modified) >= _SECOND):
                return False
    return True


class Holdings:
    """The files that one ended task keeps in its folder of the history."""

    def __init__(self, state_dir: str, task: Summary) -> None:
        self.task, self._state_dir = task, state_dir
        self.folder = History(state_dir).folder_of(task.id)
        self._sandbox, self._path = f"{self.folder}/sandbox", f"{self.folder}/kept.json"
        self._output, self._root = f"{self._sandbox}/{OUTPUT_FOLDER}", f"{self.folder}/{ROOT_FOLDER}"

    def _has_logs(self) -> bool:
        patterns = "stdout*", "stderr*", f"sandbox/{LOGS_FOLDER}/*/*/*"
        paths = (path for each in patterns for path in iglob(f"{escape(self.folder)}/{each}"))
        with suppress(OSError):
            return any(os.lstat(path).st_size for path in paths)
        return True

    def _measure(self) -> _Measured:
        noted = written.read(self._state_dir, self.task.id)
        kept = measure(self._sandbox, self._root, noted.fingerprint if noted else 0)
        if noted is None and self.task.started is None and self.task.exit_code is not None:
            # The launch failed, so the sandbox has only the files that were sent to it.
            kept = replace(kept, has_more=False)
        elif noted and noted.has_unseen_logs and self._has_logs():
            kept = replace(kept, has_more=True)
        logs = Tally().add(self.folder, ("sandbox", ROOT_FOLDER))
        return self._stored(_Measured(replace(kept, size=kept.size + logs.size)))

    @contextmanager
    def _keeping_its_age(self) -> Iterator[None]:
        """Restores the folder's time after a change, because that time says when the task ended.

        An OSError in the block is ignored, since another process may remove the folder meanwhile."""
        times = None
        with suppress(OSError):
            times = os.stat(self.folder)
        with suppress(OSError):
            yield
            if times:
                os.utime(self.folder, ns=(times.st_atime_ns, times.st_mtime_ns))

    def _stored(self, measured: _Measured) -> _Measured:
        """Returns the measurement, and stores it once clean-up is over and no more files can arrive."""
        if not os.path.exists(records.folder_of(self._state_dir, self.task.id)):
            with self._keeping_its_age():
                storage.write_record(self._path, measured)
        return measured

    def _measured(self) -> _Measured:
        """Returns the stored measurement, or makes one. An ended task's files no longer change."""
        return storage.read_record(self._path, _Measured) or self._measure()

    @property
    def kept(self) -> Kept:
        return self._measured().kept

    def has_copy_of_output(self) -> bool:
        """Whether the results were copied to `--output`, and have not been moved or replaced there since."""
        measured, delivery = self._measured(), TaskOutput(self._state_dir, self.task.id).delivery()
        if measured.has_lost_its_copy or not (delivery and delivery.is_complete):
            return False
        with suppress(OSError):
            if not os.path.islink(self._output) and _is_copied(self._output, delivery.path):
                return True
        self._stored(replace(measured, has_lost_its_copy=True))
        return False

    @property
    def is_dispensable(self) -> bool:
        """Whether removing the task would lose nothing that its user has nowhere else."""
        kept = self.kept
        return not kept.has_more and (not kept.has_output or self.has_copy_of_output())

    def _remove(self, *paths: str) -> None:
        with self._keeping_its_age():
            for path in (*paths, self._path):
                storage.remove_tree(path)
                with suppress(OSError):
                    os.unlink(path)

    def _in_the_sandbox(self, *spared: str) -> list[str]:
        with suppress(OSError):
            return [f"{self._sandbox}/{name}" for name in os.listdir(self._sandbox) if name not in spared]
        return []

    def remove_output(self) -> None:
        self._remove(self._output)

    def remove_files(self) -> None:
        """Removes the task's sandbox and kept root. Its logs and its summary stay."""
        with self._keeping_its_age():
            TaskOutput(self._state_dir, self.task.id).give_up()
        self._remove(self._root, *self._in_the_sandbox(LOGS_FOLDER))

    def remove(self) -> None:
        """Removes the task. Its summary goes last, so a removal that is cut short leaves it listed."""
        self.remove_files()
        storage.remove_tree(self.folder)

    def forget(self) -> None:
        """Removes what `--rm` asks for: the task's logs and files, except for results that have no copy.

        The summary stays too, for whoever awaits the exit code."""
        delivery = TaskOutput(self._state_dir, self.task.id).delivery()
        paths = [f"{self.folder}/{n}" for n in os.listdir(self.folder) if n.startswith(("stdout", "stderr"))]
        if delivery and not delivery.is_complete:
            # The undelivered results may be links to the task's other files, so those stay too.
            paths.append(f"{self._sandbox}/{LOGS_FOLDER}")
        elif delivery or Tally().add(self._output).fingerprint == 0:
            paths += self._sandbox, self._root
        else:
            paths += self._in_the_sandbox(OUTPUT_FOLDER)
        self._remove(*paths)
