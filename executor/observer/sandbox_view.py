"""Lists and opens the files in a task's sandbox. Links mean what they would if the sandbox were the root.

Only `sandbox/` is shown. The Mesos sandbox around it holds the executor's files, and may hold credentials.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any
from urllib.parse import quote, unquote

from executor.observer.catalog import NotFound
from executor.observer.log_window import task_folder
from executor.state.history import Summary
from isolators.base.rootfs import Root
from isolators.errors import one_line

MOST_NAMES, PREVIEW_BYTES = 2000, 128 << 10


def _in_an_address(path: str) -> str:
    """A name need not be UTF-8, and an address must be."""
    return re.sub("[%\udc80-\udcff]", lambda match: quote(os.fsencode(match[0])), path)


def path_in(address: str) -> str:
    if "\0" in (path := unquote(address, errors="surrogateescape")):
        raise _absent()
    return os.path.normpath(f"/{path}").strip("/")


def _absent() -> NotFound:
    return NotFound(
        "the sandbox has no such file", "It may have been removed, or be a link that leads outside."
    )


@contextmanager
def _root(task: Summary) -> Iterator[Root]:
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(task_folder(task, ("sandbox",)))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound("the task has no sandbox", "It has not started, or never did.") from None
        yield stack.enter_context(Root(f"/proc/self/fd/{folder}"))


def _kind(file: os.stat_result | None) -> str:
    mode = file.st_mode if file else 0
    return "folder" if stat.S_ISDIR(mode) else "file" if stat.S_ISREG(mode) else "other"


def _entry(root: Root, folder: str, entry: os.DirEntry[str]) -> dict[str, Any]:
    path, link, file = os.path.join(folder, entry.name), None, None
    with suppress(OSError):
        if entry.is_symlink():
            with root.locate(path, follow=False) as at:
                link = one_line(os.readlink(at.name, dir_fd=at.folder_fd))
            file = found[1] if (found := root.find(path)) else None
        else:
            file = entry.stat(follow_symlinks=False)
    return {
        "name": one_line(entry.name),
        "path": _in_an_address(path),
        "kind": _kind(file),
        "link": link,
        "size": file and file.st_size,
        "modified": file and file.st_mtime,
    }


def _listing(root: Root, path: str) -> dict[str, Any]:
    with root.locate(path) as at:
        fd = os.open(at.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=at.folder_fd)
    try:
        with os.scandir(fd) as names:
            entries = [_entry(root, path, entry) for entry in islice(names, MOST_NAMES)]
            is_cut = next(names, None) is not None
    finally:
        os.close(fd)
    return {"entries": sorted(entries, key=lambda e: (e["kind"] != "folder", e["name"])), "is_cut": is_cut}


def describe(task: Summary, path: str) -> dict[str, Any]:
    """A folder's entries, or the start of a file."""
    with _root(task) as root:
        if (found := root.find(path)) is None:
            raise _absent()
        file = found[1]
        facts = {
            "kind": _kind(file),
            "path": _in_an_address(path),
            "size": file.st_size,
            "modified": file.st_mtime,
        }
        if facts["kind"] != "file":
            return facts | (_listing(root, path) if facts["kind"] == "folder" else {})
        with root.open(path) as fd:
            data = os.pread(fd, PREVIEW_BYTES, 0)
    text = None if b"\0" in data else data.decode(errors="replace")
    return facts | {"text": text, "is_cut": file.st_size > len(data)}


@contextmanager
def opened(task: Summary, path: str) -> Iterator[int]:
    with _root(task) as root:
        if not root.is_file(path):
            raise _absent()
        with root.open(path) as fd:
            yield fd
