"""Moves a process's bytes without ever blocking the loop, in bounded memory.

A task gets pipes, never the supervisor's own regular files. It could reopen such a file through /proc to
rewrite it, and the runtime would make the task's user the file's owner.
"""

import fcntl
import os
import stat
import termios
from collections.abc import Callable, Sequence
from contextlib import suppress

from executor.supervisor.file_input import FileInput
from executor.supervisor.logs import LogFile
from executor.supervisor.outlet import Outlet
from isolators.base import log
from isolators.base.loop import Loop

_CHUNK = 1 << 16
_TAIL_BYTES = 1000
# What comes before the tail is kept too, to recognise the end of a secret by.
_KEPT_BYTES = 2 * _TAIL_BYTES
# More than a pipe or a terminal holds, so that a writer who never stops cannot keep a drain going.
_MOST_CHUNKS_DRAINED = 32
_READER_SECONDS = 5.0
_FIRST_KEY_PAUSE, _LONGEST_KEY_PAUSE = 0.02, 1.0

Pipe = tuple[int, int]
"""A pipe's reading end and its writing end."""


class Relay:
    """Copies a descriptor, which it owns, to an outlet and a log."""

    def __init__(
        self,
        loop: Loop,
        source: int,
        outlet: Outlet | None,
        log_file: LogFile | None = None,
        on_close: Callable[["Relay"], None] | None = None,
    ) -> None:
        self._loop, self._outlet, self._log_file, self._on_close = loop, outlet, log_file, on_close
        self._source: int | None = source
        self._is_file = not (
            os.isatty(source) or stat.S_ISFIFO(mode := os.fstat(source).st_mode) or stat.S_ISSOCK(mode)
        )
        self._last = b""
        self.shown = 0
        """The bytes that have gone to the outlet."""
        self._resume()

    def tail(self) -> tuple[str, slice]:
        """Returns the last text that was copied, and which part of that text to show."""
        before = self._last[:-_TAIL_BYTES].decode(errors="replace")
        return self._last.decode(errors="replace"), slice(len(before), None)

    def _resume(self) -> None:
        if self._source is not None and self._is_file:
            # epoll cannot watch a file, which is always ready.
            self._loop.after(0, self._on_ready)
        elif self._source is not None:
            self._loop.watch(self._source, self._on_ready)

    def _on_ready(self) -> None:
        self._copy()
        if self._source is not None and self._outlet and self._outlet.is_lagging:
            self._loop.unwatch(self._source)
            self._outlet.when_caught_up(self._resume)
        elif self._is_file:
            self._resume()

    def _copy(self) -> bool:
        if self._source is None:
            return False
        try:
            data = os.read(self._source, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            data = b""  # How a terminal says that its other end has closed.
        self._last = (self._last + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        self.shown += len(data) if self._outlet else 0
        for sink in (self._log_file, self._outlet):
            if sink and data:
                sink.write(data)
        # With its reader gone, the process should get SIGPIPE, as it would with no container.
        if not data or (self._outlet and self._outlet.has_no_reader):
            self.close()
        return bool(data)

    @property
    def is_open(self) -> bool:
        return self._source is not None

    def drain(self) -> None:
        for _ in range(_MOST_CHUNKS_DRAINED):
            if not self._copy():
                return

    def close(self) -> None:
        if (source := self._source) is not None:
            self._source = None
            self._loop.unwatch(source)
            os.close(source)
            if self._outlet:
                self._outlet.forget(self._resume)
            if self._log_file:
                self._log_file.close()
            if self._on_close:
                self._on_close(self)


class _EndOfInput:
    """Tells a terminal's readers that the input has ended, by typing its end-of-file key until it is closed.

    One key would not do. It ends only one read, it merely completes an unfinished line, and it is lost if a
    line editor changes the terminal's mode before reading it."""

    def __init__(self, loop: Loop, terminal: int, *, is_mid_line: bool) -> None:
        self._loop, self._terminal, self._is_mid_line = loop, terminal, is_mid_line
        self._type(_FIRST_KEY_PAUSE)

    def _type(self, pause: float) -> None:
        with suppress(OSError, termios.error):
            _, _, _, modes, _, _, keys = termios.tcgetattr(self._terminal)
            if self._is_mid_line and not modes & termios.ICANON:
                # A line editor takes the key for the end only on an empty line.
                os.write(self._terminal, b"\n")
                self._is_mid_line = False
            if (key := keys[termios.VEOF]) != b"\0":
                os.write(self._terminal, key)
        self._timer = self._loop.after(pause, lambda: self._type(min(2 * pause, _LONGEST_KEY_PAUSE)))

    def close(self) -> None:
        self._timer.cancel()


class Streams:
    """This process's standard streams, as the processes of a task share them."""

    def __init__(self, loop: Loop, *, is_detached: bool = False) -> None:
        """A detached task's output is only logged, and standard error takes only gpuexec's messages."""
        self._loop = loop
        self.are_one_file = not is_detached and os.path.samestat(os.fstat(1), os.fstat(2))
        self.outlets = Outlet(loop, 1), Outlet(loop, 1 if is_detached else 2)
        self._messages = Outlet(loop, 2) if is_detached else self.outlets[1]
        self._outputs: set[Relay] = set()
        self._inputs: list[Relay | FileInput | _EndOfInput] = []
        self._terminal: int | None = None
        self._terminal_mode: list[object] | None = None

    def show(self, line: str) -> None:
        """Takes gpuexec's own messages. While the reader is far behind, only the log file gets them."""
        if not self._messages.is_full:
            self._messages.write(log.encoded(line))

    def holds_back(self, resume: Callable[[], None]) -> bool:
        """Returns whether the reader is so far behind that no process should start until `resume` is called.

        What a run leaves in its pipes is taken in when the run ends, so a process that keeps restarting would
        otherwise fill the supervisor's memory."""
        if full := next((outlet for outlet in self.outlets if outlet.is_full), None):
            full.when_caught_up(resume)
        return full is not None

    def input(self, *, as_pipe: bool = False) -> int:
        """Returns a descriptor for a process's standard input, which the caller closes.

        With `as_pipe` that is a pipe with no name, whatever this process's own input is."""
        # A command that is run again goes on from where its last run stopped reading.
        self._stop_feeding()
        if stat.S_ISREG(os.fstat(0).st_mode):
            # A few filesystems have regular files that cannot seek.
            with suppress(OSError):
                self._inputs.append(file := FileInput(self._loop, 0))
                return os.dup(file.reader)
        elif not as_pipe or os.readlink("/proc/self/fd/0").startswith("pipe:"):
            return os.dup(0)
        reader, writer = os.pipe()
        self._feed(writer)
        os.close(writer)
        return reader

    def _feed(self, fd: int) -> None:
        outlet = Outlet(self._loop, fd, is_shared=False)
        # Closing tells a pipe's reader of the end, but not a terminal's. The end of the caller's own terminal
        # is a hang-up, which comes as a signal.
        needs_key = os.isatty(fd) and not os.isatty(0)

        def end() -> None:
            outlet.close()
            if needs_key and relay in self._inputs:
                assert self._terminal is not None
                is_mid_line = relay.tail()[0][-1:] not in ("", "\n", "\r")
                self._inputs.append(_EndOfInput(self._loop, self._terminal, is_mid_line=is_mid_line))

        def finish(_: Relay) -> None:
            if outlet.is_lagging:
                outlet.when_caught_up(end)
            else:
                end()

        self._inputs.append(relay := Relay(self._loop, os.dup(0), outlet, on_close=finish))

    def _stop_feeding(self) -> None:
        while self._inputs:
            self._inputs.pop().close()

    def _collect(self, source: int, outlet: Outlet | None, log_file: LogFile | None) -> Relay:
        os.set_blocking(source, False)
        self._outputs.add(relay := Relay(self._loop, source, outlet, log_file, self._outputs.discard))
        return relay

    def outputs(
        self, to_console: bool, log_files: Sequence[LogFile | None], pipes: Sequence[Pipe] = ()
    ) -> tuple[list[int], list[Relay]]:
        """Returns a process's stdout and stderr, which the caller closes, and their relays.

        They are new pipes, unless the caller gives one for each log."""
        pipes = pipes or [os.pipe() for _ in log_files]
        writers, relays = [], []
        for outlet, log_file, (reader, writer) in zip(self.outlets, log_files, pipes, strict=False):
            writers.append(writer)
            relays.append(self._collect(reader, outlet if to_console else None, log_file))
        # Given one log, the two streams share a pipe and so stay in order.
        return [writers[0], writers[1] if len(writers) > 1 else os.dup(writers[0])], relays

    def attach_terminal(self, terminal: int, log_file: LogFile | None, *, with_input: bool = True) -> Relay:
        if self._terminal is not None:
            # This terminal is left from the command's previous run.
            os.close(self._terminal)
            self._stop_feeding()
        self._terminal = os.dup(terminal)
        self.resize_terminal()
        if with_input:
            if os.isatty(0):
                import tty

                self._terminal_mode = self._terminal_mode or termios.tcgetattr(0)
                tty.setraw(0, termios.TCSANOW)
            self._feed(terminal)
        return self._collect(terminal, self.outlets[0], log_file)

    def resize_terminal(self) -> None:
        if self._terminal is not None and (ours := next(filter(os.isatty, (0, 1, 2)), None)) is not None:
            with suppress(OSError):
                fcntl.ioctl(
                    self._terminal, termios.TIOCSWINSZ, fcntl.ioctl(ours, termios.TIOCGWINSZ, bytes(8))
                )

    def drain(self) -> None:
        """Takes in what the processes wrote last."""
        self._stop_feeding()
        for relay in list(self._outputs):
            relay.drain()
            relay.close()

    def close(self, *, is_patient: bool) -> None:
        """Blocks until the reader has all of the output, as any program does; a pager may take its time.

        Unless `is_patient` is set, this gives up on a reader that has stopped."""
        lost = 0
        for outlet in dict.fromkeys((*self.outlets, self._messages)):
            lost += outlet.flush(None if is_patient else _READER_SECONDS)
            outlet.close()
        if self._terminal_mode:
            termios.tcsetattr(0, termios.TCSANOW, self._terminal_mode)  # type: ignore[arg-type]
        if not is_patient:
            log.never_block()
        if lost:
            log.warning("the output's reader has stopped, so its last %d bytes are dropped", lost)
