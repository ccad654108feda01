"""Gives a regular file to a process as its input, and consumes only as much of it as the process reads.

A shell's `while read` loop shares the file's position with each command in it. The process gets a pipe, which
has to be filled ahead of it, so the position is left alone until it is known how much has been taken out.
"""

import fcntl
import os
import sys
import termios
from contextlib import suppress

from isolators.base import log
from isolators.base.loop import Loop

_CHUNK = 1 << 16


class FileInput:
    """Keeps a pipe filled from a file that can seek. `reader` is that pipe's other end."""

    def __init__(self, loop: Loop, file: int) -> None:
        self._loop, self._file = loop, file
        self._start, self._sent = os.lseek(file, 0, os.SEEK_CUR), 0
        self.reader, writer = os.pipe()
        self._writer: int | None = writer
        os.set_blocking(writer, False)
        loop.watch(writer, self._feed, writing=True)

    def _feed(self) -> None:
        assert self._writer is not None
        try:
            data = os.pread(self._file, _CHUNK, self._start + self._sent)
        except OSError as error:
            log.warning("the rest of the standard input cannot be read: %s", error.strerror)
            data = b""
        if not data:
            self._end_input()
            return
        with suppress(BlockingIOError):
            self._sent += os.write(self._writer, data)

    def _end_input(self) -> None:
        if (writer := self._writer) is not None:
            self._writer = None
            self._loop.unwatch(writer)
            os.close(writer)

    def close(self) -> None:
        """Moves the file's position past what the process has read."""
        self._end_input()
        unread = int.from_bytes(fcntl.ioctl(self.reader, termios.FIONREAD, bytes(4)), sys.byteorder)
        os.close(self.reader)
        os.lseek(self._file, self._start + max(self._sent - unread, 0), os.SEEK_SET)
