"""Fetches each instance's $GPUEXEC_OUTPUT as it ends, for a job that was given `--output`.

The job's `fetched/` tells a later client what is left to do. For attempt A of instance N, `N.A` says that its
results have come whole, `N.A.missing` what the last try lacked, and `N.A.provisional` which files a later
attempt must take back.
"""

import os
import queue
import threading
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from copy import copy

from executor.framework.access import Access
from executor.framework.agent_files import AgentFiles
from executor.framework.instance import FINAL, Fate, Instance
from executor.framework.record import JobRecord
from executor.handles.job import agent_trees
from executor.job.keys.program import OUTPUT_FOLDER
from executor.results.delivery import Delivery, ResultsMissing, deliver
from executor.results.provisional import Provisional
from isolators.base import log, storage
from isolators.errors import Failure, as_failure

_AT_ONCE = 4
_AGENT_SECONDS = 60.0
_MOST_INSTANCES_NAMED = 10


class Fetched:
    """The record, on disk, of which of a job's results have come."""

    def __init__(self, record: JobRecord) -> None:
        self._record, self.folder = record, f"{record.folder}/fetched"

    def _mark(self, instance: Instance) -> str:
        return f"{self.folder}/{instance.number}.{instance.attempt}"

    def provisional(self, number: int, attempt: int) -> str:
        return f"{self.folder}/{number}.{attempt}.provisional"

    def has_come(self, instance: Instance) -> bool:
        return os.path.exists(self._mark(instance))

    def is_owed(self, instance: Instance) -> bool:
        ending = instance.ending
        # An instance that was stopped while it waited has an ending with no time, and no results.
        if not (self._record.stored.output and instance.state in FINAL and ending and ending.at):
            return False
        # A lost agent cannot be asked for results.
        has_any = ending.fate is not Fate.LOST and (instance.has_run or not ending.exit_code)
        return has_any and not self.has_come(instance)

    def owed(self, instances: Iterable[Instance]) -> list[Instance]:
        return list(filter(self.is_owed, instances))

    def failed_try(self, instance: Instance) -> Delivery | None:
        return storage.read_record(f"{self._mark(instance)}.missing", Delivery)

    def are_awaited(self, instances: Iterable[Instance]) -> bool:
        """Says whether any results are owed that a client has yet to try for, or is fetching now."""
        return not all(map(self.failed_try, self.owed(instances)))

    def note(self, instance: Instance, delivery: Delivery | None) -> None:
        """Records how a try to fetch an instance's results went. A `delivery` of None marks a try's start."""
        storage.make_folder(self.folder)
        if delivery and not delivery.is_complete:
            storage.write_record(f"{self._mark(instance)}.missing", delivery)
            return
        storage.remove_file(f"{self._mark(instance)}.missing")
        if delivery:
            storage.write_atomically(self._mark(instance), b"")

    def problem(self, instance: Instance) -> str:
        failed = self.failed_try(instance)
        why = failed.problem if failed else "no client has finished fetching them"
        return f"the results of instance {instance.number} have not come: {why}"

    def failure(self, instances: Iterable[Instance]) -> Failure | None:
        if not (owed := self.owed(instances)):
            return None
        problems = list(map(self.problem, owed[:_MOST_INSTANCES_NAMED]))
        if more := owed[_MOST_INSTANCES_NAMED:]:
            problems.append(f"nor have those of {len(more)} more")
        return ResultsMissing("; ".join(problems), f"`gpuexec attach {self._record.id}` tries again.")


def _take_back_earlier(record: JobRecord, instance: Instance, access: Access, folder: str) -> None:
    """Removes from `folder` what earlier attempts of the instance delivered.

    Files that their agent no longer has are the only copy, so those are only moved aside."""
    for attempt in range(1, instance.attempt):
        if os.path.exists(path := Fetched(record).provisional(instance.number, attempt)):
            aside = None
            try:
                AgentFiles(record, record.attempts()[instance.number][attempt], access).entries("sandbox")
            except Failure:
                aside = f"attempt-{attempt}.gpuexec"
                log.warning(
                    "the agent no longer has attempt %d's results, so they are now in %s/%s",
                    attempt,
                    folder,
                    aside,
                )
            Provisional(path, folder).take_back(aside)


def _fetch(record: JobRecord, instance: Instance, access: Access, folder: str) -> Delivery:
    assert instance.ending
    if record.job.instances > 1 and os.path.islink(folder):
        raise Failure(f"{folder} is a link, which is never followed", "")
    provisional = Provisional(Fetched(record).provisional(instance.number, instance.attempt), folder)
    has_finished, kept = instance.ending.fate is Fate.FINISHED, instance.ending.kept
    # A member of a gang runs again with the rest, even if it has finished.
    is_final = has_finished and not record.job.gang
    with agent_trees.opened(AgentFiles(record, instance, access), patience=_AGENT_SECONDS) as tree:
        _take_back_earlier(record, instance, access, folder)
        with nullcontext(lambda *_: None) if is_final else provisional.noting() as on_placing:
            delivery = deliver(tree, folder, on_placing)
    if isinstance(tree, agent_trees.UnlistedTree):
        unchecked = Failure(
            "its executor did not list them, so links are lacking and nothing is verified", ""
        )
        if has_finished and kept:
            delivery.fail(OUTPUT_FOLDER, unchecked)
        else:
            log.warning(
                "the results of instance %d are as the agent shows them: %s", instance.number, unchecked
            )
    return delivery


class Fetcher:
    """Fetches a job's results in threads of its own, so that no large file holds up the job."""

    def __init__(self, record: JobRecord, *, reports_failures: bool) -> None:
        """With `reports_failures`, each failure is logged as it happens."""
        self._record, self._access, self._reports_failures = (
            record,
            Access(record.stored.destination),
            reports_failures,
        )
        self._fetched = Fetched(record)
        self._queue: queue.SimpleQueue[Instance] = queue.SimpleQueue()
        self._changed, self._unfinished = threading.Condition(), 0
        self._taken: set[tuple[int, int]] = set()
        self._turns: dict[int, threading.Lock] = {}
        for _ in range(_AT_ONCE if record.stored.output else 0):
            threading.Thread(target=self._serve, daemon=True).start()

    def add(self, instance: Instance) -> None:
        """Queues the instance's results if they are owed and not yet queued. Call it on every change."""
        key = instance.number, instance.attempt
        if key not in self._taken and self._fetched.is_owed(instance):
            self._taken.add(key)
            self._turns.setdefault(instance.number, threading.Lock())
            with suppress(OSError):
                self._fetched.note(instance, None)
            with self._changed:
                self._unfinished += 1
            self._queue.put(copy(instance))

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether every queued fetch has succeeded or been given up."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, seconds)

    def _try(self, instance: Instance) -> None:
        record = self._record
        folder = (
            f"{record.stored.output}/{instance.number}" if record.job.instances > 1 else record.stored.output
        )
        assert folder
        delivery = Delivery(os.fsencode(folder))
        try:
            # An attempt whose turn has come after its successor's must not overwrite the newer files.
            if (instance.number, instance.attempt + 1) in self._taken:
                return
            delivery = _fetch(record, instance, self._access, folder)
        except Exception as error:
            delivery.fail(OUTPUT_FOLDER, as_failure(error, "fetch it"))
        try:
            self._fetched.note(instance, delivery)
        except OSError as error:
            log.error("%s", as_failure(error, "record what has been fetched"))
        if self._reports_failures and (failure := self._fetched.failure([instance])):
            log.error("%s", failure)

    def _serve(self) -> None:
        while instance := self._queue.get():
            with self._turns[instance.number]:
                self._try(instance)
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()
