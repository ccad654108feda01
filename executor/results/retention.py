"""Decides which ended tasks of this host gpuexec may remove by itself."""

import os
from collections.abc import Iterator
from contextlib import suppress

from executor.results.holdings import Holdings
from executor.state import records
from executor.state.history import History
from isolators.base import log
from isolators.base.units import Size


def _oldest_first(state_dir: str, spared: int = 0) -> Iterator[Holdings]:
    """Yields the ended tasks in the order of their ends, leaving out the newest `spared`."""
    history = History(state_dir)
    # A task's live folder is made before its history. In this order, a new task cannot pass for an ended one.
    ended = set(history.ids()) - set(records.live_ids(state_dir))
    ends = {}
    for task_id in ended if len(ended) > spared else ():
        with suppress(FileNotFoundError):
            ends[task_id] = os.path.getmtime(history.folder_of(task_id))
    for task_id in sorted(ends, key=ends.__getitem__)[: max(len(ends) - spared, 0)]:
        if task := history.get(task_id):
            yield Holdings(state_dir, task)


def ended_tasks(state_dir: str) -> list[Holdings]:
    return list(_oldest_first(state_dir))


def forget_old_tasks(state_dir: str, keep: int) -> None:
    """Removes all but the newest `keep` ended tasks, except those with files that have no other copy."""
    for holdings in _oldest_first(state_dir, keep):
        if holdings.is_dispensable:
            holdings.remove()


def keep_within(state_dir: str, limit: Size, newest: str) -> None:
    """Removes ended tasks' files until they fit in `limit`, the operator's `history_output`.

    Results that have a copy go first, and then the oldest tasks' files. Those of the task `newest` that have
    no copy always stay."""
    tasks = [each for each in _oldest_first(state_dir) if each.kept.has_output or each.kept.has_more]
    excess = sum(each.kept.size for each in tasks) - limit
    for each in tasks:
        if excess > 0 and each.has_copy_of_output():
            excess -= each.kept.size
            each.remove_output()
            excess += each.kept.size if each.kept.has_more else 0
    for each in tasks:
        if excess <= 0 or not (each.kept.has_output or each.kept.has_more):
            continue
        if each.task.id != newest:
            log.warning(
                "what task %s made is removed, to keep within history_output (%s)", each.task.id, limit
            )
            excess -= each.kept.size
            each.remove_files()
        elif each.kept.size > limit:
            log.warning(
                "the task's files take %s, over history_output (%s), so they stay only until another task "
                "ends: `gpuexec cp %s:PATH DIR` fetches them",
                *(Size(each.kept.size), limit, newest),
            )
