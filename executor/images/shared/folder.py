"""The shared store's layout, and the checks that only root can have written what is in it.

STORE/ID-HASH/image.sqsh     an image. Whoever runs it holds a shared lock, and whoever removes it the other.
              used           its time is the image's last use on any host
              claim.N        the Nth claim to publish the image
              partial.NAME   what a claim's holder is writing
              damaged.NAME   a withdrawn image.sqsh, which stays until no task runs it
"""

import fcntl
import os
import re
import stat
from contextlib import suppress
from pathlib import PurePath

from executor.images.reference import short_digest
from isolators.base import mount_table, storage
from isolators.errors import Failure

IMAGE, USED, CLAIM, PARTIAL, DAMAGED = "image.sqsh", "used", "claim.", "partial.", "damaged."
NEEDS_LOCKS = "Mount it with locks that all hosts see, which NFS has by default and Lustre with `flock`."

# A release that changes the files changes this too, so that it and older releases keep to their own.
_FORMAT = 1
_KEY = re.compile(r"[0-9a-f]{64}-[0-9a-f]{32}")
_WRITABLE_BY_OTHERS = 0o022
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}


def key_of(repository: str, image_id: str) -> str:
    """Returns the name of an image's folder.

    An image only claims its layers, so its id alone would let anyone get a private image's files by pushing
    a copy of its config. A file therefore serves only the repository that supplied it."""
    return f"{image_id}-{short_digest(f'{_FORMAT} {repository}')}"


def keys_in(store: str) -> list[str]:
    return sorted(filter(_KEY.fullmatch, os.listdir(store)))


def is_only_roots(found: os.stat_result) -> bool:
    return found.st_uid == 0 and not found.st_mode & _WRITABLE_BY_OTHERS


def _check_folder(path: str, *, may_be_sticky: bool = False) -> None:
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode):
        raise Failure(f"{path} is a link or a file", "Set images.shared_store to a folder's real path.")
    # In a sticky folder, such as /tmp, nobody else can rename an entry of root's.
    is_sticky = may_be_sticky and found.st_uid == 0 and found.st_mode & stat.S_ISVTX
    if not is_only_roots(found) and not is_sticky:
        raise Failure(
            f"someone other than root can write to {path}",
            "Give it to root, with the mode 755. An NFS export needs no_root_squash.",
        )


def check_store(store: str) -> mount_table.Mounted | None:
    """Refuses a store that anyone but root could change, or whose locks other hosts would not see.

    Returns the store's mount. Once this has passed, a path in the store cannot be swapped by a user."""
    try:
        for above in reversed(PurePath(store).parents):
            _check_folder(str(above), may_be_sticky=True)
        _check_folder(store.rstrip("/"))
    except FileNotFoundError as error:
        raise Failure(f"{error.filename} does not exist", "Mount or make it, as root.") from error
    fd = os.open(store, os.O_PATH)
    try:
        mounted = mount_table.of_descriptor(fd)
    finally:
        os.close(fd)
    if mounted and (options := _LOCAL_LOCKS.intersection(mounted.options)):
        raise Failure(f"{mounted.path} is mounted with {min(options)}", NEEDS_LOCKS)
    return mounted


def image_folder(store: str, key: str) -> str:
    """Returns the path of an image's folder, which need not exist."""
    with suppress(FileNotFoundError):
        _check_folder(f"{store}/{key}")
    return f"{store}/{key}"


def names_in(folder: str, prefix: str = "") -> list[str]:
    with suppress(FileNotFoundError):
        return [name for name in os.listdir(folder) if name.startswith(prefix)]
    return []


def try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove_unless_in_use(path: str) -> bool:
    """Removes an image's file unless a task on any host has it, and returns whether the file is gone."""
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.lstat(path).st_mode):
            storage.remove_tree(path)
            os.unlink(path)
            return True
        # NFS gives an exclusive lock only on a file that is open for writing.
        with open(path, "r+b", buffering=0) as file:
            if not try_lock(file.fileno(), fcntl.LOCK_EX):
                return False
            os.unlink(path)
    return True


def withdraw(folder: str) -> None:
    """Takes a damaged image out of use. The caller holds the claim, so no good file has taken its place."""
    with suppress(FileNotFoundError):
        os.rename(f"{folder}/{IMAGE}", aside := f"{folder}/{DAMAGED}{storage.random_name()}")
        remove_unless_in_use(aside)


def note_use(folder: str) -> None:
    """Marks the image as used just now. On NFS the time is the server's, so no host's clock matters."""
    with suppress(OSError):
        os.close(os.open(path := f"{folder}/{USED}", os.O_WRONLY | os.O_CREAT, 0o600))
        os.utime(path)
