"""Measures what a task has written. This looks at many files, so it runs in a child."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from isolators.base.storage import list_folder, mount_of, read_text
from isolators.errors import Failure

_BLOCK = 512


def in_folders(folders: Iterable[str]) -> int:
    pending = [(path, os.stat(path).st_dev) for path in folders if os.path.isdir(path)]
    linked, total = set[int](), 0
    while pending:
        folder, device = pending.pop()
        try:
            for entry in os.scandir(folder):
                if (found := entry.stat(follow_symlinks=False)).st_dev != device or found.st_ino in linked:
                    continue
                total += found.st_blocks * _BLOCK
                if entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, device))
                elif found.st_nlink > 1:
                    linked.add(found.st_ino)
        except OSError as error:
            # Files come and go meanwhile. But a path too long to follow could hide any amount.
            if error.errno == errno.ENAMETOOLONG:
                raise Failure(
                    "the task's folders nest too deep for its disk use to be measured", ""
                ) from error
    return total


def _held_files(pid: int) -> Iterator[str]:
    """Yields the links in /proc to the files that a process has open, or has mapped and deleted.

    The process's first thread shows nothing once it has ended, so a live thread is looked for."""
    with suppress(OSError):
        threads = (f"/proc/{thread}" for thread in list_folder(f"/proc/{pid}/task"))
        live = next((thread for thread in threads if list_folder(f"{thread}/fd")), f"/proc/{pid}")
        yield from (f"{live}/fd/{number}" for number in list_folder(f"{live}/fd"))
        for line in read_text(f"{live}/maps").splitlines():
            if line.endswith("(deleted)"):
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                yield f"{live}/map_files/{start:x}-{end:x}"


def unlinked(pids: Iterable[int], mount_points: Iterable[str]) -> int:
    """Returns the bytes in files on those mounts that are deleted, but that these processes still hold."""
    mounts, sizes = set[str](), dict[tuple[int, int], int]()
    for path in mount_points:
        with suppress(OSError):
            mounts.add(mount_of(path))
    for link in (link for pid in pids for link in _held_files(pid)):
        with suppress(OSError):
            if os.readlink(link).endswith("(deleted)") and mount_of(link) in mounts:
                found = os.stat(link)
                if stat.S_ISREG(found.st_mode) and not found.st_nlink:
                    sizes[found.st_dev, found.st_ino] = found.st_blocks * _BLOCK
    return sum(sizes.values())
