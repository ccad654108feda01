"""Runs one plan's processes in the container, with their logs."""

import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from executor.backends.container import Container, Exec
from executor.job.keys.program import argv_of
from executor.job.keys.supervision import LogSettings, ProcessSpec
from executor.state.history import LOGS_FOLDER
from executor.state.traces import RunEvent, TraceFile
from executor.supervisor.first_streams import FirstStreams
from executor.supervisor.logs import LogFile
from executor.supervisor.planner import Planner
from executor.supervisor.streams import Relay, Streams
from isolators.base import log
from isolators.base.loop import Loop, Timer

_STREAMS = ("stdout", "stderr")
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGKILL


class ProcessEnding(NamedTuple):
    """How one run of a process ended."""

    name: str
    code: int
    error: str
    stderr_tail: str
    out_of_memory: bool

    @property
    def exit_code(self) -> int:
        return self.code if self.code >= 0 else 128 - self.code

    @property
    def signal(self) -> str | None:
        """The name of the signal that ended the process, if any did.

        A shell exits with 128 plus the signal that ended its program. Only a crash or a kill is read from
        such a code, because programs exit with the other signals' codes on purpose."""
        if self.error or not (self.code < 0 or self.code - 128 in _CRASHES):
            return None
        names = {number.value: number.name for number in signal.Signals}
        return names.get(number := self.exit_code - 128, f"signal {number}")

    def __str__(self) -> str:
        if self.error:
            return f"could not start: {self.error}"
        if self.code < 0:
            return f"was ended by {self.signal}"
        if self.signal:
            return f"exited with status {self.code}, as a shell does when {self.signal} ends its program"
        return f"exited with status {self.code}"


class Wiring(NamedTuple):
    """Where the output of a task's processes goes."""

    streams: Streams
    sandbox_fd: int
    logs: LogSettings
    command_logs_fd: int | None
    """Where a copy of a single command's output is kept, if its console is not kept already."""
    is_single_command: bool
    tty: bool
    masked: Callable[[str, slice], str]
    first_streams: FirstStreams
    runs: TraceFile | None = None
    """Takes each run's start and end, for a job of several processes or one that may restart."""
    waits_for_reader: bool = True
    """Whether to hold back new runs while much output is waiting for the console's reader."""
    takes_input: bool = False


