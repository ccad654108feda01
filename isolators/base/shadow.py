"""Adds to a folder without the host seeing it."""

import os
from collections.abc import Collection

from isolators.base import linux


def shadow(folder: str, leave_out: Collection[str] = ()) -> None:
    """Covers a folder with a tmpfs that holds the same entries, so that more can be added unseen by the
    host. Writes inside the old entries still reach the host."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        linux.mount("tmpfs", folder, "tmpfs", options="mode=755")
        for name in set(os.listdir(fd)) - set(leave_out):
            source, target = f"/proc/self/fd/{fd}/{name}", f"{folder}/{name}"
            if os.path.islink(source):
                os.symlink(os.readlink(source), target)
            else:
                (os.mkdir if os.path.isdir(source) else os.mknod)(target)
                # Bound by name, an automounted folder would be mounted now, from a server that may be down.
                entry = os.open(source, os.O_PATH)
                try:
                    linux.bind(f"/proc/self/fd/{entry}", target)
                finally:
                    os.close(entry)
    finally:
        os.close(fd)
