"""Fetches each instance's $GPUEXEC_OUTPUT as it ends, for a job that was given `--output`.

A file in the job's `fetched/` marks each attempt whose results have come whole, so that a later client
fetches only the rest.
"""

import os
import queue
import threading
from collections.abc import Callable, Iterable
from copy import copy

import tenacity

from executor.framework.access import Access
from executor.framework.agent_files import AgentFiles
from executor.framework.instance import FINAL, Fate, Instance
from executor.framework.record import JobRecord
from executor.framework.transport import Unreachable
from isolators.base import log, storage
from isolators.errors import as_failure

_AT_ONCE = 4
_AGENT_SECONDS = 60.0


def _mark(record: JobRecord, instance: Instance) -> str:
    return f"{record.folder}/fetched/{instance.number}.{instance.attempt}"


def is_owed(record: JobRecord, instance: Instance) -> bool:
    ending = instance.ending
    # One that was stopped while it waited has an ending with no time. A lost agent cannot be asked.
    has_ended_there = instance.state in FINAL and ending and ending.at and ending.fate is not Fate.LOST
    has_any = (
        record.order.output and has_ended_there and (instance.has_run or (ending and not ending.exit_code))
    )
    return bool(has_any) and not os.path.exists(_mark(record, instance))


def owed(record: JobRecord, instances: Iterable[Instance]) -> list[Instance]:
    return [instance for instance in instances if is_owed(record, instance)] if record.order.output else []


class Results:
    """Fetches in threads of its own, so that no large file holds up the job."""

    def __init__(self, record: JobRecord, fetch: Callable[[AgentFiles, str], None]) -> None:
        self._record, self._fetch, self._access = record, fetch, Access(record.order.destination)
        self._queue: queue.SimpleQueue[Instance] = queue.SimpleQueue()
        self._changed, self._unfinished = threading.Condition(), 0
        self._taken: set[tuple[int, int]] = set()
        self._turns: dict[int, threading.Lock] = {}
        for _ in range(_AT_ONCE if record.order.output else 0):
            threading.Thread(target=self._serve, daemon=True).start()

    def add(self, instance: Instance) -> None:
        """Takes any change of an instance."""
        if (key := (instance.number, instance.attempt)) not in self._taken and is_owed(
            self._record, instance
        ):
            self._taken.add(key)
            self._turns.setdefault(instance.number, threading.Lock())
            with self._changed:
                self._unfinished += 1
            self._queue.put(copy(instance))

    def wait(self, seconds: float) -> bool:
        """Returns whether each has come, or been given up."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, seconds)

    def _serve(self) -> None:
        record = self._record
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unreachable),
            wait=tenacity.wait_fixed(2),
            stop=tenacity.stop_after_delay(_AGENT_SECONDS) & tenacity.stop_after_attempt(3),
            reraise=True,
        )
        while instance := self._queue.get():
            target = f"{record.order.output}{f'/{instance.number}' * (record.job.instances > 1)}"
            try:
                # A retry's files must come after those of the attempt that failed.
                with self._turns[instance.number]:
                    retrying(self._fetch, AgentFiles(record, instance, self._access), target)
                storage.make_folder(os.path.dirname(mark := _mark(record, instance)))
                storage.write_atomically(mark, b"")
            except Exception as error:
                log.error(
                    "the results of instance %d have not come: %s. `gpuexec attach %s` tries again.",
                    *(instance.number, as_failure(error, "fetch them").problem, record.id),
                )
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()
