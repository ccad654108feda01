"""Serves the files of a job's tasks to one connection, from this host or through their agents."""

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial

from executor.scheduler.pools.base import Files
from executor.scheduler.pools.host.files import WorkspaceFiles
from executor.scheduler.pools.host.tasks import workspace_of
from executor.scheduler.pools.mesos.agent_files import AgentFiles
from executor.scheduler.pools.mesos.api.access import Access
from executor.scheduler.pools.mesos.errands.old_sandboxes import folder_under_new_id
from executor.scheduler.protocol import CHUNK, Away, Chunk, NoSuchFile, ReadFile, ReadOn
from executor.scheduler.server.core import Core
from executor.scheduler.store.records import Login, StoredJob, folder_of
from isolators.errors import EXIT_USAGE, Invalid

_MOST_OPEN, _MOST_DOWNLOADS = 16, 8


class Reading:
    """One connection's open folders and downloads."""

    def __init__(self, core: Core) -> None:
        self._core, self._turn, self._numbers = core, threading.Lock(), itertools.count(1)
        self._open = OrderedDict[tuple[str, int, int, bool], Files]()
        self._downloads = OrderedDict[int, Iterator[bytes]]()

    def _new_files(self, stored: StoredJob, request: ReadFile, login: Login) -> Files:
        core, task_id = self._core, f"{stored.id}.{request.number}.{request.attempt}"
        if (found := core.database.attempt(stored.id, request.number, request.attempt)) is None:
            raise NoSuchFile(f"{task_id} was never launched", "`gpuexec ps` shows the job's instances.")
        (agent, framework_id), destination = found, stored.destination
        if destination is None:
            return WorkspaceFiles(workspace_of(core.state_dir, task_id), task_id)
        if not login.principal and (line := core.lines.get(destination)):
            login = line.pool.login
        search = partial(folder_under_new_id, folder_of(core.state_dir, stored.id), agent, destination, login)
        access = Access(destination, login)
        return AgentFiles(agent, framework_id or "", task_id, access, search if request.may_search else None)

    def _files(self, stored: StoredJob, request: ReadFile, login: Login) -> Files:
        key = stored.id, request.number, request.attempt, request.may_search
        files = self._open.get(key) or self._new_files(stored, request, login)
        with self._turn:
            self._open[key] = files
            self._open.move_to_end(key)
            if len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)[1].close()
        return files

    def _next_chunk(self, pieces: Iterator[bytes]) -> Chunk:
        parts, size = [], 0
        while size < CHUNK and (data := next(pieces, b"")):
            parts.append(data)
            size += len(data)
        if size < CHUNK:
            return Chunk(b"".join(parts))
        with self._turn:
            self._downloads[number := next(self._numbers)] = pieces
            if len(self._downloads) > _MOST_DOWNLOADS:
                self._downloads.popitem(last=False)
        return Chunk(b"".join(parts), number)

    def read(self, stored: StoredJob, request: ReadFile, login: Login) -> object:
        """Answers a request of a caller who may read the job."""
        if b"\0" in request.path or request.offset < 0:
            raise Invalid("no file has that name or offset", "", EXIT_USAGE)
        files, path = self._files(stored, request, login), os.fsdecode(request.path)
        if request.verb == "size":
            return files.size(path)
        if request.verb == "entries":
            return files.entries(path)
        if request.verb == "read":
            return Chunk(files.read(path, request.offset))
        return self._next_chunk(files.download(path))

    def read_on(self, request: ReadOn) -> Chunk:
        with self._turn:
            pieces = self._downloads.pop(request.download, None)
        if request.gives_up:
            return Chunk(b"")
        if pieces is None:
            raise Away("the download was broken off", "Try again.")
        return self._next_chunk(pieces)

    def close(self) -> None:
        with self._turn:
            self._downloads.clear()
            while self._open:
                self._open.popitem()[1].close()
