"""Stays with a submitted job for a command: shows it, passes the user's signals on, and gives the exit code.

The scheduler runs the job whether or not anyone follows it, so leaving costs nothing.
"""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from executor.handles.contract import FollowChoice
from executor.handles.job.showing import wording
from executor.handles.job.showing.user_interface import TICK_SECONDS, Mode, UserInterface
from executor.scheduler import protocol
from executor.scheduler.client.job import SubmittedJob
from executor.scheduler.policy.instance import Fate, Instance, State
from executor.scheduler.protocol import View
from isolators.base import log
from isolators.errors import Failure, as_failure

_LOOK_SECONDS = 1.0
_SLOW_START_SECONDS, _REPEAT_SECONDS = 8.0, 30.0
# How long `--detach` waits for room that is on its way, and `--wait` at least for a first offer.
_SETTLE_SECONDS = 4.0
_LAST_REQUEST_SECONDS = 5.0


def mode_of(choice: FollowChoice) -> Mode:
    if choice.detaches:
        return Mode.DETACH
    return Mode.WATCH if choice.keeps_running else Mode.FOLLOW


class _Following:
    def __init__(self, job: SubmittedJob, ui: UserInterface, wait: float | None, *, is_new: bool) -> None:
        self._job, self._ui, self._mode, self._wait, self._is_new = job, ui, ui.mode, wait, is_new
        self._idle_since = self._began = time.monotonic()
        self._said, self._quiet_until = "", 0.0
        self._trouble: str | None = None
        self._first_launches: set[tuple[int, int]] | None = None
        self._fetcher: threading.Thread | None = None
        self._requests: list[threading.Thread] = []
        self._is_closed, self._start_is_slow_at = False, self._began + _SLOW_START_SECONDS

    def _aside(self, work: Callable[[], object]) -> threading.Thread:
        """Does work that waits for the scheduler in a thread, so that the user's signals are still heard."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._ui.inbox.put(as_failure(error, "follow the job"))

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread

    def _look_on(self) -> None:
        after = self._job.last_step
        while not self._is_closed:
            view = self._job.look(after, _LOOK_SECONDS)
            after = view.steps[-1][0] if view.steps else after
            self._ui.inbox.put(view)

    def _stop(self, grace: float | None) -> None:
        if not (self._is_new and self._job.withdraw()):
            self._job.stop(grace=grace)

    def _take(self, item: View | Failure | int) -> None:
        if isinstance(item, Failure):
            for request in self._requests:
                request.join(_LAST_REQUEST_SECONDS)
            if not self._job.is_withdrawn:
                raise item
        elif isinstance(item, int):
            if self._ui.hear(item):
                self._requests.append(
                    self._aside(partial(self._stop, 0 if len(self._ui.signals) > 1 else None))
                )
        else:
            for step in self._job.take(item):
                for instance in step.instances:
                    self._ui.tell(instance)
                for warning in (warning for fetch in step.fetches for warning in fetch.warnings):
                    log.warning("%s", warning)
            if item.trouble and item.trouble not in (self._trouble, item.why):
                log.warning("%s; trying again", item.trouble)
            self._trouble = item.trouble

    def _explain_the_wait(self) -> None:
        """Warns of why the job waits, and gives up when `--wait` is over. Time that instances spend behind
        the job's own running ones does not count."""
        job, now = self._job, time.monotonic()
        if job.progress.live or not job.progress.waiting:
            self._idle_since = now
            return
        why, waited = job.view.why, now - self._idle_since
        is_settled = job.view.is_settled or waited > _SETTLE_SECONDS
        if self._wait is not None and waited > self._wait and is_settled:
            what = "no offer fitted" if job.stored.destination else "no room came free"
            what = "the job did not start" if job.stored.after and not job.view.standing.is_released else what
            is_given_up = self._is_new and job.withdraw()
            remedy = f"The job goes on waiting; `gpuexec kill {job.id}` stops it."
            raise Failure(
                f"{what} within {self._wait:g} s: {why}",
                "Ask for less, or wait longer." if is_given_up else remedy,
            )
        is_brief = self._wait is not None and self._wait < _SETTLE_SECONDS
        if why and is_settled and now >= self._quiet_until and why != self._said and not is_brief:
            self._said, self._quiet_until = why, now + _REPEAT_SECONDS
            log.warning("waiting: %s (%s)", why, job.id)

    def _explain_a_slow_start(self) -> None:
        """Passes on what a starting task last said, for a command that shows none of the task's output."""
        if self._mode.shows_output or time.monotonic() < self._start_is_slow_at:
            return
        self._start_is_slow_at = time.monotonic() + _REPEAT_SECONDS

        def pass_on(instance: Instance) -> None:
            said = self._job.files(instance, may_search=False).last_error_line().rpartition("gpuexec: ")[2]
            log.warning(
                "%s is still starting%s", self._job.id, said and f": {said.removeprefix('warning: ')}"
            )

        if slow := next((i for i in self._job.progress.live.values() if i.state is State.STARTING), None):
            self._aside(partial(pass_on, slow))

    def _has_results(self) -> bool:
        """Whether no results are on their way any more. Those from another machine are fetched from here."""
        job = self._job
        if self._fetcher and self._fetcher.is_alive():
            return False
        if not (job.is_fetched_here or job.progress.is_over):
            return False
        if (awaited := job.awaited(job.progress.instances)) and job.is_fetched_here:
            self._fetcher = self._aside(partial(job.fetch_here, awaited))
        return not awaited

    def _has_started_what_fits(self) -> bool:
        job, progress = self._job, self._job.progress
        if self._first_launches is None:
            if not (job.view.is_settled or time.monotonic() - self._began > _SETTLE_SECONDS):
                return False
            if not progress.live:
                return self._wait is None
            self._first_launches = {(each.number, each.attempt) for each in progress.live.values()}
        starting = (each for each in progress.live.values() if each.state is not State.RUNNING)
        if any((each.number, each.attempt) in self._first_launches for each in starting):
            return False
        # If all of those have failed to start, the next ones tell whether the job can run at all.
        has_run = any(progress.instances[number].has_run for number, _ in self._first_launches)
        self._first_launches = self._first_launches if has_run else None
        return has_run

    def _is_done(self) -> bool:
        job, mode = self._job, self._mode
        if job.is_withdrawn or self._ui.is_leaving():
            return True
        if job.view.has_more:
            return False
        if mode is Mode.DETACH and not self._ui.signals:
            return job.progress.is_over or self._has_started_what_fits()
        if mode is Mode.START and not self._ui.signals and job.progress.counts[State.RUNNING]:
            return True
        return self._has_results() and job.progress.is_over

    def run(self) -> None:
        job = self._job
        self._aside(self._look_on)
        try:
            with self._ui.table(job.progress, lambda: job.view.why) as refresh:
                while True:
                    self._explain_the_wait()
                    self._explain_a_slow_start()
                    if self._is_done():
                        break
                    refresh()
                    with suppress(queue.Empty):
                        self._take(self._ui.inbox.get(timeout=TICK_SECONDS))
                if job.progress.is_over:
                    self._ui.wait_for_output()
        finally:
            self._is_closed = True
            for request in self._requests:
                request.join(_LAST_REQUEST_SECONDS)


