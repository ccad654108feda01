"""Copies files out of a task. The task chose the names, so none may lead out of the destination."""

import os
import stat
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

from executor.framework.agent_files import AgentFiles
from executor.framework.transport import Refused
from executor.framework.wire import FileInfo
from isolators.base import storage
from isolators.base.rootfs import Root
from isolators.errors import Failure

_CHUNK = 1 << 20
_MAX_DEPTH = 32
_MOST_REPEATS = 16


class LeftOut(Exception):
    """One entry cannot be copied, for the reason given. The others can."""


class Sandbox(Protocol):
    """What `gpuexec cp` needs of a task's sandbox, wherever that is."""

    def modes(self, folder: str) -> Mapping[str, int]:
        """Of each entry, by its name."""

    def chunks(self, path: str) -> Iterator[bytes]: ...

    def identity(self, path: str) -> Hashable:
        """The same for all paths that lead to one file or folder, as far as that can be known."""

    def is_link(self, path: str) -> bool: ...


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

    def identity(self, path: str) -> Hashable:
        return (found[1].st_dev, found[1].st_ino) if (found := self._root.find(path)) else path

    def is_link(self, path: str) -> bool:
        found = self._root.find(path, follow=False)
        return found is not None and stat.S_ISLNK(found[1].st_mode)


class TaskFiles(LocalSandbox):
    """All the files of a running task. Links may lead anywhere in it, so unless they are to be followed they
    are copied as links, as Docker does."""

    def __init__(self, root: Root, *, follows_links: bool) -> None:
        super().__init__(root)
        self._follows_links = follows_links
        self._kernels = {found[1].st_dev for found in map(root.find, ("/proc", "/sys")) if found}

    def _check(self, path: str) -> None:
        """Reading these as root can block, or take what is the host's."""
        if (found := self._root.find(path)) and found[1].st_dev in self._kernels:
            raise LeftOut(f"{path} is the kernel's; read it with `gpuexec exec`")

    def modes(self, folder: str) -> Mapping[str, int]:
        self._check(folder)
        names = self._root.names(folder)
        found = {name: self._root.find(f"{folder}/{name}", follow=self._follows_links) for name in names}
        return {name: entry[1].st_mode for name, entry in found.items() if entry}

    def chunks(self, path: str) -> Iterator[bytes]:
        with self._root.open(path) as fd:
            if os.fstat(fd).st_dev in self._kernels:
                raise LeftOut(f"{path} is the kernel's; read it with `gpuexec exec`")
            while data := os.read(fd, _CHUNK):
                yield data

    def mode_of(self, path: str) -> int:
        """A link that is named is always followed."""
        self._check(path)
        if (found := self._root.find(path)) is None:
            raise Failure(
                f"the task has no {path}", "Check the path; `gpuexec exec TASK ls` shows its files."
            )
        return found[1].st_mode

    def link_text(self, path: str) -> str:
        with self._root.locate(path, follow=False) as at:
            return os.readlink(at.name, dir_fd=at.folder_fd)


class RemoteSandbox:
    """The sandbox of a submitted task, read through its Mesos agent.

    An agent follows links, and shows neither them nor inodes. But a folder's link count tells how many of the
    folders in it are real, so the rest are links, and one whose listing keeps coming back is taken for such.
    """

    def __init__(self, files: AgentFiles) -> None:
        self._files = files
        self._link_counts: dict[str, int] = {}
        self._links_in, self._listings = Counter[str](), Counter[int]()

    def _check_repeat(self, folder: str, entries: Mapping[str, FileInfo]) -> None:
        listing = hash(
            frozenset((name, e.size, e.mtime and e.mtime.nanoseconds) for name, e in entries.items())
        )
        parent = os.path.dirname(folder) or "."
        if entries and self._listings[listing] and self._links_in[parent] > 0:
            self._links_in[parent] -= 1
            self._listings[listing] += 1
            if self._listings[listing] > _MOST_REPEATS:
                raise LeftOut(f"{folder} looks like a link to a folder that has come {_MOST_REPEATS} times")
        self._listings[listing] = self._listings[listing] or 1

    def modes(self, folder: str) -> Mapping[str, int]:
        folder = os.path.normpath(folder)
        entries = {os.path.basename(entry.path): entry for entry in self._files.entries(f"sandbox/{folder}")}
        self._check_repeat(folder, entries)
        if folder == "." and folder not in self._link_counts:
            around = {os.path.basename(entry.path): entry.nlink for entry in self._files.entries("")}
            self._link_counts[folder] = around.get("sandbox", 0)
        inner = {name: entry for name, entry in entries.items() if stat.S_ISDIR(entry.mode)}
        self._link_counts |= {os.path.normpath(f"{folder}/{n}"): entry.nlink for n, entry in inner.items()}
        # Where the count is not known, or is always 1 as on Btrfs, any of them may be a link.
        self._links_in[folder] = len(inner) - max(self._link_counts.get(folder, 0) - 2, 0)
        return {name: entry.mode for name, entry in entries.items()}

    def chunks(self, path: str) -> Iterator[bytes]:
        return self._files.download(f"sandbox/{path}")

    def identity(self, path: str) -> Hashable:
        return path

    def is_link(self, path: str) -> bool:
        return False


