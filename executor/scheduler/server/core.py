"""The scheduler's one deciding thread, which owns every job that is in memory.

Each turn takes what other threads have posted, decides, writes the changes to disk in one transaction, and
only then launches, acknowledges and answers. Nothing else in a turn waits.
"""

import queue
import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import msgspec

from executor.config import Config
from executor.scheduler.policy.shares import Shares
from executor.scheduler.policy.situation import weight_of
from executor.scheduler.pools.host.pool import HostPool
from executor.scheduler.pools.mesos.pool import MesosPool
from executor.scheduler.server.accounts import entry_of
from executor.scheduler.server.chains import Chains
from executor.scheduler.server.line import Line
from executor.scheduler.server.prefetcher import Prefetcher
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.database import Database, Row
from executor.scheduler.store.records import (
    NO_LOGIN,
    Destination,
    Login,
    Secrets,
    Standing,
    Step,
    StoredJob,
    folder_of,
)
from executor.scheduler.store.secrets import Seal
from isolators.base import log, storage
from isolators.errors import EXIT_USAGE, Failure, Invalid, as_failure

T = TypeVar("T")

_TICK_SECONDS = 1.0
_MOST_POSTS_IN_A_TURN = 1000
_ENDED_JOBS_KEPT = 16


def no_such_job(text: str) -> Invalid:
    return Invalid(f"{text!r} is not a job of yours", "`gpuexec ps --jobs --all` lists them.", EXIT_USAGE)


@contextmanager
def _surviving(doing: str) -> Iterator[None]:
    """Logs an error that concerns one piece of work, so that all other jobs go on."""
    try:
        yield
    except Exception as error:
        log.trace(doing, error)
        log.error("%s", as_failure(error, doing))


