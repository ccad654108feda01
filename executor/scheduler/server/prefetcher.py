"""Has the images and code of waiting jobs fetched, while other tasks still hold the GPUs.

A prefetch is a `low` job of the scheduler's own, with no GPU. It has the rights and the registry login of the
job that it serves, and its task ends where that job's launch would have found its image. It only saves time:
whatever goes wrong with it, the job's own launch tries again, and reports.
"""

import hashlib
import time
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.job.keys.program import Code, is_local_image
from executor.job.model import Job
from executor.scheduler.policy import placement
from executor.scheduler.policy.prefetching import likely_places
from executor.scheduler.policy.situation import Machine, Waiting
from executor.scheduler.server.line import Line
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.records import OWN_USER, Prefetch, Secrets, StoredJob
from isolators.base import log, storage

_MOST_AT_ONCE = 4
# A job that starts this soon gains nothing.
_LEAST_WAIT = 1.0
_PATIENCE_FOR_ROOM = 30.0
# A prefetch may have failed, or its image have been removed since, so it is repeated while its job waits.
_REPEAT_SECONDS = 600.0
_JOBS_REMEMBERED = 256
_ARCHIVES = ".tar", ".tgz", ".tar.gz", ".tar.zst"


def _fetching(job: Job) -> Job:
    """Returns a job that names only what a host must fetch or unpack for `job`.

    An executor that knows nothing of prefetches runs this job, so it replaces the image's entry point. An
    image that may not be pulled is named too: looking it up keeps later prefetches from removing it."""
    image = job.image
    if image and is_local_image(image) and not image.endswith(_ARCHIVES):
        image = None
    code = Code(image=job.project.image) if job.project and job.project.image else None
    return Job(
        name="prefetch",
        entrypoint=("true",),
        image=image,
        pull=job.pull,
        code=code,
        user=job.user,
        groups=job.groups,
    )


class Prefetcher:
    """Starts and stops the prefetches of one line."""

    def __init__(self, line: Line) -> None:
        self._line, self._pool, self._board = line, line.pool, line.pool.board
        self._begun: dict[tuple[str, str], float] = {}
        """When each key was last fetched to each agent."""
        self._needs_of = lru_cache(_JOBS_REMEMBERED)(self._read_needs)

    def _read_needs(self, job_id: str) -> tuple[Job, str | None]:
        """Returns the job that fetches for that job, and a key that all jobs with the same needs share."""
        stored, keys = self._pool.jobs[job_id].stored, self._board.database.keys_of(job_id)
        job, deployment = (
            _fetching(documents.convert(msgspec.json.decode(keys), Job, job_id)),
            stored.deployment,
        )
        if stored.is_errand or not (job.image or job.code or deployment.taskfs or deployment.executor_image):
            return job, None
        facts = documents.plain(job), deployment, stored.account.uid, stored.surroundings.config
        return job, hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]

    def _key_of(self, waiting: Waiting) -> str | None:
        job = self._pool.jobs.get(waiting.job_id)
        if job is None or not job.progress.waiting or time.time() < job.stored.created + _LEAST_WAIT:
            return None
        return self._needs_of(job.id)[1]

    def _is_of_use(self, errand: ActiveJob, prefetch: Prefetch, is_wanted: bool) -> bool:
        """A prefetch that is under way goes on while its job may still come, or has come, to its agent."""
        if not errand.progress.live:
            return is_wanted and time.time() < errand.stored.created + _PATIENCE_FOR_ROOM
        if is_wanted or (job := self._pool.jobs.get(prefetch.job_id)) is None:
            return is_wanted
        agents = (each.agent.id for each in job.progress.live.values() if each.agent)
        return bool(job.progress.waiting) or prefetch.agent_id in agents

    def _start(self, served: ActiveJob, machine: Machine, key: str) -> bool:
        """Queues a prefetch for the job `served`. Returns False instead if the agent has no room for one.

        An agent that has run the image gets one too, because it may have removed the image since."""
        stored, job, agent_id = served.stored, self._needs_of(served.id)[0], machine.room.agent_id
        job, demand = self._pool.as_prefetch(job, machine)
        if not placement.room_for(demand, machine.with_room(machine.idle)):
            return False
        errand = StoredJob(
            id=f"job-{storage.random_name()}",
            created=time.time(),
            stamp=0,
            submitter=OWN_USER,
            account=stored.account,
            is_confined=stored.is_confined,
            priority="low",
            demand=demand,
            destination=stored.destination,
            deployment=stored.deployment,
            surroundings=stored.surroundings,
            prefetch=Prefetch(served.id, agent_id, key),
        )
        secrets, seal = self._board.seal.opened(served.sealed, Secrets), self._board.seal
        sealed = seal.sealed(replace(secrets, values={})) if secrets and secrets.registry_auth else None
        self._board.add(errand, msgspec.json.encode(documents.plain(job)), sealed)
        log.info("%s fetches for %s, to %s", errand.id, served.id, machine.room.attributes.get("hostname"))
        return True

    def tend(self) -> None:
        if (decided := self._line.decided) is None or not self._pool.jobs:
            self._begun.clear()
            return
        situation, now, busy = decided.situation, time.monotonic(), set[str]()
        wanted = likely_places(situation, decided.decision, self._key_of, self._board.config.queue.prefetch)
        for errand in list(self._line.prefetches.values()):
            prefetch = errand.stored.prefetch
            assert prefetch
            place = prefetch.agent_id, prefetch.key
            busy.add(prefetch.agent_id)
            if self._is_of_use(errand, prefetch, place in wanted):
                self._begun[place] = now
            else:
                self._begun.pop(place, None)
                errand.progress.stop()
                self._board.touch(errand)
        # Once no job wants a key, the next one that does gets a prefetch of its own.
        keys, since = {key for _, key in wanted}, now - _REPEAT_SECONDS
        self._begun = {place: at for place, at in self._begun.items() if place[1] in keys and at > since}
        machines = {each.room.agent_id: each for each in situation.machines}
        for (agent_id, key), job in wanted.items():
            is_due = len(busy) < _MOST_AT_ONCE and agent_id not in busy and (agent_id, key) not in self._begun
            if is_due and self._start(self._pool.jobs[job.job_id], machines[agent_id], key):
                self._begun[agent_id, key] = now
                busy.add(agent_id)
