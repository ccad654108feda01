"""Keeps a job from reaching, through a launcher that is root, a path that its submitter could not read."""

import os
import stat
from contextlib import suppress

from isolators.base.child import Child, Message, Send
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


def check_readable(user: User, shown: str, path: str, fd: int, *, is_image: bool) -> None:
    """Refuses the open file or folder `fd` unless the user can reach it by `path`, and read it.

    The kernel is asked as that user, so that ACLs and a file server's own rules count. The launcher reads
    inside an image that is a folder, so the user must be able to read all of that."""

    def ask(send: Send) -> None:
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)
        with suppress(OSError):
            own, found = f"/proc/self/fd/{os.open(path, os.O_PATH)}", os.fstat(fd)
            is_whole = not (is_image and stat.S_ISDIR(found.st_mode)) or _is_the_operators_rootfs(own, found)
            is_same = os.path.samestat(os.stat(own), found)
            if is_same and os.access(own, os.R_OK) and (is_whole or _can_read_all_in(f"{own}/")):
                send(_Allowed())

    with Child(ask, "check the submitter's rights", _Allowed, [fd]) as child:
        if not any(child.messages(None)):
            what = f"all of {shown}" if is_image and os.path.isdir(f"/proc/self/fd/{fd}") else shown
            raise Invalid(
                f"user {user.uid}, who submitted the job, cannot read {what}", "Name a path that you can."
            )