class Core:
    """The scheduler's jobs and pools. Other threads may call only `post`, `ask` and `watching`."""

    def __init__(self, state_dir: str, database: Database, config: Config) -> None:
        self.state_dir, self.database, self.config = state_dir, database, config
        if (name := database.fact("seal", str)) is None:
            database.set_fact("seal", name := storage.random_name())
        self.seal, self.shares = Seal(name), database.fact("shares", Shares) or Shares()
        self.jobs: dict[str, ActiveJob] = {}
        self.instances_by_uid = Counter[int]()
        self.lines: dict[Destination | None, Line] = {}
        self._prefetchers: list[Prefetcher] = []
        self.sessions: dict[str, float] = {}
        """When each job of `submit -it` was last held by a command."""
        self.being_removed = set[str]()
        self.trouble: Failure | None = None
        """Why the last changes could not be written."""
        self.after_saving: Callable[[list[ActiveJob]], None] = lambda _: None
        self.chains = Chains(self._look_up, self.touch)
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._ended = OrderedDict[str, ActiveJob]()
        self._touched, self._unsaved = dict[str, ActiveJob](), dict[str, ActiveJob]()
        self._writes, self._effects, self._answers = (list[Callable[[], object]]() for _ in range(3))
        self._watchers, self._watchers_turn = defaultdict[str, set[threading.Event]](set), threading.Lock()
        self._next_tick = 0.0

    def post(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)

    def ask(self, work: Callable[[], T]) -> T:
        """Has the deciding thread do `work`, and returns its result once that turn is over."""
        future = Future[T]()

        def run() -> None:
            try:
                self._answers.append(partial(future.set_result, work()))
            except Exception as error:
                future.set_exception(error)

        self.post(run)
        return future.result()

    @contextmanager
    def watching(self, job_id: str) -> Iterator[threading.Event]:
        """Yields an event that is set once a change of the job is on disk."""
        with self._watchers_turn:
            self._watchers[job_id].add(event := threading.Event())
        try:
            yield event
        finally:
            with self._watchers_turn:
                self._watchers[job_id].remove(event)
                if not self._watchers[job_id]:
                    del self._watchers[job_id]

    def is_watched(self, job_id: str) -> bool:
        return job_id in self._watchers

    def _wake_watchers(self, job_id: str) -> None:
        with self._watchers_turn:
            for event in self._watchers.get(job_id, ()):
                event.set()

    def touch(self, job: ActiveJob) -> None:
        self._touched[job.id] = job

    def is_followed(self, job_id: str) -> bool:
        return self.chains.is_followed(job_id)

    def when_saved(self, effect: Callable[[], object]) -> None:
        self._effects.append(effect)

    def set_fact(self, name: str, value: object) -> None:
        self._writes.append(partial(self.database.set_fact, name, value))

    def line_of(
        self, destination: Destination | None, login: Login = NO_LOGIN, *, is_patient: bool = False
    ) -> Line:
        if destination not in self.lines:
            pool = (
                MesosPool(self, destination, login, is_patient=is_patient) if destination else HostPool(self)
            )
            self.lines[destination] = Line(pool)
            self._prefetchers.append(Prefetcher(self.lines[destination]))
        return self.lines[destination]

    def take_login(self, login: Login) -> None:
        for line in self.lines.values():
            line.pool.take_login(login)

    def _look_up(self, job_id: str) -> ActiveJob | Row | None:
        return self.jobs.get(job_id) or self.database.job(job_id)

    def activate(self, job: ActiveJob, login: Login = NO_LOGIN) -> None:
        """Takes up a job that is new, retried, or left by an earlier scheduler."""
        stored = job.stored
        self._remember(job)
        self.touch(job)
        if job.progress.is_over:
            return
        job.lacks_secrets = stored.origin.has_secrets and self.seal.opened(job.sealed, Secrets) is None
        if job.id not in (pool := self.line_of(stored.destination, login).pool).jobs:
            pool.jobs[job.id] = job
            pool.adopt(job)
        if stored.is_session:
            self.sessions[job.id] = time.monotonic()

    def add(self, stored: StoredJob, keys: bytes, sealed: bytes | None = None) -> StoredJob:
        stored = msgspec.structs.replace(stored, stamp=storage.next_stamp(self.state_dir))
        job = ActiveJob(stored, Standing(), sealed)
        with self.database.transaction():
            self.database.add(stored, keys, job.standing, job.sealed)
        self.activate(job)
        self.chains.check(job)
        return stored

    def load(self, login: Login) -> None:
        for row in self.database.active():
            self.activate(ActiveJob(*row, self.database.steps(row.stored.id)), login)
        for job in list(self.jobs.values()):
            self.chains.check(job)

    def _remember(self, job: ActiveJob) -> None:
        if job.id not in self.jobs:
            self.jobs[job.id] = job
            self.instances_by_uid[job.stored.account.uid] += job.stored.instances
            self._ended.pop(job.id, None)

    def _put_away(self, job: ActiveJob) -> None:
        if self.jobs.pop(job.id, None):
            self.instances_by_uid[job.stored.account.uid] -= job.stored.instances
        self.sessions.pop(job.id, None)

    def job(self, job_id: str) -> ActiveJob:
        """Returns a job in order to change it. One that has ended is read from the database."""
        if job := self.jobs.get(job_id) or self._ended.get(job_id):
            return job
        if (row := self.database.job(job_id)) is None:
            raise no_such_job(job_id)
        return self._keep_ended(ActiveJob(*row, self.database.steps(job_id)))

    def _keep_ended(self, job: ActiveJob) -> ActiveJob:
        self._ended[job.id] = job
        if len(self._ended) > _ENDED_JOBS_KEPT:
            self._ended.popitem(last=False)
        return job

    def remove(self, job_id: str) -> None:
        """Removes a job that has no live task."""
        with self.database.transaction():
            self.database.remove(job_id)
        if job := self.jobs.get(job_id):
            self._put_away(job)
            self.line_of(job.stored.destination).forget(job_id)
            # Whatever still refers to the job must find it over.
            job.progress.stop()
        for each in self._ended, self._touched, self._unsaved:
            each.pop(job_id, None)
        self.chains.note_end(job_id)
        self._wake_watchers(job_id)

    def _remove_errand(self, job_id: str) -> None:
        storage.remove_tree(folder_of(self.state_dir, job_id))
        self.remove(job_id)

    def _write_step(self, job: ActiveJob, step: Step) -> None:
        self._writes.append(partial(self.database.add_step, job.id, msgspec.json.encode(step)))
        for instance in map(msgspec.structs.replace, step.instances):
            if instance.agent:
                self._writes.append(partial(self.database.add_attempt, job.id, instance))
            if instance.started and instance.ending and instance.ending.at and not job.stored.is_errand:
                entry = entry_of(job.stored, instance, time.time())
                self._writes.append(partial(self.database.add_to_ledger, job.stored.account.uid, entry))

    def _collect(self) -> None:
        """Turns the changes of each job that was touched into a step, and lets them have their effects."""
        while self._touched:
            job = self._touched.pop(next(reversed(self._touched)))
            self._remember(job)
            self._unsaved[job.id] = job
            if step := job.take_step():
                self._write_step(job, step)
            if line := self.lines.get(job.stored.destination):
                line.index(job)
            if not job.progress.is_over:
                job.standing.ended = job.standing.exit_code = None
                continue
            job.standing, job.sealed = job.in_brief(time.time()), None
            self.sessions.pop(job.id, None)
            if not job.is_active:
                self.chains.note_end(job.id)

    def _count_shares(self) -> None:
        held = defaultdict[str, float](float)
        for job in (job for line in self.lines.values() for job in line.pool.live.values()):
            if not job.stored.is_errand:
                held[job.stored.submitter] += weight_of(job.stored.demand.needs) * len(job.progress.live)
        if held != self.shares.held:
            self.set_fact("shares", self.shares)
        self.shares.advance(time.time(), held, self.config.queue.half_life)

    def _save(self) -> None:
        if self._writes or self._unsaved:
            try:
                with self.database.transaction():
                    for write in self._writes:
                        write()
                    for job in self._unsaved.values():
                        # An errand stays active on disk, so that the next scheduler removes it if need be.
                        is_active = job.is_active or job.stored.is_errand
                        flags = {"is_active": is_active, "is_dispensable": job.is_dispensable}
                        self.database.update(job.id, job.standing, job.sealed, **flags)
            except Failure as failure:
                if self.trouble is None:
                    log.error("%s", failure)
                self.trouble = failure
                return
        saved, effects = list(self._unsaved.values()), self._effects
        self.trouble, self._writes, self._unsaved, self._effects = None, [], {}, []
        for effect in effects:
            with _surviving("act on a decision"):
                effect()
        for job in saved:
            self._wake_watchers(job.id)
            if not job.is_active:
                self._put_away(job)
                self._keep_ended(job)
                if job.stored.is_errand:
                    self.post(partial(self._remove_errand, job.id))
        self.after_saving(saved)

    def _end_lost_sessions(self) -> None:
        lapsed = time.monotonic() - self.config.queue.session_timeout
        for job_id in [job_id for job_id, held in self.sessions.items() if held < lapsed]:
            del self.sessions[job_id]
            self.jobs[job_id].progress.stop(by="the scheduler, because its session was lost")
            self.touch(self.jobs[job_id])

    def _take_posts(self) -> None:
        is_due = not self.trouble and any(line.pool.is_stale for line in self.lines.values())
        patience = 0 if is_due or self._touched else max(self._next_tick - time.monotonic(), 0)
        with suppress(queue.Empty):
            for count in range(_MOST_POSTS_IN_A_TURN):
                work = self._inbox.get(not count, patience)
                with _surviving("take in an event"):
                    work()

    def turn(self) -> None:
        self._take_posts()
        if is_tick := time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + _TICK_SECONDS
            self._end_lost_sessions()
        self._collect()
        if stale := [line for line in self.lines.values() if line.pool.is_stale or is_tick]:
            self._count_shares()
        for line in stale:
            with _surviving("look after the tasks"):
                line.pool.tend()
            self._collect()
            if not self.trouble and (line.pool.is_stale or line.pool.jobs):
                others = (each for each in self.lines.values() if each is not line)
                with _surviving("decide"):
                    line.decide(self.shares, (task for each in others for task in each.running()))
                self._collect()
        self._save()
        # This comes after the launches, which must not wait for it.
        for prefetcher in self._prefetchers if is_tick and not self.trouble else ():
            with _surviving("fetch for the waiting jobs"):
                prefetcher.tend()
        answers, self._answers = self._answers, []
        for answer in answers:
            answer()
