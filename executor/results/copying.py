"""Copies part of a task's files to a folder, with their modes, times, holes and links.

An entry that cannot be copied is reported, and does not stop the others."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

import msgspec

from executor.results.destination import Destination, OnPlacing
from executor.results.tree import Interrupted, Node, Tree, TreeLost, made_at
from isolators.errors import Failure, brief

_TRIES = 3
_MOST_NAMED = 100
# ValueError and OverflowError are for a name, a time or an offset that no file can have.
_ENTRY_ERRORS = OSError, Failure, ValueError, OverflowError


class Links(Enum):
    """What a copy does with a symbolic link. KEPT copies every link with its text unchanged."""

    KEPT = auto()
    FILLED = auto()
    """A link that leads out of the copy, to something else in the tree, is replaced by its target."""
    FOLLOWED = auto()
    """Links are treated as for FILLED, and an absolute link that leads into the copy is made relative."""


class Missing(msgspec.Struct):
    """The entries that a copy lacks. All are counted, and the first ones are named with their reasons."""

    count: int = 0
    named: list[str] = []

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, path: str, error: Exception) -> None:
        reason = error.problem if isinstance(error, Failure) else getattr(error, "strerror", None) or error
        self.count += 1
        if len(self.named) < _MOST_NAMED:
            self.named.append(f"{brief(path, 200)}: {brief(str(reason))}")

    def __str__(self) -> str:
        more = [f"and {self.count - len(self.named)} more"] if self.count > len(self.named) else []
        return "; ".join(self.named + more)


class _Part(NamedTuple):
    """A file or folder that is copied with all that it holds: the one asked for, or a link's target."""

    source: Node
    copy: Node


def _stays_within(link: Node, top: Node) -> bool:
    """Whether the link's text alone shows that it leads to something below the folder `top`."""
    text = link.entry.link
    steps = (-1 if name == b".." else 1 for name in text.split(b"/") if name not in (b"", b"."))
    return not text.startswith(b"/") and min(accumulate(steps, initial=link.depth - 1)) >= top.depth


class _Copy:
    def __init__(self, tree: Tree, destination: Destination, links: Links) -> None:
        self._tree, self._destination, self._links = tree, destination, links
        self._parts: dict[tuple[bytes, ...], _Part] = {}
        self._pending: list[_Part] = []
        self._first_copies: dict[tuple[int, int], Node] = {}
        self.missing = Missing()

    def run(self, source: Node, copy: Node) -> None:
        self._asked = self._full_names(source)
        self._add(_Part(source, copy))
        try:
            while self._pending:
                self._copy_part(self._pending.pop())
        except TreeLost as error:
            self.missing.add("all that had not come by then", error)
        for node, failure in self._destination.finish():
            self.missing.add(node.path, failure)

    def _full_names(self, node: Node) -> tuple[bytes, ...]:
        """Returns the names on the way to a node, after one that tells the task's root from its sandbox."""
        return (b"" if node.top is self._tree.top else b"/", *node.names)

    def _add(self, part: _Part) -> None:
        self._parts[self._full_names(part.source)] = part
        self._pending.append(part)

    def _copy_part(self, part: _Part) -> None:
        open_folders: list[tuple[Iterator[Node], Node, Node]] = []
        pair: tuple[Node, Node] | None = part
        while pair or open_folders:
            try:
                if pair is None:
                    children, source, folder = open_folders.pop()
                    if child := next(children, None):
                        open_folders.append((children, source, folder))
                        pair = child, Node(folder, child.entry)
                    continue
                (source, copy), pair = pair, None
                self._entry(source, copy, part)
                if source.is_folder:
                    open_folders.append((self._tree.children(source), source, copy))
            except TreeLost:
                raise
            except _ENTRY_ERRORS as error:
                self.missing.add(source.path or ".", error)

    def _entry(self, source: Node, copy: Node, part: _Part) -> None:
        if (source.name in (b"", b".", b"..") and source.parent) or b"/" in source.name:
            raise ValueError("no file can have that name")
        if source.is_folder and copy.parent:
            self._destination.folder(copy)
        elif source.is_file:
            self._file(source, copy)
        elif source.is_link:
            self._link(source, copy, part)
        elif not source.is_folder:
            self._destination.special(copy)

    def _file(self, source: Node, copy: Node) -> None:
        if (inode := source.entry.inode) and inode in self._first_copies:
            # Where the destination has no hard links, each name gets a copy.
            with suppress(OSError):
                self._destination.hard_link(copy, self._first_copies[inode])
                return
        for tries_left in reversed(range(_TRIES)):
            try:
                self._destination.file(copy, self._tree.read(source))
                break
            except Interrupted:
                if not tries_left:
                    raise
        if inode:
            self._first_copies[inode] = copy

    def _part_with(self, names: tuple[bytes, ...]) -> _Part | None:
        """Returns the part of the copy that already holds the entry with these full names, if any."""
        found = (self._parts.get(names[:depth]) for depth in range(len(names) + 1))
        return next((part for part in found if part), None)

    def _link(self, source: Node, copy: Node, part: _Part) -> None:
        text, target = source.entry.link, None
        if self._links is not Links.KEPT and not _stays_within(source, part.source):
            assert source.parent
            target = made_at(self._tree, source.parent, text)
        # A link to a folder above the one being copied stays a link, or the copy would contain itself.
        if target and (names := self._full_names(target)) != self._asked[:-1][: len(names)]:
            if (holder := self._part_with(names)) is None:
                self._add(_Part(target, Node(copy.parent, target.entry, copy.name)))
                return
            is_as_it_was = holder is part and self._full_names(part.source) == self._asked
            if not is_as_it_was or self._links is Links.FOLLOWED:
                there = b"/".join((b"", *holder.copy.names, *names[holder.source.depth + 1 :]))
                text = os.path.relpath(there or b"/", b"/" + b"/".join(copy.names[:-1]))
        self._destination.link(copy, text)


def copy(
    tree: Tree,
    source: Node,
    folder: str,
    name: str | None = None,
    *,
    links: Links,
    on_placing: OnPlacing = lambda *_: None,
) -> Missing:
    """Copies `source` into `folder` under `name`, and returns what could not be copied.

    With no name, `source` must be a folder, and its contents are copied."""
    with closing(Destination(folder, on_placing)) as destination:
        top = destination.top
        work = _Copy(tree, destination, links)
        work.run(source, top if name is None else Node(top, source.entry, os.fsencode(name)))
    return work.missing
