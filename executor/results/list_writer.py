"""Writes the list of an ended task's files, by which a command fetches them through a Mesos agent.

An agent hides links, holes and inodes, and cannot serve every name, so the list says what there is. The list
is one file, which is read in parts: blocks of a folder's entries in MessagePack, the contents of small
results, and last a Head and that head's length. Each block comes after all that it refers to."""

import hashlib
import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import msgspec

from executor.job.keys.program import OUTPUT_FOLDER
from executor.results.folder import FolderTree, extents_of, pieces_of
from executor.results.tree import Entry, Node, resolve
from isolators.base import storage

LIST_FILE = "list"
LENGTH_BYTES = 4

_BLOCK_BYTES = 48 << 10
_SMALL_BYTES = 16 << 10
# An agent cannot serve a longer path, which it resolves in one system call. Nor can it serve an unprintable
# name, which it puts in an HTTP header as it is.
_LONGEST_PATH = 2048


class Block(msgspec.Struct, array_like=True):
    """Some of a folder's entries, and the place of the block that has further ones."""

    earlier: tuple[int, int] | None
    entries: list[Entry]


class Head(storage.Record):
    """The last part of a list, from which a reader finds the rest. `began` is as in `Written`."""

    sandbox: Entry
    root: Entry | None
    sandbox_seen_at: str
    began: int = 0


class _OpenFolder:
    """A folder whose entries are being listed."""

    def __init__(self, node: Node, children: Iterator[Node], parent: "_OpenFolder | None") -> None:
        self.node, self.children = node, children
        self.path_bytes: int = parent.length_with(node.name) if parent else 0
        self.is_result: bool = bool(parent and parent.is_result)
        self.entries: list[msgspec.Raw] = []
        self.size = 0

    def length_with(self, name: bytes) -> int:
        """Returns the length of an entry's path. A name that is not printable text counts as too long."""
        return self.path_bytes + 1 + (len(name) if os.fsdecode(name).isprintable() else _LONGEST_PATH)


class _Writer:
    def __init__(self, file: io.BufferedWriter, folder: str, room: int) -> None:
        self._file, self._folder, self._room = file, folder, room
        self._digests: dict[tuple[int, int], bytes] = {}

    def append(self, data: bytes) -> tuple[int, int]:
        return self._file.tell(), self._file.write(data)

    def _flush(self, folder: _OpenFolder) -> None:
        entry = folder.node.entry
        entry.place = self.append(msgspec.msgpack.encode((entry.place, folder.entries)))
        folder.entries, folder.size = [], 0

    def _add(self, folder: _OpenFolder, entry: Entry) -> None:
        packed = msgspec.msgpack.encode(entry)
        folder.entries.append(msgspec.Raw(packed))
        folder.size += len(packed)
        if folder.size >= _BLOCK_BYTES:
            self._flush(folder)

    def _digest(self, entry: Entry, fd: int) -> bytes:
        if entry.inode and entry.inode in self._digests:
            return self._digests[entry.inode]
        digest = hashlib.sha256()
        for _, data in pieces_of(fd, entry.extents):
            digest.update(data)
        if entry.inode:
            self._digests[entry.inode] = digest.digest()
        return digest.digest()

    def _describe(self, tree: FolderTree, file: Node, folder: _OpenFolder) -> None:
        entry, small = file.entry, None
        try:
            with tree.opened(file) as fd:
                entry.extents = extents_of(fd)
                if folder.is_result:
                    entry.digest = self._digest(entry, fd)
                    if entry.extents is None and entry.size <= min(_SMALL_BYTES, self._room):
                        small = os.pread(fd, entry.size, 0)
            if small is None and folder.length_with(file.name) > _LONGEST_PATH:
                entry.alias = storage.random_name()
                parent, alias = tree.cursor.at_parent(file), f"{self._folder}/{entry.alias}"
                os.link(file.name, alias, src_dir_fd=parent, follow_symlinks=False)
        except OSError as error:
            entry.problem = error.strerror or str(error)
        if small is not None:
            entry.place, self._room = self.append(small), self._room - len(small)

    def tree(self, tree: FolderTree, result: Node | None = None) -> Entry:
        """Lists a tree, and returns the entry of its top.

        Only the files below `result` are read for their digests, since the rest may be vast."""
        top = _OpenFolder(tree.top, tree.children(tree.top), None)
        top.is_result, open_folders = bool(result and not result.parent), [top]
        while open_folders:
            folder = open_folders[-1]
            try:
                node = next(folder.children, None)
            except OSError as error:
                node, folder.node.entry.problem = None, error.strerror or str(error)
            if node is None:
                if folder.entries:
                    self._flush(folder)
                open_folders.pop()
                if open_folders:
                    self._add(open_folders[-1], folder.node.entry)
            elif node.is_folder:
                inner = _OpenFolder(node, tree.children(node), folder)
                if result and node.depth == result.depth and node.names == result.names:
                    inner.is_result = True
                open_folders.append(inner)
            else:
                if stat.S_ISREG(node.entry.mode) and node.entry.size:
                    self._describe(tree, node, folder)
                self._add(folder, node.entry)
        return tree.top.entry


def write_list(
    folder: str, sandbox: str, seen_at: str, root: str, room: int, began: int = 0, volumes: Sequence[str] = ()
) -> None:
    """Writes the list of a task's sandbox and kept root into `folder`.

    Up to `room` bytes of small results go in the list itself, which saves the reader a request for each."""
    unfinished = f"{storage.make_folder(folder)}/.{LIST_FILE}.{storage.random_name()}"
    with ExitStack() as stack:
        stack.callback(storage.remove_file, unfinished)
        file = stack.enter_context(open(unfinished, "xb"))
        writer = _Writer(file, folder, room)
        tree = stack.enter_context(FolderTree(sandbox, [seen_at], volumes=volumes))
        own = writer.tree(tree, resolve(tree, tree.top, OUTPUT_FOLDER.encode()))
        has_root = os.path.isdir(root)
        written = writer.tree(stack.enter_context(FolderTree(root, is_overlay=True))) if has_root else None
        _, length = writer.append(msgspec.msgpack.encode(Head(own, written, seen_at, began)))
        file.write(length.to_bytes(LENGTH_BYTES))
        file.flush()
        os.rename(unfinished, f"{folder}/{LIST_FILE}")
