"""The user's side of following a job: what it shows of a job, and what the user's signals ask of it."""

import os
import queue
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from enum import Enum, auto
from functools import partial

from executor.handles.job.showing import wording
from executor.handles.job.showing.backlog import Backlog
from executor.handles.job.showing.display import Display
from executor.handles.job.showing.output import Output
from executor.scheduler.client.job import SubmittedJob
from executor.scheduler.policy.instance import LIVE, Fate, Instance, State
from executor.scheduler.policy.progress import Progress
from executor.scheduler.protocol import View
from isolators.base import log
from isolators.errors import EXIT_LAUNCH_FAILED, Failure

TICK_SECONDS = 0.2
_AGENT_RESTART_SECONDS = 15.0
_READER_SECONDS = 5.0
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT

# An announcement is always shown and is not marked as a warning, which is how errors are logged.
announce = log.error


class Mode(Enum):
    """What the command follows the job for."""

    FOLLOW = auto()
    """Shows the job's output until the job is over. SIGINT or SIGTERM stops the job."""
    WATCH = auto()
    """Shows the job's output until the job is over, and no signal stops the job."""
    DETACH = auto()
    """Leaves once every instance that can start now has started."""
    START = auto()
    """Leaves once the job runs, however long that takes. Until then, every signal stops the job."""

    @property
    def shows_output(self) -> bool:
        return self in (Mode.FOLLOW, Mode.WATCH)


class UserInterface:
    """Shows a job's output and changes to the user, and turns the user's signals into a stop or a leaving."""

    def __init__(self, job: SubmittedJob, mode: Mode, *, says_id: bool = False) -> None:
        self._job, self.mode, self._says_id = job, mode, says_id
        self._display = Display(prefixed=job.stored.instances > 1)
        self._output, self._backlog = Output(self._display), Backlog()
        self._whereabouts: dict[int, str | None] = {}
        self.inbox: queue.SimpleQueue[View | Failure | int] = queue.SimpleQueue()
        """Both signals and the scheduler's views are put here, so that one wait serves both."""
        self.signals: list[int] = []
        self._wants_to_leave = self._has_stopped_it = False
        self._troubles = set[str]()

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
        """Takes one of the user's signals, and returns whether it asks to stop the job."""
        self.signals.append(number)
        leaves = self.mode is Mode.WATCH or number in (signal.SIGHUP, signal.SIGQUIT)
        if leaves and self.mode is not Mode.START:
            self._wants_to_leave = True
            return False
        self._has_stopped_it = True
        return True

    def is_leaving(self) -> bool:
        """Whether the command should leave the job now. It waits out a stop, unless a second signal comes."""
        is_gone = self._wants_to_leave or isinstance(self._display.error, BrokenPipeError)
        return (is_gone and not self._has_stopped_it) or len(self.signals) > 1

    @contextmanager
    def table(self, progress: Progress, note: Callable[[], str]) -> Iterator[Callable[[], None]]:
        """Yields a function to call often, which keeps a terminal's table of instances up to date."""
        if not (self.mode.shows_output and self._job.stored.instances > 1 and os.isatty(2)):
            yield lambda: None
            return
        from executor.handles.job.showing.live_table import live_table

        due = 0.0

        def refresh() -> None:
            nonlocal due
            if (now := time.monotonic()) >= due:
                due = now + TICK_SECONDS
                redraw("" if progress.live else note())

        with live_table(self._job.keys, progress, self._display, self._backlog) as redraw:
            yield refresh

    def tell(self, instance: Instance) -> None:
        """Shows a change of an instance: where it runs, its output, and how it ended."""
        job, ending = self._job.keys, instance.ending
        # An ending with no time is that of an instance which was stopped while it waited.
        if instance.agent is None or (ending and not ending.at):
            return
        if self._says_id:
            self._says_id = False
            announce("submitted %s", self._job.id)
        if (where := wording.whereabouts(job, instance)) != self._whereabouts.get(instance.number):
            self._whereabouts[instance.number] = where
            if where:
                announce("%s", where)
        if (
            instance.trouble
            and (trouble := f"instance {instance.number}: {instance.trouble}") not in self._troubles
        ):
            self._troubles.add(trouble)
            log.warning("%s", trouble)
        has_ended_there = ending is not None and ending.fate is not Fate.LOST
        files = self._job.files(instance, may_search=has_ended_there)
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
                level, text = wording.verdict(job, ended, said)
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

    def exit_code(self, progress: Progress, *, lacks_results: bool = False) -> int:
        if self.signals:
            return 128 + self.signals[0]
        if isinstance(self._display.error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        if not progress.is_over:
            return 0
        ending = progress.deciding().ending
        if ending and ending.exit_code:
            return ending.exit_code
        is_incomplete = self._display.is_broken or self._output.is_cut_short or lacks_results
        return EXIT_LAUNCH_FAILED if is_incomplete else 0
