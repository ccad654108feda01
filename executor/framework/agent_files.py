"""One task's Mesos sandbox, through its agent's file API."""

import os
from collections.abc import Iterator
from contextlib import closing
from urllib.parse import quote

from executor.framework import transport
from executor.framework.access import Access
from executor.framework.instance import Instance, task_id_of
from executor.framework.record import JobRecord
from executor.framework.transport import Refused, Unreachable
from executor.framework.wire import FileInfo, ListFilesResponse, ReadFileResponse
from isolators.errors import Failure

# The agent gives 16 pages at most.
_CHUNK = 1 << 20
_LAST_LINE_BYTES = 4096


class SandboxGone(Failure):
    pass


class AgentFiles:
    """Reads and lists the files in one instance's sandbox, by asking its agent."""

    def __init__(self, record: JobRecord, instance: Instance, access: Access) -> None:
        assert instance.agent
        self.agent, self._access, self.task_id = instance.agent, access, task_id_of(record.id, instance)
        self._folder = (
            f"/frameworks/{record.framework_of(instance.round)}/executors/{self.task_id}/runs/latest"
        )

    def _ask(self, verb: str, path: str, kind: type[transport.T], **fields: int) -> transport.T:
        call = {"type": verb, verb.lower(): {"path": f"{self._folder}/{path}", **fields}}
        try:
            return transport.ask(self.agent.address, self._access, call, kind)
        except Refused as error:
            if error.status != 404:
                raise
            raise SandboxGone(
                f"{self.agent.hostname} has no {path} for {self.task_id}",
                "An agent keeps a sandbox for as long as its --gc_delay and its disk allow.",
            ) from error

    def read(self, path: str, offset: int) -> bytes:
        return self._ask("READ_FILE", path, ReadFileResponse, offset=offset, length=_CHUNK).read_file.data

    def download(self, path: str) -> Iterator[bytes]:
        """A whole file on one connection, where `read` takes a call for every 64 KiB."""
        url = f"/files/download?path={quote(os.fsencode(f'{self._folder}/{path}'), safe='')}"
        _, connection, response = transport.send(self.agent.address, self._access, url, None)
        with closing(connection):
            try:
                while data := response.read(_CHUNK):
                    yield data
            except transport.BROKEN as error:
                raise Unreachable(self.agent.address, error) from error
            if response.length:
                raise Unreachable(self.agent.address, f"it broke off {path}")

    def size(self, path: str) -> int:
        return self._ask("READ_FILE", path, ReadFileResponse, offset=0, length=0).read_file.size

    def entries(self, path: str) -> tuple[FileInfo, ...]:
        return self._ask("LIST_FILES", path, ListFilesResponse).list_files.file_infos

    def last_error_line(self) -> str:
        """For an executor that never started."""
        try:
            text = self.read("stderr", max(self.size("stderr") - _LAST_LINE_BYTES, 0)).decode(
                errors="replace"
            )
        except Failure:
            return ""
        return "".join(text.strip().splitlines()[-1:])
