"""Reads and makes folders in `resume` on behalf of a task's user.

The launcher may be root, the job chooses the names, and other users write to the same storage. So every step
starts from a held descriptor, no link is followed, and only what has just been made is given an owner.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from executor.launch.resume import locks
from isolators.base.child import Child, Message, Send
from isolators.edits import User
from isolators.errors import Invalid

_LONGEST_NOTE = 1024
_ANOTHER_PLACE = "give the job another name, `resume_key` or `resume`"


class _Allowed(Message):
    pass


def _may(user: User, fd: int, mode: int) -> bool:
    """Whether the user has that access to a folder. The kernel is asked as that user, so that ACLs and a file
    server's own rules count."""
    if user.uid == os.geteuid():
        return os.access(".", mode, dir_fd=fd, effective_ids=True)

    def ask(send: Send) -> None:
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)
        if os.access(".", mode, dir_fd=fd):
            send(_Allowed())

    with Child(ask, "check who may use the resume folder", _Allowed, [fd]) as child:
        return any(child.messages(None))


def read_note(fd: int) -> str:
    return os.pread(fd, _LONGEST_NOTE, 0).decode(errors="replace")


def settle_note(fd: int, path: str, text: str) -> str:
    """Writes the text unless the file has one already, and returns the text that stands."""
    with locks.gate(fd, path):
        if not read_note(fd):
            os.pwrite(fd, text.encode(), 0)
            os.fsync(fd)
        return read_note(fd)


@contextmanager
def _usual_umask() -> Iterator[None]:
    """Sets the umask to 022, so that a new file has its final mode at once. A launch that is killed then
    leaves nothing that others cannot read."""
    earlier = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(earlier)


class Folder:
    """An open folder in `resume`. `path` is for messages, and `user` is the task's, as the launcher sees it.

    Its descriptors stay open until the launcher ends."""

    def __init__(self, fd: int, path: str, user: User) -> None:
        self.fd, self.path, self._user = fd, path, user

    @property
    def owner(self) -> int:
        return os.fstat(self.fd).st_uid

    def require(self, mode: int) -> None:
        """Refuses the task unless its user has that access, such as os.X_OK, to this folder."""
        if not _may(self._user, self.fd, mode):
            found, verb = os.fstat(self.fd), "write to" if mode & os.W_OK else "enter"
            raise Invalid(
                f"the task's user may not {verb} {self.path}, which has the owner {found.st_uid} and the "
                f"mode {stat.S_IMODE(found.st_mode):03o}",
                f"Run the job as that owner, have the owner open the folder to it, or {_ANOTHER_PLACE}.",
            )

    def _find(self, name: str) -> int | None:
        try:
            return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.fd)
        except FileNotFoundError:
            return None

    def _not_a(self, kind: str, name: str, found: os.stat_result) -> Invalid:
        what = "a link, which gpuexec does not follow" if stat.S_ISLNK(found.st_mode) else f"not a {kind}"
        return Invalid(f"{self.path}/{name} is {what}", f"Remove it, or {_ANOTHER_PLACE}.")

    def child(self, name: str) -> "Folder | None":
        """Opens a folder in this folder, or returns None if there is nothing of that name."""
        if (fd := self._find(name)) is None:
            return None
        if not stat.S_ISDIR((found := os.fstat(fd)).st_mode):
            raise self._not_a("folder", name, found)
        return Folder(fd, f"{self.path}/{name}", self._user)

    def _made(self, name: str) -> "Folder":
        if (folder := self.child(name)) is None:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), f"{self.path}/{name}")
        return folder

    def make_parent(self, name: str) -> "Folder":
        """Opens or makes a key's folder. A new folder stays the launcher's, so that a task cannot remove the
        lock files in it."""
        with suppress(FileExistsError), _usual_umask():
            os.mkdir(name, 0o755, dir_fd=self.fd)
        return self._made(name)

    def _give(self, fd: int) -> None:
        if self._user.uid != os.geteuid():
            os.fchown(fd, self._user.uid, self._user.gid)

    def make_for_user(self, name: str) -> "Folder":
        """Makes a folder for the task's user. The folder gets its name only once it is the user's.

        The caller must keep other launches from making the same folder, since a rename would replace one that
        is still empty."""
        staging = f".{name}.new"
        # A launch that was killed here may have left its staging folder.
        with suppress(FileNotFoundError):
            os.rmdir(staging, dir_fd=self.fd)
        with _usual_umask():
            os.mkdir(staging, 0o755, dir_fd=self.fd)
        try:
            fd = os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.fd)
            # Whoever can write to this folder could have put another in the new one's place.
            is_ours = os.fstat(fd).st_uid in (os.geteuid(), self._user.uid) and not os.listdir(fd)
            if self._user.uid != os.geteuid() and not is_ours:
                raise Invalid(
                    f"a folder that root has just made in {self.path} is not root's",
                    "Export the storage to this host with no_root_squash, or run gpuexec as the task's user.",
                )
            self._give(fd)
            os.rename(staging, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        finally:
            with suppress(OSError):
                os.rmdir(staging, dir_fd=self.fd)
        return self._made(name)

    def _open_file(self, name: str, flags: int) -> int | None:
        """Opens a file, or returns None if it is absent. Only a plain file with no other name is opened,
        because opening a device could have effects."""
        if (handle := self._find(name)) is None:
            return None
        if not stat.S_ISREG((found := os.fstat(handle)).st_mode) or found.st_nlink > 1:
            raise self._not_a("plain file", name, found)
        try:
            return os.open(f"/proc/self/fd/{handle}", flags)
        except OSError as error:
            error.filename = f"{self.path}/{name}"
            raise

    def read(self, name: str) -> str:
        """Returns the text of a note, or an empty string if there is no such file."""
        fd = self._open_file(name, os.O_RDONLY)
        return "" if fd is None else read_note(fd)

    def open_own(self, name: str, mode: int) -> int:
        """Opens a note or a lock file for writing. A new file is the user's, so that a later run without root
        can use it."""
        try:
            with _usual_umask():
                made = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode, dir_fd=self.fd)
        except FileExistsError:
            if (fd := self._open_file(name, os.O_RDWR)) is None:
                raise
            return fd
        self._give(made)
        return made

    def settle(self, name: str, text: str) -> str:
        """Makes a note that anyone may read, unless the note exists, and returns the text that stands."""
        return self.read(name) or settle_note(self.open_own(name, 0o644), f"{self.path}/{name}", text)
