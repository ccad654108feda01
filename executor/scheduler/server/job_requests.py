"""Answers the requests about one job, for a caller who may read and stop that job."""

import math
import socket
import time
from collections.abc import Callable
from functools import partial

from executor.results.tally import Tally
from executor.scheduler import protocol
from executor.scheduler.policy.instance import State, task_id_of
from executor.scheduler.pools.host.tasks import local_id_of
from executor.scheduler.server.admission import check_waiting_limit, reach_cluster
from executor.scheduler.server.core import Core, no_such_job
from executor.scheduler.server.trust import Caller
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.records import Fetch, Login, Secrets, StoredJob, folder_of
from executor.state import records
from executor.supervisor import control
from isolators.base import storage
from isolators.base.units import LONGEST_SECONDS
from isolators.errors import EXIT_USAGE, Failure, Invalid, brief

_STEPS_IN_A_VIEW = 2000
_LONGEST_LOOK = 10.0


def remove_job(core: Core, job_id: str) -> int:
    """Removes an ended job with its files, and returns the bytes freed.

    The files go first, so that a full disk can be freed, and a removal that is cut short leaves it listed."""

    def check() -> None:
        if (job := core.jobs.get(job_id)) and not job.progress.is_over:
            raise Failure(f"{job_id} has not ended", "Stop it first, or give --force.")
        if job and job.is_active:
            raise Failure(
                f"the results of {job_id} are still being fetched", "`gpuexec wait` waits for them."
            )
        core.being_removed.add(job_id)

    core.ask(check)
    try:
        size = Tally().add(folder := folder_of(core.state_dir, job_id)).size
        storage.remove_tree(folder)
        core.ask(partial(core.remove, job_id))
    finally:
        core.post(partial(core.being_removed.discard, job_id))
    return size


