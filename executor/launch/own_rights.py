"""Keeps a job from reaching, through a launcher that is root, a path that its submitter could not read."""

import os
import stat
from collections.abc import Callable, Collection
from contextlib import suppress

from isolators.base.child import Child, Message, Send
from isolators.base.rootfs import Root
from isolators.edits import User
from isolators.errors import Invalid

# A folder with one of these is an image whose blobs the launcher reads. Any other is a root filesystem.
_INDEXES = "index.json", "manifest.json"


class _Allowed(Message):
    pass


def _is_the_operators_rootfs(path: str, found: os.stat_result) -> bool:
    """Such a folder may hold files that its users cannot read. They stay closed to the task's user too."""
    is_closed = found.st_uid == 0 and not os.access(path, os.W_OK) and not os.access(f"{path}/etc", os.W_OK)
    return is_closed and not any(os.path.lexists(f"{path}/{name}") for name in _INDEXES)


def _can_read_all_in(path: str) -> bool:
    def give_up(error: OSError) -> None:
        raise error

    files = (f"{folder}/{name}" for folder, _, names in os.walk(path, onerror=give_up) for name in names)
    return all(os.path.islink(file) or os.access(file, os.R_OK) for file in files)


def holds_for(user: User, test: Callable[[], object], fds: Collection[int] = ()) -> bool:
    """Whether `test` passes with the user's ids. It runs in a child that has only the descriptors `fds`.

    The kernel is asked as that user, so that ACLs and a file server's own rules count."""

    def ask(send: Send) -> None:
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)
        with suppress(OSError):
            if test():
                send(_Allowed())

    with Child(ask, "check the submitter's rights", _Allowed, fds) as child:
        return any(child.messages(None))


def unreadable(user: User, path: str, *, is_image: bool) -> Invalid:
    problem = f"user {user.uid}, who submitted the job, cannot read {'all of ' * is_image}{path}"
    return Invalid(problem, "Name a path that exists, and that you can read.")


def check_readable(user: User, shown: str, path: str, fd: int, *, is_image: bool) -> None:
    """Refuses the open file or folder `fd` unless the user can reach it by `path`, and read it.

    The launcher reads inside an image that is a folder, so the user must be able to read all of that."""

    def can_read() -> bool:
        own, found = f"/proc/self/fd/{os.open(path, os.O_PATH)}", os.fstat(fd)
        is_whole = not (is_image and stat.S_ISDIR(found.st_mode)) or _is_the_operators_rootfs(own, found)
        is_same = os.path.samestat(os.stat(own), found)
        return is_same and os.access(own, os.R_OK) and (is_whole or _can_read_all_in(f"{own}/"))

    if not holds_for(user, can_read, [fd]):
        raise unreadable(user, shown, is_image=is_image)


def can_reach(user: User, rootfs: Root, path: str) -> bool:
    """Whether the user may pass through every folder on the way to a path of the task's."""
    top = os.open(rootfs.path, os.O_PATH)
    try:
        return holds_for(user, lambda: Root(f"/proc/self/fd/{top}").find(path), [top])
    finally:
        os.close(top)
