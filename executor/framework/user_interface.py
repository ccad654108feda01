"""The user's side of a client: what it shows of a job, and what the user's signals ask of it."""

import os
import queue
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from enum import Enum, auto
from functools import partial

from executor.framework import wording
from executor.framework.access import Access
from executor.framework.agent_files import AgentFiles
from executor.framework.backlog import Backlog
from executor.framework.display import Display
from executor.framework.instance import LIVE, Fate, Instance, State
from executor.framework.output import Output
from executor.framework.progress import Progress
from executor.framework.record import JobRecord
from executor.framework.wire import SchedulerEvent
from isolators.base import log, programs
from isolators.errors import EXIT_LAUNCH_FAILED, Failure

TICK_SECONDS = 0.2
_AGENT_RESTART_SECONDS = 15.0
_READER_SECONDS = 5.0
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT

# An announcement is always shown and is not marked as a warning, which is how errors are logged.
announce = log.error


class Mode(Enum):
    """What the client has attached to the job for."""

    FOLLOW = auto()
    """Shows the job's output until the job is over. SIGINT or SIGTERM stops the job."""
    WATCH = auto()
    """Shows the job's output until the job is over, and no signal stops the job."""
    DETACH = auto()
    """Leaves once every instance that can start now has started."""
    START = auto()
    """Leaves once the job runs, however long that takes. Until then, every signal stops the job."""
    BACKGROUND = auto()
    STOP = auto()
    """Launches nothing, and leaves once the instances that were asked to stop have stopped."""

    @property
    def shows_output(self) -> bool:
        return self in (Mode.FOLLOW, Mode.WATCH)


class UserInterface:
    """Shows a job's output and changes to the user, and turns the user's signals into a stop or a leaving.

    It lasts for a whole command, which may first watch another client and then take that client's place."""

    def __init__(self, record: JobRecord, mode: Mode, *, says_id: bool = False) -> None:
        self._record, self.mode, self._says_id = record, mode, says_id
        self._access = Access(record.stored.destination)
        self._display = Display(prefixed=record.job.instances > 1)
        self._output, self._backlog = Output(self._display), Backlog()
        self._whereabouts: dict[int, str | None] = {}
        self.inbox: queue.SimpleQueue[SchedulerEvent | Failure | int] = queue.SimpleQueue()
        """Both signals and the master's events are put here, so that one wait serves both."""
        self.signals: list[int] = []
        self._wants_to_leave = False
        # The output of each agent is read on a connection of its own.
        programs.allow_more_files(record.job.instances)

    @contextmanager
    def present(self) -> Iterator[None]:
        """Catches the user's signals while the block runs, and writes the log without blocking."""
        # Under nohup, or in a script's background, these two signals are ignored on purpose.
        ignored = [n for n in (signal.SIGHUP, signal.SIGQUIT) if signal.getsignal(n) == signal.SIG_IGN]
        earlier = {
            n: signal.signal(n, lambda got, _: self.inbox.put(got)) for n in _SIGNALS if n not in ignored
        }
        try:
            with log.shown_by(lambda line: self._backlog.add(partial(os.write, 2, log.encoded(line)))):
                try:
                    yield
                finally:
                    self.wait_for(self._backlog.wait)
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def hear(self, number: int) -> bool:
        """Takes one of the user's signals, and returns whether it stops the job. If so, the stop is
        recorded."""
        self.signals.append(number)
        leaves = self.mode in (Mode.WATCH, Mode.BACKGROUND) or number in (signal.SIGHUP, signal.SIGQUIT)
        if leaves and self.mode is not Mode.START:
            self._wants_to_leave = True
            return False
        with suppress(Failure):
            self._record.ask_to_stop()
        return True

    def is_leaving(self, is_stopping: bool) -> bool:
        """Whether the command should leave the job now. It waits out a stop, unless a second signal comes."""
        is_gone = self._wants_to_leave or isinstance(self._display.error, BrokenPipeError)
        return (is_gone and not is_stopping) or len(self.signals) > 1

    @contextmanager
    def table(self, progress: Progress, note: Callable[[], str]) -> Iterator[Callable[[], None]]:
        """Yields a function to call often, which keeps a terminal's table of instances up to date."""
        if not (self.mode.shows_output and self._record.job.instances > 1 and os.isatty(2)):
            yield lambda: None
            return
        from executor.framework.live_table import live_table

        due = 0.0

        def refresh() -> None:
            nonlocal due
            if (now := time.monotonic()) >= due:
                due = now + TICK_SECONDS
                redraw("" if progress.live else note())

        with live_table(self._record.job, progress, self._display, self._backlog) as redraw:
            yield refresh

    def tell(self, instance: Instance, is_stopping: bool) -> None:
        """Shows a change of an instance: where it runs, its output, and how it ended."""
        job, ending = self._record.job, instance.ending
        # An ending with no time is that of an instance which was stopped while it waited.
        if instance.agent is None or (ending and not ending.at) or self.mode is Mode.BACKGROUND:
            return
        if self._says_id:
            self._says_id = False
            announce("submitted %s", self._record.id)
        if (where := wording.whereabouts(job, instance)) != self._whereabouts.get(instance.number):
            self._whereabouts[instance.number] = where
            if where and self.mode is not Mode.STOP:
                announce("%s", where)
        has_ended_there = ending is not None and ending.fate is not Fate.LOST
        files = AgentFiles(self._record, instance, self._access, may_search=has_ended_there)
        # A short task's first and last updates may come in one step.
        if self.mode.shows_output and instance.offsets is not None:
            self._output.follow(files, instance.offsets, instance.number)
        if instance.state in LIVE or ending is None:
            return
        ended = copy(instance)

        def report() -> None:
            if ended.state is not State.ENDED:
                never_began = ending.by_mesos and ending.fate is Fate.HOST and ended.offsets is None
                said = files.last_error_line() if never_began else ""
                is_asked = is_stopping or (ended.is_stopping and self.mode is Mode.STOP)
                level, text = wording.verdict(job, ended, is_asked, said)
                log.at(level, "%s", text)

        is_needed = ending.fate is not Fate.LOST
        patience = _AGENT_RESTART_SECONDS if is_needed else 0
        self._output.finish(files, patience, is_needed=is_needed, then=report)

    def wait_for(self, is_done_within: Callable[[float], bool]) -> None:
        """Waits for slow work, such as a pager or a large result, unless a signal asks for an end."""
        began = time.monotonic()
        while not is_done_within(TICK_SECONDS):
            with suppress(queue.Empty):
                if isinstance(item := self.inbox.get_nowait(), int):
                    self.signals += [item, item]
            is_late = time.monotonic() - began > _AGENT_RESTART_SECONDS + _READER_SECONDS
            if len(self.signals) > 1 or (self.signals and is_late):
                log.never_block()
                return

    def wait_for_output(self) -> None:
        self.wait_for(self._output.wait)

    def exit_code(self, progress: Progress, lacks_results: bool = False) -> int:
        if self.signals:
            return 128 + self.signals[0]
        if isinstance(self._display.error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        if self.mode is Mode.STOP or not progress.is_over:
            return 0
        ending = progress.deciding().ending
        if ending and ending.exit_code:
            return ending.exit_code
        is_incomplete = self._display.is_broken or self._output.is_cut_short or lacks_results
        return EXIT_LAUNCH_FAILED if is_incomplete else 0