class ProcessRunner:
    """Starts the processes that the planner names, and tells the planner when each has ended."""

    def __init__(
        self,
        loop: Loop,
        container: Container,
        planner: Planner,
        wiring: Wiring,
        oom_kills: Callable[[], int],
        on_started: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        self._loop, self._container, self.planner, self._wiring = loop, container, planner, wiring
        self._oom_kills, self._on_started, self._on_change = oom_kills, on_started, on_change
        self._seen_oom_kills = 0
        self.relays: list[Relay] = []
        self._shown_by_closed = 0
        self.running: dict[str, Exec] = {}
        self.endings: dict[str, ProcessEnding] = {}
        self._timer: Timer | None = None
        self._halted = False

    def advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._wiring.waits_for_reader and self._wiring.streams.holds_back(self.advance):
            self._on_change()
            return
        while not self._halted and (spec := self.planner.start_next(time.monotonic())):
            self._spawn(spec)
        if not self._halted and (when := self.planner.next_start()) is not None:
            self._timer = self._loop.after(when - time.monotonic(), self.advance)
        self._on_change()

    @property
    def shown(self) -> int:
        """The number of bytes that this runner's processes have sent to the console."""
        return self._shown_by_closed + sum(relay.shown for relay in self.relays)

    def halt(self) -> None:
        """Starts no more processes. Those that are running are left alone."""
        self._halted = True
        if self._timer:
            self._timer.cancel()

    def _command_log(self, name: str) -> LogFile | None:
        folder = self._wiring.command_logs_fd
        return None if folder is None else LogFile(folder, (), name, self._wiring.logs, goes_on=True)

    def _relay_the_inits_output(self) -> None:
        """Passes on what is written to the init's streams, if no command shares them."""
        wiring = self._wiring
        if pipes := wiring.first_streams.take_pipes():
            files = [self._command_log(name) if wiring.tty else None for name in _STREAMS[: len(pipes)]]
            to_console = wiring.tty or wiring.logs.destination in ("console", "both")
            for fd in wiring.streams.outputs(to_console, files, pipes)[0]:
                os.close(fd)

    def _connect(self, spec: ProcessSpec) -> tuple[list[int], list[Relay]]:
        wiring = self._wiring
        if wiring.is_single_command:
            files = [self._command_log(name) for name in _STREAMS[: 1 if wiring.streams.are_one_file else 2]]
            outputs, relays = wiring.streams.outputs(True, files, wiring.first_streams.take_pipes())
            # A command that is PID 1 has its input already.
            needs_input = wiring.takes_input and self._container.has_init
            stdin = wiring.streams.input() if needs_input else os.open(os.devnull, os.O_RDONLY)
            return [stdin, *outputs], relays
        settings = spec.logs or wiring.logs
        destination = settings.destination or wiring.logs.destination
        folders = LOGS_FOLDER, spec.name, str(self.planner.runs[spec.name] - 1)
        to_file = destination in ("file", "both")
        files = [
            LogFile(wiring.sandbox_fd, folders, name, settings) if to_file else None for name in _STREAMS
        ]
        outputs, relays = wiring.streams.outputs(destination in ("console", "both"), files)
        return [os.open(os.devnull, os.O_RDONLY), *outputs], relays

    def _note_run(self, name: str, exit_code: int | None = None, ending: str | None = None) -> None:
        if self._wiring.runs:
            run = self.planner.runs[name] - 1
            self._wiring.runs.add(RunEvent(time.time(), name, run, exit_code, ending, self._halted))

    def _spawn(self, spec: ProcessSpec) -> None:
        log.info("starting %s, run %d", spec.name, self.planner.runs[spec.name])
        self._note_run(spec.name)
        stdio, relays = (None, []) if self._wiring.tty else self._connect(spec)
        self._relay_the_inits_output()

        # An earlier process's relays stay open for as long as a child that it left behind holds the pipes.
        self._shown_by_closed += sum(relay.shown for relay in self.relays if not relay.is_open)
        self.relays = [relay for relay in self.relays if relay.is_open] + relays

        def started(process: Exec) -> None:
            if process.terminal is not None:
                streams, with_input = self._wiring.streams, self._wiring.takes_input
                log_file = self._command_log("stdout")
                relays.append(streams.attach_terminal(process.terminal, log_file, with_input=with_input))
            self._on_started()

        argv = None if self._wiring.is_single_command else argv_of(spec.command)
        try:
            on_exit = partial(self._ended, spec.name, relays)
            if self._container.has_init:
                process = self._container.spawn(argv, stdio, on_exit, env=spec.env, on_start=started)
            else:
                listener = self._wiring.first_streams.terminal_listener
                process = self._container.start_first(listener, on_exit, started)
            self.running[spec.name] = process
        finally:
            for fd in stdio or ():
                os.close(fd)

    def _ended(self, name: str, relays: list[Relay], code: int) -> None:
        process = self.running.pop(name)
        for relay in relays:
            relay.drain()
        is_oom = False
        if code and (kills := self._oom_kills()) > self._seen_oom_kills:
            self._seen_oom_kills, is_oom = kills, True
        tail = self._wiring.masked(*relays[-1].tail()).strip() if code and relays else ""
        self.endings[name] = ending = ProcessEnding(name, code, process.error, tail, is_oom)
        log.info("%s %s", name, ending)
        self._note_run(name, ending.exit_code, str(ending))
        if not self._halted:
            self.planner.ended(name, time.monotonic(), ok=code == 0, by_signal=code < 0 and not is_oom)
        self.advance()
