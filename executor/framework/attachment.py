"""A client's time with a job, from top to bottom: it subscribes, follows the job, and leaves or closes it."""

import math
import queue
import time
from collections.abc import Callable
from contextlib import closing, suppress

from executor.framework import wording
from executor.framework.instance import Ending, Fate, Instance, State
from executor.framework.locality import image_labels
from executor.framework.master_api import Master
from executor.framework.record import JobRecord
from executor.framework.submission import Submission
from executor.framework.subscription import Subscription, framework_info
from executor.framework.task_builder import TaskBuilder, demand_of
from executor.framework.user_interface import TICK_SECONDS, Mode, UserInterface
from executor.framework.waiting import SETTLE_SECONDS, Waiting
from executor.framework.wire import SchedulerEvent
from executor.job.model import Job
from isolators.base import log
from isolators.errors import Failure

_EVENTS_PER_STEP = 500
_TEARDOWN_SECONDS = 15.0
_QUIET_SECONDS = 5.0
_STOP_SPARE_SECONDS = 60.0


class Attachment:
    """Runs a submitted job for as long as this client is its scheduler.

    The caller must hold the record's lock. `job` is the record's job, with its secrets read."""

    def __init__(
        self,
        record: JobRecord,
        job: Job,
        ui: UserInterface,
        wait: float | None,
        on_change: Callable[[Instance], None],
    ) -> None:
        self._record, self._ui, self.progress = record, ui, record.progress()
        self._mode, self._wait, self._also_tell = ui.mode, wait, on_change
        # Were the master to choose the id, a SUBSCRIBE whose answer is lost would leave a framework behind.
        self._master = Master(record.stored.destination, record.current_framework)
        builder = TaskBuilder(
            job,
            record.stored.deployment,
            labels=image_labels(job),
            job_id=record.id,
            resumes_by_name=record.stored.resumes_by_name,
        )
        self._submission = Submission(record, self.progress, self._master, builder, self._on_change)
        self._submission.may_launch = self._mode is not Mode.STOP
        limit = math.inf if self._mode is Mode.BACKGROUND else wait
        self._waiting = Waiting(self.progress, demand_of(job), self._submission.offers, self._master, limit)
        self._stopping_since: float | None = None
        self._has_said_stopping, self._still_live = False, 0
        self._gave_up: Failure | None = None
        self._first_launch: float | None = None
        self._has_run = False
        self._is_resumed = record.length > 0

    @property
    def came_to_nothing(self) -> bool:
        """Whether the job was refused, or given up, before any of it ran. Its record is of no use then."""
        is_dropped = self.progress.is_over and bool(self._gave_up or self._ui.signals)
        is_new = not (self._is_resumed or self.progress.has_launched)
        return is_new and (is_dropped or not self._record.framework_id)

    def run(self) -> None:
        """Schedules the job until it is over or the user leaves. Raises a Failure if it has had to give
        up."""
        if self._record.is_closed:
            return
        job, stored = self._record.job, self._record.stored
        name = f"gpuexec {job.name or ''}".strip() + f" ({self._record.id})"
        info = framework_info(name, stored.destination.role, self._master.access.principal, stored.submitter)
        is_patient = self._mode is Mode.BACKGROUND
        subscription = Subscription(self._master, info, self._ui.inbox.put, is_patient=is_patient)
        for instance in self.progress.live.values():
            self._on_change(instance)
        table = self._ui.table(self.progress, lambda: self._waiting.why(time.monotonic()))
        with closing(subscription), table as refresh:
            while not self.progress.is_over:
                self._step()
                refresh()
                if self._is_leaving():
                    break
            if self.progress.is_over:
                self._close(subscription)
                self._ui.wait_for_output()
        if self._gave_up:
            raise self._gave_up

    def _check_stop(self, now: float) -> None:
        """Gives up on a stop in which no instance ends for too long. The record keeps the stop for a later
        client."""
        if self._stopping_since is None or len(self.progress.live) < self._still_live:
            self._stopping_since, self._still_live = now, len(self.progress.live)
        grace = max((instance.grace or 0 for instance in self.progress.to_kill), default=0)
        limit, waited = self._record.stop_seconds + grace + _STOP_SPARE_SECONDS, now - self._stopping_since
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
                self._handle(self._ui.inbox.get(not count, TICK_SECONDS))
        if not self.progress.is_stopping and self._record.is_asked_to_stop:
            self.progress.stop()
        if self.progress.is_stopping and (grace := self._record.asked_grace) is not None:
            self._submission.use_grace(grace)
        self._submission.obey_requests()
        is_asking = self._submission.is_subscribed and self._mode is not Mode.STOP
        if failure := self._waiting.check(now := time.monotonic(), is_asking):
            self._gave_up = failure
            # A job that has come some way is kept for a later client.
            if not self._is_resumed and self.progress.waiting == len(self.progress.instances):
                self.progress.stop(Ending(Fate.INVALID, failure.exit_code, failure.problem))
        # Nobody waits for a background client, so it need not give up.
        is_awaited = self._mode is Mode.STOP or (
            self.progress.is_stopping and self._mode is not Mode.BACKGROUND
        )
        if is_awaited and not self.progress.is_over:
            self._check_stop(now)
        if self._mode is Mode.DETACH and self._has_run and self._first_launch:
            self._submission.may_launch = now - self._first_launch < SETTLE_SECONDS
        self._submission.act()

    def _handle(self, item: SchedulerEvent | Failure | int) -> None:
        if isinstance(item, Failure):
            raise item
        if not isinstance(item, int):
            self._submission.on_event(item)
        elif self._ui.hear(item):
            self.progress.stop()
            if len(self._ui.signals) > 1 and self._submission.is_subscribed:
                self.progress.abandon(Ending(Fate.KILLED, 128 + item, "the job was torn down", time.time()))

    def _is_leaving(self) -> bool:
        progress, mode = self.progress, self._mode
        if self._gave_up or self._ui.is_leaving(progress.is_stopping and mode is not Mode.BACKGROUND):
            return True
        if mode not in (Mode.DETACH, Mode.START, Mode.STOP) or progress.to_kill:
            return False
        if mode is Mode.STOP:
            return True
        if mode is Mode.START:
            return progress.counts[State.RUNNING] > 0
        if not progress.live and self._wait is None and self._waiting.has_explained:
            return True
        is_settled = self._has_run and not (progress.waiting and self._submission.may_launch)
        return is_settled and progress.counts[State.RUNNING] == len(progress.live)

    def _close(self, subscription: Subscription) -> None:
        deadline, signals = time.monotonic() + _TEARDOWN_SECONDS, self._ui.signals
        count = len(signals)
        while self._record.framework_id and len(signals) == count and time.monotonic() < deadline:
            # The master closes the stream at a teardown, and that is no cause for a warning.
            subscription.is_quiet = True
            if self._submission.tear_down():
                break
            self._step()

    def _on_change(self, instance: Instance) -> None:
        if instance.state is not State.WAITING:
            self._first_launch = self._first_launch or time.monotonic()
        self._has_run |= instance.has_run
        self._ui.tell(instance, self.progress.is_stopping)
        self._also_tell(instance)
