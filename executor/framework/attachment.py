"""A client's time with a job, top to bottom: subscribe, follow it, and leave or close it."""

import os
import queue
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import copy
from enum import Enum, auto
from functools import partial

from executor.framework import wording
from executor.framework.agent_files import AgentFiles
from executor.framework.backlog import Backlog
from executor.framework.client import Master
from executor.framework.display import Display
from executor.framework.instance import LIVE, Ending, Fate, Instance, State
from executor.framework.output import Output
from executor.framework.record import JobRecord
from executor.framework.submission import Submission
from executor.framework.subscription import Subscription, framework_info
from executor.framework.task_builder import TaskBuilder, demand_of
from executor.framework.waiting import SETTLE_SECONDS, Waiting
from executor.framework.wire import SchedulerEvent
from executor.job.model import Job
from isolators.base import log, programs
from isolators.errors import EXIT_LAUNCH_FAILED, Failure

_TICK_SECONDS = 0.2
_EVENTS_PER_STEP = 500
_TEARDOWN_SECONDS = 15.0
_AGENT_RESTART_SECONDS = 15.0
_READER_SECONDS = _QUIET_SECONDS = 5.0
_STOP_SPARE_SECONDS = 60.0


class Mode(Enum):
    """What the client has attached to the job for."""

    FOLLOW = auto()
    DETACH = auto()
    """Leaves once all that can start now has."""
    STOP = auto()


