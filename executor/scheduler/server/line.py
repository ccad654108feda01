"""The jobs that wait for one pool, and the carrying out of each decision about them."""

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.job.keys.supervision import USUAL_GRACE
from executor.job.model import Job
from executor.scheduler.policy.decision import Decision, decide
from executor.scheduler.policy.instance import Ending, Fate
from executor.scheduler.policy.outlook import Reasons
from executor.scheduler.policy.shares import Shares
from executor.scheduler.policy.situation import PRIORITIES, Running, Situation, Waiting
from executor.scheduler.pools.base import Launcher, Pool
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.records import Secrets
from executor.scheduler.store.secrets import with_secrets
from isolators.errors import as_failure

_LAUNCHERS_KEPT = 32


class Decided(NamedTuple):
    """A decision with what it was made from. Neither changes, so any thread may read them."""

    situation: Situation
    decision: Decision
    reasons: Reasons


class Line:
    """Keeps a pool's waiting jobs in the form that the policy takes, and launches what it chooses."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self._board = pool, pool.board
        self.waiting: dict[str, Waiting] = {}
        self.prefetches: dict[str, ActiveJob] = {}
        self.decided: Decided | None = None
        self._shunning = set[str]()
        self._launcher_of = lru_cache(_LAUNCHERS_KEPT)(self._make_launcher)

    def index(self, job: ActiveJob) -> None:
        """Brings the line up to date with a job that has changed."""
        pool, stored, progress = self.pool, job.stored, job.progress
        pool.is_stale = True
        for each, belongs in (
            (pool.jobs, not progress.is_over),
            (pool.live, progress.live),
            (self.prefetches, stored.prefetch and not progress.is_over),
        ):
            if belongs:
                each[job.id] = job
            else:
                each.pop(job.id, None)
        is_held = job.lacks_secrets or (stored.after and not job.standing.is_released)
        if not progress.waiting or is_held or not pool.is_ready_for(job):
            self.waiting.pop(job.id, None)
            self._shunning.discard(job.id)
            return
        rank, avoids = PRIORITIES.index(stored.priority), pool.avoided_by(job)
        self.waiting[job.id] = Waiting.of(
            job.id,
            stored.submitter,
            rank,
            stored.stamp,
            stored.demand,
            progress.waiting,
            stored.longest_run,
            avoids,
        )
        (self._shunning.add if job.shuns else self._shunning.discard)(job.id)

    def forget(self, job_id: str) -> None:
        self.pool.jobs.pop(job_id, None)
        self.prefetches.pop(job_id, None)
        self.waiting.pop(job_id, None)
        self._shunning.discard(job_id)
        self.pool.is_stale = True

    def running(self) -> Iterator[Running]:
        for job in self.pool.live.values():
            stored, rank = job.stored, PRIORITIES.index(job.stored.priority)
            for each in job.progress.live.values():
                assert each.agent and each.launched is not None
                ends = (each.started or time.time()) + stored.longest_run
                needs = {} if self.pool.has_released(job, each) else stored.demand.needs
                facts = job.id, each.number, stored.submitter, rank, each.agent.id, needs
                yield Running(*facts, each.launched, ends, job.progress.is_leaving(each), stored.gang)

    def _make_launcher(self, job_id: str, sealed: bytes | None) -> Launcher:
        job = documents.convert(msgspec.json.decode(self._board.database.keys_of(job_id)), Job, job_id)
        job = with_secrets(job, self._board.seal.opened(sealed, Secrets) or Secrets())
        job = replace(job, kill_grace=USUAL_GRACE) if job.kill_grace is None else job
        return self.pool.launcher(self.pool.jobs[job_id].stored, job)

    def _launch(self, job: ActiveJob, agents: list[str]) -> None:
        before = set(job.progress.live)
        try:
            self._launcher_of(job.id, job.sealed)(job, agents)
        except Exception as error:
            # One job that cannot be launched must not stop the others.
            failure = as_failure(error, "launch the job")
            ending = Ending(Fate.INVALID, failure.exit_code, str(failure), time.time())
            for number in job.progress.live.keys() - before:
                job.progress.end(job.progress.instances[number], ending)
            job.progress.cancel(ending)
        if job.progress.live.keys() != before or not job.progress.waiting:
            self._board.touch(job)

    def decide(self, shares: Shares, elsewhere: Iterable[Running] = ()) -> None:
        """`elsewhere` are the tasks of the other lines, which count towards their users' limits."""
        pool, now, settings = self.pool, time.time(), self._board.config.queue
        for job_id in list(self._shunning):
            self.index(pool.jobs[job_id])
        pool.is_stale = False
        if pool.problem or not pool.knows_its_machines or time.monotonic() < pool.paused_until:
            self.decided = None
            return
        waiting, most_gpus = list(self.waiting.values()), {}
        if settings.gpus_per_user is not None or settings.users:
            limits = (
                (user, settings.limit_of(user, "gpus_per_user")) for user in {job.user for job in waiting}
            )
            most_gpus = {user: limit for user, limit in limits if limit is not None}
        # This line can neither use those tasks' room nor preempt them.
        running = [*self.running(), *(task._replace(agent_id="", rank=0) for task in elsewhere)]
        passed = self.decided.decision.passed if self.decided else {}
        situation = Situation(waiting, running, pool.machines(now), now, shares.used, most_gpus, passed)
        decision = decide(situation)
        for task, needy in decision.preempted:
            (job := pool.jobs[task.job_id]).progress.preempt(task.number, needy.job_id)
            self._board.touch(job)
        for chosen, agents in decision.starts:
            self._launch(pool.jobs[chosen.job_id], agents)
        pool.after_decision(situation, decision)
        self.decided = Decided(situation, decision, Reasons(situation, decision))

    def why(self, job: ActiveJob) -> tuple[str, bool]:
        """Returns why the job's waiting instances wait, and whether that will hold for more than a moment."""
        if not job.progress.waiting:
            return "", True
        if job.stored.after and not job.standing.is_released:
            return f"it runs after {', '.join(job.stored.after)}", True
        if job.lacks_secrets:
            return (
                f"its secrets are gone, as after a reboot: `gpuexec attach -d {job.id}` gives them again",
                True,
            )
        if self.pool.problem:
            return self.pool.problem.problem, True
        if self.decided is None or (waiting := self.waiting.get(job.id)) is None:
            return "the scheduler is about to look for room", False
        aside = f" ({self.pool.out_of_use})" if self.pool.out_of_use and waiting.gpus else ""
        return self.decided.reasons.why(waiting) + aside, not self.decided.reasons.awaits_an_offer(waiting)
