"""Copies files out of a task's sandbox. The task chose the names, so none may lead out of the destination."""

import os
import stat
from collections.abc import Iterator, Mapping
from typing import Protocol

from executor.framework.agent_files import AgentFiles
from executor.framework.transport import Refused
from isolators.base import storage
from isolators.base.rootfs import Root
from isolators.errors import Failure

_CHUNK = 1 << 20
_MAX_DEPTH = 32


class Sandbox(Protocol):
    """What `gpuexec cp` needs of a task's sandbox, wherever that is."""

    def modes(self, folder: str) -> Mapping[str, int]:
        """Of each entry, by its name."""

    def chunks(self, path: str) -> Iterator[bytes]: ...

    def resolved(self, folder: str) -> str:
        """Where its links lead, as far as that can be known."""


class LocalSandbox:
    """The sandbox of a task on this host."""

    def __init__(self, root: Root) -> None:
        self._root = root

    def modes(self, folder: str) -> Mapping[str, int]:
        found = {name: self._root.find(f"{folder}/{name}") for name in self._root.names(folder)}
        return {name: entry[1].st_mode for name, entry in found.items() if entry}

    def chunks(self, path: str) -> Iterator[bytes]:
        with self._root.open(path) as fd:
            while data := os.read(fd, _CHUNK):
                yield data

    def resolved(self, folder: str) -> str:
        return found[0] if (found := self._root.find(folder)) else folder


class RemoteSandbox:
    """The sandbox of a submitted task, read through its Mesos agent."""

    def __init__(self, files: AgentFiles) -> None:
        self._files = files

    def modes(self, folder: str) -> Mapping[str, int]:
        return {
            os.path.basename(entry.path): entry.mode for entry in self._files.entries(f"sandbox/{folder}")
        }

    def chunks(self, path: str) -> Iterator[bytes]:
        offset = 0
        while data := self._files.read(f"sandbox/{path}", offset):
            offset += len(data)
            yield data

    def resolved(self, folder: str) -> str:
        # An agent shows neither links nor inodes, so only the limit on depth ends a loop.
        return folder


def mode_of(sandbox: Sandbox, path: str) -> int:
    if path == ".":
        return stat.S_IFDIR
    if (mode := sandbox.modes(os.path.dirname(path)).get(os.path.basename(path))) is None:
        raise Failure(f"the sandbox has no {path}", "Give a path relative to the task's $MESOS_SANDBOX.")
    return mode


def _copy_file(sandbox: Sandbox, path: str, mode: int, target: str) -> None:
    """What was at the target stays until the whole file has come."""
    partial = os.path.join(os.path.dirname(target), f".gpuexec-{storage.random_name()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777 | 0o600), "wb") as file:
            file.writelines(sandbox.chunks(path))
        os.rename(partial, target)
    finally:
        storage.remove_file(partial)


def copy(sandbox: Sandbox, path: str, mode: int, target: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields what was left out, and why. A relative link within the sandbox is copied as what it leads to."""
    try:
        if stat.S_ISREG(mode):
            _copy_file(sandbox, path, mode, target)
        elif not stat.S_ISDIR(mode):
            yield f"{path} is neither a file nor a folder"
        elif (folder := sandbox.resolved(path)) in above:
            yield f"{path} leads back to a folder that holds it"
        elif len(above) > _MAX_DEPTH:
            raise Failure(f"{path} is more than {_MAX_DEPTH} folders deep", "Look for a link that loops.")
        elif above and os.path.islink(target):
            yield f"{target} is a link"
        else:
            entries = sandbox.modes(path)
            os.makedirs(target, exist_ok=True)
            for name in sorted(entries.keys() - {"", ".", ".."}):
                inside = os.path.normpath(f"{path}/{name}")
                yield from copy(sandbox, inside, entries[name], f"{target}/{name}", (*above, folder))
    except Refused as refusal:
        # The agent follows no link that leads out of the sandbox.
        if not above:
            raise
        yield f"{path}: {refusal.problem}"