class JobRequests:
    """Each public method answers the request of the same name."""

    def __init__(self, core: Core, caller: Caller, login: Login, stored: StoredJob) -> None:
        self._core, self._caller, self._login, self._stored, self._id = core, caller, login, stored, stored.id

    def _change(self, change: Callable[[ActiveJob], object]) -> None:
        """Changes the job on the deciding thread, and returns once that is on disk."""

        def work() -> None:
            change(job := self._core.job(self._id))
            self._core.touch(job)

        self._core.ask(work)
        if trouble := self._core.trouble:
            raise Failure(
                f"it is done, but would be forgotten if the scheduler ended now: {trouble.problem}",
                trouble.remedy,
            )

    def _check_numbers(self, *numbers: int | None) -> None:
        for number in numbers:
            if not 0 <= (number or 0) < self._stored.instances:
                remedy = f"They go from 0 to {self._stored.instances - 1}."
                raise Invalid(f"{self._id} has no instance {number}", remedy, EXIT_USAGE)

    def describe(self, _: protocol.Describe) -> protocol.Description:
        return protocol.Description(self._stored, self._core.database.keys_of(self._id))

    def look(self, request: protocol.Look) -> protocol.View:
        core = self._core

        def state() -> tuple[str, bool, str | None, bool]:
            if (job := core.jobs.get(self._id)) is None or job.progress.is_over:
                return "", True, core.trouble.problem if core.trouble else None, False
            line = core.line_of(self._stored.destination)
            trouble = core.trouble or line.pool.problem
            return *line.why(job), trouble.problem if trouble else None, job.lacks_secrets

        with core.watching(self._id) as changed:
            if request.patience > 0 and not core.database.raw_steps(self._id, request.after, 1):
                changed.wait(min(request.patience, _LONGEST_LOOK))
            # The reason is taken first, so that the steps are at least as new as it is.
            facts = core.ask(state)
        if (row := core.database.job(self._id)) is None:
            raise no_such_job(self._id)
        steps = core.database.raw_steps(self._id, request.after, _STEPS_IN_A_VIEW)
        return protocol.View(steps, len(steps) == _STEPS_IN_A_VIEW, row.standing, *facts)

    def stop(self, request: protocol.Stop) -> None:
        self._check_numbers(request.number)
        grace = request.grace
        if grace is not None and not (math.isfinite(grace) and 0 <= grace <= LONGEST_SECONDS):
            raise Invalid(f"{grace} s is not a grace", "Give a duration.", EXIT_USAGE)
        if grace and not self._caller.is_privileged:
            grace = min(grace, max(self._stored.stop_seconds, self._core.config.queue.longest_grace))
        by = self._caller.name
        if self._caller.is_privileged and request.sudo_user:
            by = f"{brief(request.sudo_user, 80)}, as {by}"
        is_own = self._caller.account.uid == self._stored.account.uid
        is_own = is_own and (request.sudo_user or self._caller.name) == self._stored.submitter
        self._change(lambda job: job.progress.stop(request.number, grace, None if is_own else by))

    def withdraw(self, _: protocol.Withdraw) -> bool:
        def work() -> bool:
            if is_unlaunched := not self._core.job(self._id).progress.has_launched:
                self._core.remove(self._id)
            return is_unlaunched

        if is_gone := self._core.ask(work):
            storage.remove_tree(folder_of(self._core.state_dir, self._id))
        return is_gone

    def _take_secrets(self, job: ActiveJob, secrets: Secrets | None) -> None:
        if secrets and self._caller.account.uid == self._stored.account.uid:
            job.sealed, job.lacks_secrets = self._core.seal.sealed(secrets), False

    def retry(self, request: protocol.Retry) -> None:
        def change(job: ActiveJob) -> None:
            if self._id in core.being_removed:
                raise no_such_job(self._id)
            check_waiting_limit(core, self._stored)
            self._take_secrets(job, request.secrets)
            job.progress.retry(request.numbers)
            job.standing.is_seen = False
            core.activate(job)
            core.chains.check(job)

        core = self._core
        self._check_numbers(*request.numbers)
        if self._stored.destination:
            reach_cluster(core, self._stored.destination, self._login)
        self._change(change)

    def give_secrets(self, request: protocol.GiveSecrets) -> None:
        self._change(lambda job: self._take_secrets(job, request.secrets))

    def hold(self, _: protocol.Hold) -> float:
        def work() -> None:
            if self._id in self._core.sessions:
                self._core.sessions[self._id] = time.monotonic()

        self._core.ask(work)
        return float(self._core.config.queue.session_timeout)

    def fetch_again(self, _: protocol.FetchAgain) -> None:
        def change(job: ActiveJob) -> None:
            for instance in job.progress.instances:
                if job.is_owed(instance) and not job.is_untried(instance):
                    job.note_fetch(Fetch(instance.number, instance.attempt))

        self._change(change)

    def note_fetch(self, request: protocol.NoteFetch) -> None:
        def change(job: ActiveJob) -> None:
            if self._stored.remote_host and job.progress.instances[fetch.number].attempt == fetch.attempt:
                job.note_fetch(fetch)

        given = request.fetch
        self._check_numbers(given.number)
        fetch = Fetch(
            given.number, given.attempt, given.has_come, given.problem and brief(given.problem, 8000)
        )
        self._change(change)

    def note_seen(self, request: protocol.NoteSeen) -> None:
        def change(job: ActiveJob) -> None:
            job.standing.seen = max(job.standing.seen, request.step)
            job.standing.is_seen |= request.has_seen_the_end and job.progress.is_over

        # What root has been shown of another user's job, that user has still not seen.
        if self._caller.account.uid == self._stored.account.uid:
            self._change(change)

    def remove(self, _: protocol.Remove) -> int:
        return remove_job(self._core, self._id)

    def enter(self, request: protocol.Enter) -> socket.socket:
        def running_task() -> str:
            instance = self._core.job(self._id).progress.instances[request.number]
            if instance.state is not State.RUNNING or self._stored.destination:
                raise Failure(
                    f"{self._id}.{request.number} is not running on this host", "`gpuexec ps` shows it."
                )
            return local_id_of(task_id_of(self._id, instance))

        self._check_numbers(request.number)
        connection = control.connect(records.folder_of(self._core.state_dir, self._core.ask(running_task)))
        control.send(connection, control.Confine())
        return connection
