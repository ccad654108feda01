"""Reads one task's Mesos sandbox, through its agent's file API."""

import http.client
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

import msgspec

from executor.framework import transport
from executor.framework.access import Access
from executor.framework.instance import Instance, task_id_of
from executor.framework.old_sandboxes import folder_under_new_id
from executor.framework.record import JobRecord
from executor.framework.transport import Refused, Reply, Unreachable
from executor.framework.wire import FileInfo, ListFilesResponse, ReadFileResponse
from isolators.errors import Failure

# The agent answers a read with 16 pages at most, however much is asked for.
_CHUNK = 1 << 20
_LAST_LINE_BYTES = 4096


class NoSuchFile(Failure):
    pass


class AgentFiles:
    """Reads and lists the files in one instance's sandbox, by asking its agent."""

    def __init__(
        self, record: JobRecord, instance: Instance, access: Access, *, may_search: bool = True
    ) -> None:
        """`may_search` allows some seconds for reaching a sandbox that the agent made under an earlier id."""
        assert instance.agent
        self.agent, self._access, self.task_id = instance.agent, access, task_id_of(record.id, instance)
        self._record, self._may_search = record, may_search
        self._folder = (
            f"/frameworks/{record.framework_of(instance.round)}/executors/{self.task_id}/runs/latest"
        )
        self._idle: list[http.client.HTTPConnection] | None = None

    @contextmanager
    def on_one_connection(self) -> Iterator[None]:
        """Reuses one connection for the calls in the block, which must all come from one thread."""
        self._idle = idle = list[http.client.HTTPConnection]()
        try:
            yield
        finally:
            self._idle = None
            for connection in idle:
                connection.close()

    def _send(self, path: str, request: Callable[[str], tuple[str, object]]) -> Reply:
        """Sends a call about a file. `request` makes the URL and the body from the path as the agent knows
        it."""
        url, body = request(f"{self._folder}/{path}")
        try:
            open_one = self._idle.pop() if self._idle else None
            return transport.send(self.agent.address, self._access, url, body, connection=open_one)
        except Refused as error:
            if error.status != 404:
                raise
            if self._may_search and (moved := folder_under_new_id(self._record, self.agent, self._access)):
                self._folder, self._may_search = f"{moved}/{self.task_id}", False
                return self._send(path, request)
            raise NoSuchFile(
                f"{self.agent.hostname} has no {path} for {self.task_id}",
                "An agent keeps a sandbox for as long as its --gc_delay and its disk allow.",
            ) from error

    def _answer(self, path: str, request: Callable[[str], tuple[str, object]]) -> Iterator[bytes]:
        _, connection, response = self._send(path, request)
        try:
            while data := response.read(_CHUNK):
                yield data
            if response.length:
                raise ConnectionError(f"it broke off {path}")
        except transport.BROKEN as error:
            raise Unreachable(self.agent.address, error) from error
        finally:
            if self._idle is not None and response.length == 0:
                self._idle.append(connection)
            else:
                connection.close()

    def _ask(self, verb: str, path: str, kind: type[transport.T], **fields: int) -> transport.T:
        """Makes one call of the agent's file API, and decodes the answer.

        An agent puts a name's bytes in its JSON as they are, whether or not they are UTF-8."""

        def request(whole: str) -> tuple[str, object]:
            call = {"type": verb, verb.lower(): {"path": whole, **fields}}
            return "/api/v1", msgspec.Raw(
                json.dumps(call, ensure_ascii=False).encode(errors="surrogateescape")
            )

        try:
            text = b"".join(self._answer(path, request)).decode(errors="surrogateescape")
            return msgspec.convert(json.loads(text), kind, strict=False)
        except ValueError as error:
            raise Unreachable(self.agent.address, error) from error

    def read(self, path: str, offset: int) -> bytes:
        return self._ask("READ_FILE", path, ReadFileResponse, offset=offset, length=_CHUNK).read_file.data

    def download(self, path: str) -> Iterator[bytes]:
        """Yields a whole file's bytes from one call, where `read` takes a call for every 64 KiB."""
        return self._answer(
            path, lambda whole: (f"/files/download?path={quote(os.fsencode(whole), '')}", None)
        )

    def size(self, path: str) -> int:
        return self._ask("READ_FILE", path, ReadFileResponse, offset=0, length=0).read_file.size

    def entries(self, path: str) -> tuple[FileInfo, ...]:
        return self._ask("LIST_FILES", path, ListFilesResponse).list_files.file_infos

    def last_error_line(self) -> str:
        """Returns the last line of the sandbox's stderr, which says why an executor never started."""
        try:
            text = self.read("stderr", max(self.size("stderr") - _LAST_LINE_BYTES, 0)).decode(
                errors="replace"
            )
        except Failure:
            return ""
        return "".join(text.strip().splitlines()[-1:])