def _report_end(job: SubmittedJob, ui: UserInterface) -> int:
    progress = job.progress
    ending = progress.deciding().ending
    if ending and not ending.at and (ending.stopped_by or ending.fate is not Fate.KILLED):
        log.error("%s: %s", job.id, ending.message)
    if missing := job.failure(progress.instances, untried_too=ui.mode.shows_output):
        log.error("%s", missing)
    code = ui.exit_code(progress, lacks_results=missing is not None)
    if code and job.stored.instances > 1:
        log.error("%s: %s", job.id, wording.tally(progress))
    return code


def attend(
    job: SubmittedJob, mode: Mode, wait: float | None = None, *, is_new: bool = False, since: int = 0
) -> int:
    """Stays with the job for as long as `mode` says, and returns the command's exit code.

    The output of instances that had ended by the step `since` is not shown. A job that `is_new` leaves no
    record if it is given up before any of it is launched."""
    ui = UserInterface(job, mode, says_id=is_new and mode in (Mode.FOLLOW, Mode.START))
    with ui.present():
        ended = (number for number, step in job.ended_at.items() if step > since and mode.shows_output)
        for number in sorted({*ended, *job.progress.live}):
            ui.tell(job.progress.instances[number])
        _Following(job, ui, wait, is_new=is_new).run()
        if job.is_withdrawn:
            return ui.exit_code(job.progress)
        if mode.shows_output and (is_new or job.progress.is_over):
            with suppress(Failure):
                job.scheduler.tell(protocol.NoteSeen(job.id, job.last_step, job.progress.is_over))
        if job.progress.is_over:
            return _report_end(job, ui)
        if mode.shows_output or ui.signals:
            log.warning(
                "the job goes on (%s): `gpuexec attach` or `kill` %s", wording.tally(job.progress), job.id
            )
        return ui.exit_code(job.progress)
