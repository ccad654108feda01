"""Connects a task to this process's standard input, output and error.

Pipes, sockets and terminals are handed over as they are. A regular file is relayed through a pipe:
given the file itself, a task could reopen it through /proc to rewrite or truncate it, and the runtime
would give it to the task's user.
"""

import logging
import os
import stat
from contextlib import suppress
from functools import partial

from executor.loop import Loop

log = logging.getLogger("gpuexec")

_CHUNK = 1 << 16


class Stdio:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._outputs: dict[int, int] = {}
        self._input: int | None = None
        self._unsent = b""
        self._warned = False
        self.for_task = [0, 1, 2]
        files = [os.fstat(fd) for fd in self.for_task]
        if stat.S_ISREG(files[0].st_mode):
            self.for_task[0], self._input = os.pipe()
            os.set_blocking(self._input, False)
        for fd in (1, 2):
            if fd == 2 and self._outputs and os.path.samestat(files[1], files[2]):
                # One pipe keeps the two streams in order.
                self.for_task[2] = self.for_task[1]
            elif stat.S_ISREG(files[fd].st_mode):
                reader, self.for_task[fd] = os.pipe()
                os.set_blocking(reader, False)
                self._outputs[reader] = fd

    def handed_over(self) -> None:
        for fd in set(self.for_task) - {0, 1, 2}:
            os.close(fd)
        for reader in self._outputs:
            self._loop.watch(reader, partial(self._relay_output, reader))
        if self._input is not None:
            self._loop.watch(self._input, self._relay_input, writing=True)

    def _relay_output(self, reader: int) -> None:
        if not self._copy(reader):
            self._loop.unwatch(reader)

    def _copy(self, reader: int) -> bool:
        data = os.read(reader, _CHUNK)
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._outputs[reader], rest) :]
        except OSError as error:
            if not self._warned:
                log.warning("some of the task's output is lost: %s", error.strerror)
                self._warned = True
        return bool(data)

    def _relay_input(self) -> None:
        assert self._input is not None
        try:
            self._unsent = self._unsent or os.read(0, _CHUNK)
            if self._unsent:
                self._unsent = self._unsent[os.write(self._input, self._unsent) :]
                return
        except BlockingIOError:
            return
        except OSError:
            pass  # The task has closed its input.
        self._close_input()

    def _close_input(self) -> None:
        if self._input is not None:
            self._loop.unwatch(self._input)
            os.close(self._input)
            self._input = None

    def close(self) -> None:
        """Relays what the task wrote last."""
        self._close_input()
        for reader in self._outputs:
            with suppress(BlockingIOError):
                while self._copy(reader):
                    pass
            self._loop.unwatch(reader)
            os.close(reader)
        self._outputs = {}
