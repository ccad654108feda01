"""Reads the folder of one of a job's tasks, through the scheduler."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from executor.scheduler.client.connection import Scheduler
from executor.scheduler.policy.instance import Instance, task_id_of
from executor.scheduler.protocol import Chunk, FileEntry, ReadFile, ReadOn
from isolators.errors import Failure

_LAST_LINE_BYTES = 4096


class TaskFiles:
    """The `stdout`, `stderr` and `sandbox` of one attempt, wherever it ran."""

    def __init__(
        self, scheduler: Scheduler, job_id: str, instance: Instance, *, may_search: bool = True
    ) -> None:
        """`may_search` allows some seconds for reaching a sandbox that the agent made under an earlier id."""
        assert instance.agent
        self._scheduler, self.agent, self.task_id = scheduler, instance.agent, task_id_of(job_id, instance)
        self._request = partial(ReadFile, job_id, instance.number, instance.attempt, may_search=may_search)

    def size(self, path: str) -> int:
        return self._scheduler.ask(self._request("size", os.fsencode(path)), int)

    def entries(self, path: str) -> list[FileEntry]:
        return self._scheduler.ask(self._request("entries", os.fsencode(path)), list[FileEntry])

    def read(self, path: str, offset: int) -> bytes:
        return self._scheduler.ask(self._request("read", os.fsencode(path), offset), Chunk).data

    def download(self, path: str) -> Iterator[bytes]:
        """Yields a whole file's bytes. Each chunk is asked for while the one before is being used."""
        chunk = self._scheduler.ask(self._request("download", os.fsencode(path)), Chunk)
        while chunk.download is not None:
            pending = self._scheduler.begin(ReadOn(chunk.download))
            try:
                yield chunk.data
            except GeneratorExit:
                with suppress(Failure):
                    if (rest := pending.answer(Chunk).download) is not None:
                        self._scheduler.begin(ReadOn(rest, gives_up=True))
                raise
            chunk = pending.answer(Chunk)
        if chunk.data:
            yield chunk.data

    def last_error_line(self) -> str:
        """Returns the last line of the task's stderr, which says why an executor never started."""
        try:
            text = self.read("stderr", max(self.size("stderr") - _LAST_LINE_BYTES, 0)).decode(
                errors="replace"
            )
        except Failure:
            return ""
        return "".join(text.strip().splitlines()[-1:])