class Attachment:
    """Runs a submitted job for as long as this client is its scheduler.

    The caller holds the record's lock. `job` is the record's, with its secrets.
    """

    def __init__(self, record: JobRecord, job: Job, mode: Mode, wait: float | None = None) -> None:
        self._record, self._mode, self.progress = record, mode, record.progress()
        # Were the master to choose the id, a SUBSCRIBE whose answer is lost would leave a framework behind.
        self._master = Master(record.order.destination, record.id)
        builder = TaskBuilder(job, record.order.deployment)
        self._submission = Submission(record, self.progress, self._master, builder, self._on_change)
        self._waiting = Waiting(self.progress, demand_of(job), self._submission.offers, self._master, wait)
        self._display = Display(prefixed=job.instances > 1)
        self._output, self._backlog = Output(self._display), Backlog()
        self._stopping_since: float | None = None
        self._has_said_stopping, self._still_live = False, 0
        # The output of each agent is read on a connection of its own.
        programs.allow_more_files(job.instances)
        self._inbox: queue.SimpleQueue[SchedulerEvent | Failure | int] = queue.SimpleQueue()
        self._signals: list[int] = []
        self._gave_up: Failure | None = None
        self._first_launch: float | None = None
        self._has_run = False
        self._is_resumed = record.framework_id is not None

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: self._inbox.put(received))
        if not self._record.is_closed:
            with log.shown_by(lambda line: self._backlog.add(partial(os.write, 2, log.encoded(line)))):
                try:
                    self._take_part()
                finally:
                    self._say_what_is_left()
                    self._await_reader(self._backlog.wait)
        if self._gave_up:
            raise self._gave_up
        return self._exit_code()

    def _take_part(self) -> None:
        job, destination = self._record.job, self._record.order.destination
        name = f"gpuexec {job.name or ''}".strip() + f" ({self._record.id})"
        info = framework_info(name, destination.role, self._master.access.principal)
        subscription = Subscription(self._master, info, self._inbox.put)
        for instance in self.progress.live.values():
            self._on_change(instance)
        with ExitStack() as stack:
            redraw: Callable[[str], None] | None = None
            if self._mode is Mode.FOLLOW and job.instances > 1 and os.isatty(2):
                from executor.framework.live_table import live_table

                redraw = stack.enter_context(live_table(self.progress, self._display, self._backlog))
            next_redraw = 0.0
            while not self.progress.is_over and not self._is_leaving():
                self._step()
                if redraw and (now := time.monotonic()) >= next_redraw:
                    next_redraw = now + _TICK_SECONDS
                    redraw("" if self.progress.live else self._waiting.why(now))
            if self.progress.is_over:
                self._close(subscription)
                self._await_reader(self._output.wait)

    def _await_reader(self, is_done_within: Callable[[float], bool]) -> None:
        """A pager may take its time, unless a signal asks for an end."""
        began = time.monotonic()
        while not is_done_within(_TICK_SECONDS):
            with suppress(queue.Empty):
                if isinstance(item := self._inbox.get_nowait(), int):
                    self._signals += [item, item]
            is_late = time.monotonic() - began > _AGENT_RESTART_SECONDS + _READER_SECONDS
            if len(self._signals) > 1 or (self._signals and is_late):
                log.never_block()
                return

    def _check_stop(self, now: float) -> None:
        """Gives up on a stop in which no instance ends. The record keeps it for a later client."""
        if self._stopping_since is None or len(self.progress.live) < self._still_live:
            self._stopping_since, self._still_live = now, len(self.progress.live)
        limit, waited = self._record.stop_seconds + _STOP_SPARE_SECONDS, now - self._stopping_since
        if waited > _QUIET_SECONDS and not self._has_said_stopping:
            self._has_said_stopping = True
            log.warning("waiting up to %g s for the job to stop: %s", limit, wording.tally(self.progress))
        if waited > limit:
            self._gave_up = Failure(
                f"{self._record.id} has not stopped within {limit:g} s",
                "The master or an agent is away, or a process cannot be killed. `gpuexec kill` tries again.",
            )

    def _step(self) -> None:
        with suppress(queue.Empty):
            for count in range(_EVENTS_PER_STEP):
                self._handle(self._inbox.get(not count, _TICK_SECONDS))
        if not self.progress.is_stopping and self._record.is_asked_to_stop:
            self.progress.stop()
        if self.progress.is_stopping and (grace := self._record.asked_grace) is not None:
            self._submission.use_grace(grace)
        if failure := self._waiting.check(now := time.monotonic(), self._submission.is_subscribed):
            self._gave_up = failure
            # A job that has come some way is kept for a later client.
            if not self._is_resumed and self.progress.waiting == len(self.progress.instances):
                self.progress.stop(Ending(Fate.INVALID, failure.exit_code, failure.problem))
        if self.progress.is_stopping and not self.progress.is_over:
            self._check_stop(now)
        if self._mode is Mode.DETACH and self._has_run and self._first_launch:
            self._submission.may_launch = now - self._first_launch < SETTLE_SECONDS
        self._submission.act()

    def _handle(self, item: SchedulerEvent | Failure | int) -> None:
        if isinstance(item, Failure):
            raise item
        if not isinstance(item, int):
            self._submission.on_event(item)
            return
        self._signals.append(item)
        if item == signal.SIGHUP:
            return
        self.progress.stop()
        with suppress(Failure):
            self._record.ask_to_stop()
        if len(self._signals) > 1 and self._submission.is_subscribed:
            self.progress.abandon(Ending(Fate.KILLED, 128 + item, "the job was torn down", time.time()))

    def _is_leaving(self) -> bool:
        has_no_reader = signal.SIGHUP in self._signals or isinstance(self._display.error, BrokenPipeError)
        if (has_no_reader and not self.progress.is_stopping) or len(self._signals) > 1 or self._gave_up:
            return True
        if self._mode is not Mode.DETACH or not self._has_run or self.progress.to_kill:
            return False
        is_settled = not (self.progress.waiting and self._submission.may_launch)
        return is_settled and self.progress.counts[State.RUNNING] == len(self.progress.live)

    def _close(self, subscription: Subscription) -> None:
        deadline = time.monotonic() + _TEARDOWN_SECONDS
        signals = len(self._signals)
        while self._record.framework_id and len(self._signals) == signals and time.monotonic() < deadline:
            # The master closes the stream at a teardown, and that is no cause for a warning.
            subscription.is_quiet = True
            if self._submission.tear_down():
                break
            self._step()
        subscription.close()

    def _on_change(self, instance: Instance) -> None:
        self._first_launch = self._first_launch or time.monotonic()
        self._has_run |= instance.has_run
        is_live, ending = instance.state in LIVE, instance.ending
        # An ending with no time is that of an instance which was stopped while it waited.
        if instance.agent is None or (ending and not ending.at):
            return
        files = AgentFiles(self._record, instance, self._master.access)
        # A short task's first and last updates may come in one step.
        if self._mode is Mode.FOLLOW and instance.offsets is not None:
            self._output.follow(files, instance.offsets, instance.number)
        if is_live or ending is None:
            return
        ended, is_stopping = copy(instance), self.progress.is_stopping

        def report() -> None:
            if ended.state is not State.ENDED:
                never_began = ending.by_mesos and ending.fate is Fate.HOST and ended.offsets is None
                said = files.last_error_line() if never_began else ""
                level, text = wording.verdict(self._record.job, ended, is_stopping, said)
                log.at(level, "%s", text)

        is_needed = ending.fate is not Fate.LOST
        self._output.finish(files, _AGENT_RESTART_SECONDS * is_needed, is_needed=is_needed, then=report)

    def _say_what_is_left(self) -> None:
        progress, job_id = self.progress, self._record.id
        if not progress.has_launched and (progress.is_over or not self._record.framework_id):
            self._record.remove()
        elif self._mode is Mode.DETACH and progress.waiting:
            log.warning("%d instances wait until `gpuexec attach %s`", progress.waiting, job_id)
        elif not progress.is_over and (self._mode is not Mode.DETACH or not progress.live):
            log.warning(
                "the job goes on (%s): `gpuexec attach` or `kill` %s", wording.tally(progress), job_id
            )
        elif progress.is_over and self._record.job.instances > 1 and self._exit_code():
            log.error("%s: %s", job_id, wording.tally(progress))

    def _exit_code(self) -> int:
        if self._signals:
            return 128 + self._signals[0]
        if isinstance(self._display.error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        if self._mode is Mode.STOP or not self.progress.is_over:
            return 0
        ending, lacks_output = (
            self.progress.deciding().ending,
            self._display.is_broken or self._output.is_cut_short,
        )
        return (ending.exit_code if ending else 0) or EXIT_LAUNCH_FAILED * lacks_output
