"""Finds or makes the one folder in `resume` that is a task's, and takes hold of it.

A folder is KEY/LEAF or KEY/NUMBER. job/checkpoint.py says what a task's key and leaf are.
Beside the folders are small files, each written once:

KEY/.FOLDER.lock   is locked by whoever has FOLDER. A numbered folder's holds the leaf that has claimed it.
KEY/.LEAF.folder   names the numbered folder that this leaf has claimed, for when its instance number changes.
.JOB-ID.key        names the key of a job that has a name.
"""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from executor.job.checkpoint import JOB_ID, KEY, Checkpoint
from executor.job.request import TaskRequest
from executor.launch.resume import hold, locks
from executor.launch.resume.folders import Folder, settle_note
from isolators.base import log
from isolators.edits import User
from isolators.errors import Invalid, describe_os_error

_USE = os.R_OK | os.W_OK | os.X_OK
# A task that has just ended holds its folder for a moment longer.
_LEAST_PATIENCE = 5.0


class Held(NamedTuple):
    """The descriptors of a task's resume folder, and of the lock that keeps other tasks out."""

    folder: int
    lock: int


class _Place(NamedTuple):
    """A folder for checkpoints, which need not exist yet."""

    parent: Folder
    name: str

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}"

    def usable(self) -> Folder | None:
        """Opens the folder, or returns None if it does not exist. Raises if the task's user cannot use it."""
        if folder := self.parent.child(self.name):
            folder.require(_USE)
        return folder

    def claimant(self) -> str:
        """Returns the leaf that has claimed this numbered folder, or an empty string."""
        return self.parent.read(f".{self.name}.lock")

    def open_lock(self) -> int:
        """Opens the folder's lock file. Whoever can open that file can keep tasks out, so it is not made for
        a user who cannot use the folder."""
        self.usable()
        return self.parent.open_own(f".{self.name}.lock", 0o600)

    def claim(self, leaf: str) -> bool:
        """Gives this numbered folder to `leaf` for good, unless another leaf has it. Returns whether `leaf`
        has it."""
        return (self.claimant() or settle_note(self.open_lock(), self.path, leaf)) == leaf


def _entered(parent: Folder, user: User) -> Folder:
    """Returns `parent`, if the task's user may enter it.

    Root makes files for the task only in a folder of root's own, or where the task could make them itself. So
    in any other folder the user must be able to write too."""
    is_on_behalf = os.geteuid() not in (user.uid, parent.owner)
    parent.require(os.W_OK | os.X_OK if is_on_behalf else os.X_OK)
    return parent


def _key_in(top: Folder, key: str) -> str:
    """Returns the key to use. The id of a job that has a name stands for that name's key."""
    if re.fullmatch(JOB_ID, key) and not top.child(key):
        named = top.read(f".{key}.key")
        if re.fullmatch(KEY, named):
            return named
    return key


def _numbered(top: Folder, parent: Folder, path: str, user: User) -> _Place | None:
    """Returns the numbered place that `path` names: `N` in `parent`, or `KEY/N` if that folder exists."""
    if not (match := re.fullmatch(rf"(?:({KEY})/)?([0-9]+)", path)):
        return None
    if not match[1]:
        return _Place(parent, match[2])
    other = top.child(match[1])
    return _Place(other, match[2]) if other and _entered(other, user).child(match[2]) else None


def _choose(top: Folder, key: str, wanted: Checkpoint, user: User) -> _Place:
    """Picks the task's folder: its leaf's own, or a numbered folder that the leaf has claimed or can
    claim."""
    parent = _entered(top.make_parent(key), user)
    if wanted.leaf is None:
        return _Place(parent, str(wanted.number))
    own, pointer = _Place(parent, wanted.leaf), f".{wanted.leaf}.folder"
    if parent.child(wanted.leaf):
        return own
    if not parent.read(pointer):
        path = f"{wanted.older_key}/{wanted.number}" if wanted.older_key else str(wanted.number)
        numbered = _numbered(top, parent, path, user)
        if not (numbered and numbered.claim(wanted.leaf)):
            return own
        parent.settle(pointer, path)
        if wanted.is_unverified and numbered.usable():
            log.warning(
                "`resume_key` leads to %s by the instance's number alone: an older gpuexec made that folder, "
                "and did not record its parameter values",
                numbered.path,
            )
    numbered = _numbered(top, parent, parent.read(pointer), user)
    return numbered if numbered and numbered.claim(wanted.leaf) else own


def _warn_if_passed_over(top: Folder, doubtful: str, chosen: _Place) -> None:
    """Warns of an unclaimed numbered folder that has files, and that may hold this task's checkpoint."""
    key, _, number = doubtful.partition("/")
    # A folder that the task's user could not have used is no concern of this task's.
    with suppress(OSError, Invalid):
        if not (parent := top.child(key)):
            return
        parent.require(os.X_OK)
        older = _Place(parent, number)
        if older.path == chosen.path or older.claimant() or not (folder := older.usable()):
            return
        if os.listdir(f"/proc/self/fd/{folder.fd}"):
            log.warning(
                "%s is passed over: an older gpuexec made it, and did not record whose checkpoint it is. If "
                "it is this task's, stop the task and move its files to %s.",
                older.path,
                chosen.path,
            )


def _take(request: TaskRequest, wanted: Checkpoint, top: Folder, user: User) -> Held:
    locks.check_filesystem(top.fd)
    # The caller of `run` may open any folder to its task. A framework's job may not.
    if request.confinement:
        top.require(os.X_OK)
    key = _key_in(top, wanted.key)
    if request.submitter and not top.child(key):
        top.require(os.W_OK | os.X_OK)
    place = _choose(top, key, wanted, user)
    lock = place.open_lock()
    hold.take(lock, place.path, wanted.gang or request.id, max(request.resume_wait, _LEAST_PATIENCE))
    with locks.gate(lock, place.path):
        folder = place.usable() or place.parent.make_for_user(place.name)
    log.info("the resume folder is %s", place.path)
    if wanted.doubtful:
        _warn_if_passed_over(top, wanted.doubtful, place)
    if wanted.job_id:
        # A task can do without this note, as where it may write only below its key.
        with suppress(PermissionError, Invalid):
            if request.submitter:
                top.require(os.W_OK)
            top.settle(f".{wanted.job_id}.key", key)
    return Held(folder.fd, lock)


def take(request: TaskRequest, storage_path: str, user: User) -> Held:
    """Takes hold of the task's resume folder. `storage_path` is where the launcher reaches the job's
    `resume`."""
    assert request.checkpoint and request.job.resume
    # Under Mesos the job may know the storage only by a mount in its sandbox, which tells a user nothing.
    shown = request.job.resume if os.path.isabs(request.job.resume) else "RESUME"
    try:
        top = Folder(os.open(storage_path, os.O_PATH | os.O_DIRECTORY), shown, user)
        return _take(request, request.checkpoint, top, user)
    except OSError as error:
        raise Invalid(
            f"cannot make the task's folder in `resume`: {describe_os_error(error)}",
            "Name a folder that exists and that this host may write to, or give the job another name.",
        ) from error
