"""Reads one task's Mesos sandbox, through its agent's file API."""

import http.client
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import quote

import msgspec

from executor.scheduler.policy.instance import Agent
from executor.scheduler.pools.mesos.api import transport
from executor.scheduler.pools.mesos.api.access import Access
from executor.scheduler.pools.mesos.api.transport import Refused, Reply, Unreachable
from executor.scheduler.pools.mesos.api.wire import ListFilesResponse, ReadFileResponse
from executor.scheduler.protocol import FileEntry, NoSuchFile

# The agent answers a read with 16 pages at most, however much is asked for.
_CHUNK = 1 << 20


class AgentFiles:
    """Does for a task on an agent what `Files` describes. Calls share their connections."""

    def __init__(
        self,
        agent: Agent,
        framework_id: str,
        task_id: str,
        access: Access,
        search: Callable[[], str | None] | None,
    ) -> None:
        """`search` finds where the agent serves the job's sandboxes, if it has had another id since."""
        self._agent, self._access, self._task_id, self._search = agent, access, task_id, search
        self._folder = f"/frameworks/{framework_id}/executors/{task_id}/runs/latest"
        self._idle: list[http.client.HTTPConnection] = []

    def close(self) -> None:
        while connection := self._idle_connection():
            connection.close()

    def _idle_connection(self) -> http.client.HTTPConnection | None:
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _send(self, path: str, request: Callable[[str], tuple[str, object]]) -> Reply:
        """Sends a call about a file. `request` makes the URL and the body from the path as the agent knows
        it."""
        url, body = request(f"{self._folder}/{path}")
        try:
            if connection := self._idle_connection():
                # The agent may have closed it since, which says nothing of the agent now.
                with suppress(Unreachable):
                    return transport.send(self._agent.address, self._access, url, body, connection=connection)
            return transport.send(self._agent.address, self._access, url, body)
        except Refused as error:
            if error.status != 404:
                raise
            if self._search and (moved := self._search()):
                self._folder, self._search = f"{moved}/{self._task_id}", None
                return self._send(path, request)
            raise NoSuchFile(
                f"{self._agent.hostname} has no {path} for {self._task_id}",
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
            raise Unreachable(self._agent.address, error) from error
        finally:
            if response.length == 0:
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
            raise Unreachable(self._agent.address, error) from error

    def read(self, path: str, offset: int) -> bytes:
        return self._ask("READ_FILE", path, ReadFileResponse, offset=offset, length=_CHUNK).read_file.data

    def download(self, path: str) -> Iterator[bytes]:
        """Yields a whole file's bytes from one call, where `read` takes a call for every 64 KiB."""
        return self._answer(
            path, lambda whole: (f"/files/download?path={quote(os.fsencode(whole), '')}", None)
        )

    def size(self, path: str) -> int:
        return self._ask("READ_FILE", path, ReadFileResponse, offset=0, length=0).read_file.size

    def entries(self, path: str) -> list[FileEntry]:
        return [
            FileEntry(os.fsencode(os.path.basename(each.path)), each.mode, each.size, each.mtime.nanoseconds)
            for each in self._ask("LIST_FILES", path, ListFilesResponse).list_files.file_infos
        ]
