"""Shows each user's leases to all the others, on a host where root uses gpuexec.

Users do not trust each other, so there is no lock, which one of them could keep. A task publishes what it
means to take, and then looks whether another has done the same. Of two tasks, at least one sees the other.

    root/ID.json     only root can write here
    users/ID.json    the folder is sticky, so only a file's owner, whom the kernel names, can change it

What is read from `users/` is hostile data. Nothing of it is shown but the name of the file's owner.
"""

import os
import pwd
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from isolators.base import linux, storage, userns
from isolators.leasing.record import (
    NOT_SHARED,
    ROOTS_FOLDER,
    SHARED_FOLDER,
    USERS_FOLDER,
    Lease,
    ProcessId,
    own_shared_folder,
)

_MAX_BYTES, _LEAST_BYTES, _BYTES_FOR_EACH_USER = 64 << 10, 1 << 10, 2 << 20
_STATE_LINK = ".state-"
_MAX_PID = 1 << 22
_CLOCK_SLACK = 86400.0


class _Published(storage.Record):
    """All that others learn of a lease. A task's name is its user's own business."""

    since: float
    held: list[str]
    awaited: list[str]
    process: ProcessId
    """The lease counts only while this process lives, because other users cannot remove a stale file."""
    is_unkillable: bool = False
    needed: int = 0
    memory: int = 0
    is_promise: bool = False
    job: str | None = None
    """The holder, if that is a job in a queue. It is believed only of root."""


def start_sharing() -> None:
    storage.remove_file(NOT_SHARED)
    for folder, mode in (SHARED_FOLDER, 0o755), (ROOTS_FOLDER, 0o755), (USERS_FOLDER, 0o1777):
        # A folder that exists keeps its mode, because the operator may have limited it to a group.
        with suppress(FileExistsError):
            os.mkdir(folder)
            os.chmod(folder, mode)


def stop_sharing() -> None:
    storage.make_folder(os.path.dirname(NOT_SHARED))
    storage.write_atomically(NOT_SHARED, b"")
    storage.remove_tree(SHARED_FOLDER)


def _read(path: str) -> tuple[_Published, int] | None:
    """Returns a published lease and its owner's id, or None for anything but a small, whole record."""
    with suppress(OSError, ValueError, RecursionError):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if stat.S_ISREG((found := os.fstat(fd)).st_mode):
                return msgspec.json.decode(os.read(fd, _MAX_BYTES), type=_Published), found.st_uid
        except msgspec.DecodeError:
            pass
        finally:
            os.close(fd)
    return None


def publish(lease: Lease) -> None:
    """Shows a lease to the other users.

    A task's lease is tied to its supervisor. The first call for a task comes from its launcher, whose parent
    is that supervisor."""
    folder = own_shared_folder()
    path, partial = f"{folder}/{lease.task_id}.json", f"{folder}/.{storage.random_name()}"
    if (process := lease.process) is None:
        process = earlier[0].process if (earlier := _read(path)) else ProcessId.of(os.getppid())
    record = _Published(
        since=lease.since,
        held=lease.held,
        awaited=lease.awaited,
        process=process,
        is_unkillable=lease.is_unkillable,
        needed=lease.needed,
        memory=lease.memory,
        is_promise=lease.keeper is not None,
        job=lease.holder if lease.is_queues and folder == ROOTS_FOLDER else None,
    )
    try:
        with open(partial, "xb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(msgspec.json.encode(record))
        os.rename(partial, path)
    finally:
        storage.remove_file(partial)


def note_state_folder(state_dir: str) -> None:
    """Leaves a link to a user's state folder, by which root's `gpuexec usage` finds that user's ledger."""
    if own_shared_folder() == USERS_FOLDER:
        with suppress(OSError):
            found = os.stat(state_dir)
            os.symlink(state_dir, f"{USERS_FOLDER}/{_STATE_LINK}{found.st_dev}-{found.st_ino}")


def state_folders_of_users() -> Iterator[tuple[str, int]]:
    """Yields each path that `note_state_folder` was given, with the id of the user who gave it."""
    with suppress(OSError):
        for entry in os.scandir(USERS_FOLDER):
            if entry.name.startswith(_STATE_LINK):
                with suppress(OSError):
                    yield os.readlink(entry.path), entry.stat(follow_symlinks=False).st_uid


def _has_ended(process: ProcessId) -> bool:
    if not 0 < process.pid <= _MAX_PID:
        return True
    if not process.has_ended():
        return False
    # Where /proc hides other users' processes, only a signal tells that one is there.
    try:
        os.kill(process.pid, 0)
    except PermissionError:
        return bool(storage.read_text(f"/proc/{process.pid}/stat"))
    except ProcessLookupError:
        pass
    return True


def _holder(folder: str, uid: int, job: str | None) -> str:
    if folder == ROOTS_FOLDER:
        return job or "a task of root's"
    if uid == os.geteuid():
        return "a task of yours"
    # A user namespace gives all other users one id.
    if userns.is_inside() and uid == int(storage.read_text("/proc/sys/kernel/overflowuid") or 0):
        return "another user's task (`gpuexec gpus` says whose)"
    with suppress(KeyError):
        return f"a task of {pwd.getpwuid(uid).pw_name}'s"
    return f"a task of user {uid}'s"


def _names_within_quota(folder: str) -> Iterator[str]:
    """Yields no more of each owner's files than any user needs, so that nobody can slow all readers down."""
    left = defaultdict[int, int](lambda: _BYTES_FOR_EACH_USER)
    for name in storage.list_folder(folder):
        with suppress(OSError):
            found = os.lstat(f"{folder}/{name}")
            if stat.S_ISREG(found.st_mode):
                left[found.st_uid] -= max(found.st_size, _LEAST_BYTES)
                if left[found.st_uid] >= 0:
                    yield name


def others(own_ids: set[str]) -> Iterator[Lease]:
    """Yields the live published leases, less the caller's `own_ids`, and removes the stale ones it may."""
    own_folder, boot_id = own_shared_folder(), linux.boot_id()
    for folder in ROOTS_FOLDER, USERS_FOLDER:
        for name in _names_within_quota(folder) if folder == USERS_FOLDER else storage.list_folder(folder):
            if (found := _read(f"{folder}/{name}")) is None:
                continue
            record, uid = found
            if folder == own_folder and uid == os.geteuid() and name.removesuffix(".json") in own_ids:
                continue
            # Root's tasks can outlive their supervisors, and only their clean-up proves that they are gone.
            is_vouched_for = (folder == ROOTS_FOLDER and not record.is_promise) or record.is_unkillable
            if record.process.boot_id != boot_id or (not is_vouched_for and _has_ended(record.process)):
                with suppress(OSError):
                    os.unlink(f"{folder}/{name}")
                continue
            yield Lease(
                task_id=f"{folder}/{name}",
                holder=_holder(folder, uid, record.job),
                since=min(record.since, time.time() + _CLOCK_SLACK),
                held=record.held,
                awaited=record.awaited,
                needed=record.needed,
                memory=max(record.memory, 0),
                keeper=record.process if record.is_promise else None,
                is_unkillable=record.is_unkillable,
            )
