"""Writes tasks' output: unchanged for one instance, and line by line with a prefix for several."""

import os
import select
import threading
from collections.abc import Callable

from isolators.base import log

_LONGEST_LINE = 64 << 10


class Writer:
    """Writes the stdout or the stderr of one task, with its instance's prefix on each line if it has one."""

    def __init__(self, send: Callable[[bytes], None], prefix: bytes, is_terminal: bool) -> None:
        self._send, self._prefix, self._is_terminal, self._partial = send, prefix, is_terminal, b""

    def write(self, data: bytes) -> None:
        if not self._prefix:
            self._send(data)
            return
        *lines, self._partial = (self._partial + data).split(b"\n")
        # A progress bar never ends its line, and redrawing it would wipe another instance's.
        if self._is_terminal and (cut := self._partial.rfind(b"\r", 0, -1)) > 0:
            lines, self._partial = [*lines, self._partial[:cut]], self._partial[cut + 1 :]
        if len(self._partial) > _LONGEST_LINE:
            lines, self._partial = [*lines, self._partial], b""
        if self._is_terminal:
            lines = [line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines]
        self._send(b"".join(self._prefix + line + b"\n" for line in lines))

    def close(self) -> None:
        if self._partial:
            self.write(b"\n")


class Display:
    """The client's standard output and error, as a job's instances share them."""

    def __init__(self, *, prefixed: bool) -> None:
        self._prefixed, self._lock = prefixed, threading.Lock()
        self.above_table: Callable[[bytes], None] | None = None
        """While a live table is on the terminal, this function takes the output that is meant for the
        terminal."""
        self.error: OSError | None = None

    @property
    def is_broken(self) -> bool:
        return self.error is not None

    def writer(self, name: str, number: int) -> Writer:
        fd, prefix = 2 if name == "stderr" else 1, f"[{number}] " if self._prefixed else ""
        return Writer(lambda data: self._write(fd, data), prefix.encode(), os.isatty(fd))

    def _write(self, fd: int, data: bytes) -> None:
        with self._lock:
            while data and not self.error:
                try:
                    if self.above_table and os.isatty(fd):
                        self.above_table(data)
                        return
                    data = data[os.write(fd, data) :]
                except BlockingIOError:
                    select.select([], [fd], [])
                except OSError as error:
                    self.error = error
                    if not isinstance(error, BrokenPipeError):
                        log.error("cannot write the output: %s. `gpuexec logs` has it.", error.strerror)
