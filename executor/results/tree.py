"""The one interface to a task's files, wherever they are kept.

The task chose every name, link and depth, so all of those are hostile. A file is known by the folder that
holds it, and not by a path, which could be longer than the kernel takes."""

import os
import stat
from collections.abc import Iterator, Sequence
from typing import Protocol

import msgspec

from isolators.errors import Failure

CHUNK = 1 << 20
_MOST_LINKS = 40


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One name in a folder. The order of the fields is the stored format of list_writer.py's lists."""

    name: bytes
    mode: int
    size: int = 0
    modified: int = 0
    """The time of the last modification, in nanoseconds."""
    inode: tuple[int, int] | None = None
    """The device and inode numbers of a file that has several hard links."""
    link: bytes = b""
    extents: list[tuple[int, int]] | None = None
    """For a file with holes, the offset and the length of each part that has data."""
    digest: bytes = b""
    """The SHA-256 of a result's data, without its holes."""
    place: tuple[int, int] | None = None
    """The offset and length, in the list itself, of a small file's content or of a folder's entries."""
    alias: str = ""
    """The name of a hard link beside the list, for a file whose own path an agent cannot serve."""
    problem: str = ""
    """Why the entry could not be read when the list was written."""


class Node:
    """An entry, with the chain of folders that leads to it from the top of its tree."""

    __slots__ = ("depth", "entry", "name", "parent", "top")

    def __init__(self, parent: "Node | None", entry: Entry, name: bytes | None = None) -> None:
        self.parent, self.entry, self.name = parent, entry, entry.name if name is None else name
        self.depth: int = parent.depth + 1 if parent else 0
        self.top: Node = parent.top if parent else self

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.entry.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.entry.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.entry.mode)

    @property
    def names(self) -> tuple[bytes, ...]:
        names, node = [], self
        while node.parent:
            names.append(node.name)
            node = node.parent
        return tuple(reversed(names))

    @property
    def path(self) -> str:
        return os.fsdecode(b"/".join(self.names))


def top_folder() -> Node:
    return Node(None, Entry(b"", stat.S_IFDIR | 0o755))


class Interrupted(Failure):
    """A read broke off, and may succeed if it is tried again."""


class TreeLost(Failure):
    """Nothing more of the tree can be read, so there is no use in trying its other files."""


class Tree(Protocol):
    """A task's files, for reading. Each method raises OSError or Failure for an entry that it cannot read."""

    top: Node
    seen_at: Sequence[str]
    """The paths at which the task saw the tree's top, which tell where its absolute links lead."""

    def children(self, folder: Node) -> Iterator[Node]: ...

    def child(self, folder: Node, name: bytes) -> Node | None: ...

    def read(self, file: Node) -> Iterator[tuple[int, bytes]]:
        """Yields a file's data in order, each piece with its offset, and skips its holes.

        An empty piece marks the end of a file that may end in a hole."""


class WithRoot:
    """An ended task's sandbox as a Tree whose links may also lead to what the task wrote in its root.

    `began` is a time, in nanoseconds, by which gpuexec had put its own files in that root."""

    def __init__(self, sandbox: Tree, root: Tree, began: int) -> None:
        self._sandbox, self.root, self._began = sandbox, root, began
        self.top, self.seen_at = sandbox.top, sandbox.seen_at

    def _tree_of(self, node: Node) -> Tree:
        return self._sandbox if node.top is self.top else self.root

    def children(self, folder: Node) -> Iterator[Node]:
        return self._tree_of(folder).children(folder)

    def child(self, folder: Node, name: bytes) -> Node | None:
        return self._tree_of(folder).child(folder, name)

    def read(self, file: Node) -> Iterator[tuple[int, bytes]]:
        return self._tree_of(file).read(file)

    def has_made(self, node: Node) -> bool:
        """Whether the entry is the task's own, and not one that was in its root before it began."""
        return node.top is self.top or (node.depth > 0 and node.entry.modified > self._began)


def _below_top(tree: Tree, path: bytes) -> bytes | None:
    tops = (os.fsencode(top.rstrip("/")) for top in tree.seen_at)
    return next((path[len(top) :] for top in tops if (path + b"/").startswith(top + b"/")), None)


def resolve(tree: Tree, start: Node, path: bytes, *, follows_last: bool = True) -> Node | None:
    """Returns what the task would have found at `path`, following links as it would have.

    Returns None if there is nothing there, or if the path leads out of the tree."""
    node: Node | None = start
    pending, links = list[bytes](), 0
    while node:
        if path.startswith(b"/"):
            if (inside := _below_top(tree, path)) is not None:
                node, path = tree.top, inside
            elif isinstance(tree, WithRoot):
                node = tree.root.top
            else:
                return None
        pending += (name for name in reversed(path.split(b"/")) if name not in (b"", b"."))
        if not pending:
            return node
        if not node.is_folder:
            return None
        folder, name, path = node, pending.pop(), b""
        if name == b"..":
            node = folder.parent or (folder if "/" in tree.seen_at else None)
        elif (node := tree.child(folder, name)) and node.is_link and (pending or follows_last):
            if (links := links + 1) > _MOST_LINKS:
                return None
            node, path = folder, node.entry.link
    return None


def made_at(tree: Tree, start: Node, path: bytes) -> Node | None:
    """Resolves a path as `resolve` does, but returns None for a file of the image's or of gpuexec's."""
    node = resolve(tree, start, path)
    return None if node and isinstance(tree, WithRoot) and not tree.has_made(node) else node


def walk(tree: Tree, top: Node) -> Iterator[Node]:
    """Yields everything below a folder, each folder before what it holds. No link is followed."""
    open_folders = [tree.children(top)]
    while open_folders:
        if (node := next(open_folders[-1], None)) is None:
            open_folders.pop()
            continue
        yield node
        if node.is_folder:
            open_folders.append(tree.children(node))


def content(tree: Tree, file: Node) -> Iterator[bytes]:
    """Yields a file's bytes, with zeros for its holes."""
    position = 0
    for offset, data in tree.read(file):
        yield from (bytes(min(CHUNK, offset - at)) for at in range(position, offset, CHUNK))
        yield data
        position = offset + len(data)
