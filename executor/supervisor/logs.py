"""Writes and rotates the log files of a task's processes.

The task can write to the logs' folder, so logs are made beneath a held descriptor, as new regular files,
following no link.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from executor.job.keys.supervision import LogSettings
from isolators.base import log

SNOOZE_FILE = ".healthchecksnooze"

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def open_beneath(top_fd: int, names: Sequence[str], *, create: bool = False) -> int:
    fd = os.dup(top_fd)
    for name in names:
        try:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
            inner = os.open(name, _FOLDER, dir_fd=fd)
            if create:
                os.fchmod(inner, 0o755)
        finally:
            os.close(fd)
        fd = inner
    return fd


class LogFile:
    """One stream's log, which is rotated when it grows too large.

    A log that cannot be written is dropped with one warning; it never stops the task.
    """

    def __init__(
        self, top_fd: int, folders: Sequence[str], name: str, settings: LogSettings, *, goes_on: bool = False
    ) -> None:
        """`goes_on` adds to an earlier run's file, and is only for a folder that the task cannot write."""
        self._name, self._settings, self._size = name, settings, 0
        self._folder_fd: int | None = None
        self._fd: int | None = None
        try:
            self._folder_fd = open_beneath(top_fd, folders, create=True)
            if goes_on:
                self._fd = os.open(
                    name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644, dir_fd=self._folder_fd
                )
                os.fchmod(self._fd, 0o644)
                self._size = os.fstat(self._fd).st_size
            else:
                self._create()
        except OSError as error:
            self._give_up(error)

    def _create(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._name, dir_fd=self._folder_fd)
        self._fd = os.open(
            self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, dir_fd=self._folder_fd
        )
        os.fchmod(self._fd, 0o644)
        self._size = 0

    def _rotate(self, fd: int) -> None:
        self._fd = None
        os.close(fd)
        for number in range(self._settings.backups, 0, -1):
            newer = f"{self._name}.{number - 1}" if number > 1 else self._name
            with suppress(FileNotFoundError):
                os.rename(
                    newer, f"{self._name}.{number}", src_dir_fd=self._folder_fd, dst_dir_fd=self._folder_fd
                )
        self._create()

    def write(self, data: bytes) -> None:
        if self._fd is None:
            return
        try:
            self._size += len(data)
            while data:
                data = data[os.write(self._fd, data) :]
            if 0 < self._settings.max_size <= self._size:
                self._rotate(self._fd)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        log.warning("the rest of a %s log is lost: %s", self._name, error.strerror)
        self.close()

    def close(self) -> None:
        for fd in (self._fd, self._folder_fd):
            if fd is not None:
                os.close(fd)
        self._fd = self._folder_fd = None
