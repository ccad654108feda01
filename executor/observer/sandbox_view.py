"""Describes the files in a task's sandbox for the page.

It reads them as `gpuexec cp` does, but follows no link out of the sandbox.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote

from executor.handles.contract import Absent, Place
from executor.handles.files import find_file
from executor.handles.task.files import sandbox_of
from executor.results.folder import FolderTree
from executor.results.tree import Node, resolve
from executor.state.history import Summary
from isolators.errors import Failure, one_line

PAGE_NAMES, PREVIEW_BYTES = 500, 128 << 10


def _in_an_address(path: str) -> str:
    """Escapes a path for an address, which must be UTF-8 although a file's name need not be."""
    return re.sub("[%\udc80-\udcff]", lambda match: quote(os.fsencode(match[0])), path)


def path_in(address: str) -> str:
    """Returns the path in the sandbox that an address names. No `..` leads above the sandbox."""
    path = unquote(address, errors="surrogateescape")
    if "\0" in path:
        raise _absent()
    return os.path.normpath(f"/{path}").strip("/")


def _absent() -> Absent:
    return Absent(
        "the sandbox has no such file", "It may have been removed, or be a link that leads outside."
    )


def _found(tree: FolderTree, path: str) -> Node:
    try:
        return find_file(tree, Place(path, is_in_sandbox=True))
    except Failure:
        # The words for a command's user speak of flags and paths that the page does not have.
        raise _absent() from None


def _facts(node: Node | None, path: str) -> dict[str, Any]:
    return {
        "kind": "folder" if node and node.is_folder else "file" if node and node.is_file else "other",
        "path": _in_an_address(path),
        "size": node and node.entry.size,
        "modified": node and node.entry.modified / 1e9,
    }


def _entry(tree: FolderTree, folder: Node, path: str, node: Node) -> dict[str, Any]:
    name, target = os.fsdecode(node.name), None
    with suppress(OSError):
        target = resolve(tree, folder, node.name) if node.is_link else node
    link = one_line(os.fsdecode(node.entry.link)) or None
    return {"name": one_line(name), "link": link} | _facts(target, os.path.join(path, name))


def _names_in(tree: FolderTree, folder: Node) -> list[bytes]:
    """Returns a folder's names in order, with its folders first. It looks at none of the files."""
    with os.scandir(b"/proc/self/fd/%d" % tree.cursor.at(folder)) as entries:
        found = sorted((not entry.is_dir(follow_symlinks=False), entry.name) for entry in entries)
    # For the folder that a volume was mounted on, the tree raises an error that says so.
    return [name for _, name in found] or [node.name for node in tree.children(folder)]


def _listing(tree: FolderTree, folder: Node, path: str, page: int) -> dict[str, Any]:
    names = _names_in(tree, folder)
    page = min(page, pages := max(math.ceil(len(names) / PAGE_NAMES), 1))
    nodes = [tree.child(folder, name) for name in names[(page - 1) * PAGE_NAMES : page * PAGE_NAMES]]
    entries = [_entry(tree, folder, path, node) for node in nodes if node]
    return {"entries": entries, "count": len(names), "page": page, "pages": pages}


def describe(task: Summary, path: str, page: int) -> dict[str, Any]:
    """Describes what is at `path`, with a page of a folder's entries or the start of a file's text."""
    with sandbox_of(task) as tree:
        facts = _facts(node := _found(tree, path), path)
        try:
            if not node.is_file:
                return facts | (_listing(tree, node, path, page) if node.is_folder else {})
            with tree.opened(node) as fd:
                data = os.pread(fd, PREVIEW_BYTES, 0)
        except OSError as error:
            raise Absent(f"this cannot be read: {error.strerror}", "") from error
    text = None if b"\0" in data else data.decode(errors="replace")
    return facts | {"text": text, "is_cut": node.entry.size > len(data)}


@contextmanager
def opened(task: Summary, path: str) -> Iterator[int]:
    with sandbox_of(task) as tree:
        if not (node := _found(tree, path)).is_file:
            raise _absent()
        with tree.opened(node) as fd:
            yield fd