def mode_of(sandbox: Sandbox, path: str) -> int:
    if isinstance(sandbox, TaskFiles):
        return sandbox.mode_of(path)
    if path == ".":
        return stat.S_IFDIR
    if (mode := sandbox.modes(os.path.dirname(path)).get(os.path.basename(path))) is None:
        raise Failure(
            f"the sandbox has no {path}",
            "Give a path relative to the task's $MESOS_SANDBOX, or a full one in a running local task.",
        )
    return mode


@contextmanager
def _replacing(target: str) -> Iterator[str]:
    """Yields a name to make. What was at the target stays until that is whole."""
    partial = os.path.join(os.path.dirname(target), f".gpuexec-{storage.random_name()}")
    try:
        yield partial
        os.rename(partial, target)
    finally:
        storage.remove_file(partial)


class _Item(NamedTuple):
    path: str
    mode: int
    target: str
    above: tuple[Hashable, ...]
    """The folders on the way to it."""


class _Copy:
    """One tree. Each file and folder is copied once, however many links lead to it: a further path to a file
    becomes a hard link, and one to a folder a relative link. Links wait for the end, so that a folder is
    copied under its own name where it can be."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._links = sandbox, deque[_Item]()
        self._copies: dict[Hashable, str] = {}

    def run(self, top: _Item) -> Iterator[str]:
        self._links.append(top)
        while self._links:
            yield from self._entry(self._links.popleft())

    def _entry(self, item: _Item) -> Iterator[str]:
        try:
            if stat.S_ISREG(item.mode):
                self._file(item)
            elif stat.S_ISDIR(item.mode):
                yield from self._folder(item)
            elif stat.S_ISLNK(item.mode) and isinstance(self._sandbox, TaskFiles):
                with _replacing(item.target) as partial:
                    os.symlink(self._sandbox.link_text(item.path), partial)
            else:
                raise LeftOut(f"{item.path} is neither a file nor a folder")
        except LeftOut as reason:
            yield str(reason)
        except Refused as refusal:
            # The agent follows no link that leads out of the sandbox.
            if not item.above:
                raise
            yield f"{item.path}: {refusal.problem}"

    def _file(self, item: _Item) -> None:
        identity = self._sandbox.identity(item.path)
        if first := self._copies.get(identity):
            # Some filesystems have no hard links.
            with suppress(PermissionError), _replacing(item.target) as partial:
                os.link(first, partial)
                return
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, item.mode & 0o777 | 0o600
        with _replacing(item.target) as partial, open(os.open(partial, flags, mode), "wb") as file:
            file.writelines(self._sandbox.chunks(item.path))
        self._copies[identity] = item.target

    def _folder(self, item: _Item) -> Iterator[str]:
        path, _, target, above = item
        if (identity := self._sandbox.identity(path)) in above:
            raise LeftOut(f"{path} leads back to a folder that holds it")
        if first := self._copies.get(identity):
            if os.path.isdir(target) and not os.path.islink(target):
                raise LeftOut(f"{path} is a link to what is in {first}, and {target} is a folder")
            with _replacing(target) as partial:
                os.symlink(os.path.relpath(first, os.path.dirname(target)), partial)
            return
        if len(above) > _MAX_DEPTH:
            raise Failure(f"{path} is more than {_MAX_DEPTH} folders deep", "Look for a link that loops.")
        if above and os.path.islink(target):
            raise LeftOut(f"{target} is a link")
        entries = self._sandbox.modes(path)
        os.makedirs(target, exist_ok=True)
        self._copies[identity] = target
        for name in sorted(entries.keys() - {"", ".", ".."}):
            inside = os.path.join(path, name).removeprefix("./")
            inner = _Item(inside, entries[name], f"{target}/{name}", (*above, identity))
            if self._sandbox.is_link(inside):
                self._links.append(inner)
            else:
                yield from self._entry(inner)


def copy(sandbox: Sandbox, path: str, mode: int, target: str) -> Iterator[str]:
    """Yields what was left out, and why. A relative link within the sandbox is copied as what it leads to."""
    return _Copy(sandbox).run(_Item(path, mode, target, ()))
