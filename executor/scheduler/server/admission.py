"""Checks a submitted job, and adds it to the queue. This runs on its caller's thread, and so may wait."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import cast

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.config import load_config
from executor.job import packing, sweeps, templates
from executor.job.checkpoint import JOB_ID
from executor.job.model import Job
from executor.job.owner import LONGEST, labels_to_keep
from executor.scheduler.policy import placement
from executor.scheduler.policy.placement import Demand
from executor.scheduler.pools.host import demand as host_demand
from executor.scheduler.pools.host.pool import HostPool
from executor.scheduler.pools.instances import check_runnable
from executor.scheduler.pools.mesos import task_builder
from executor.scheduler.pools.mesos.api.access import Access
from executor.scheduler.pools.mesos.api.leader import with_plain_master
from executor.scheduler.pools.mesos.pool import MesosPool
from executor.scheduler.protocol import LARGEST_REQUEST, Away, Choices, Submit
from executor.scheduler.server import trust
from executor.scheduler.server.core import Core, no_such_job
from executor.scheduler.server.finding import find_one
from executor.scheduler.server.settings import Settings
from executor.scheduler.server.trust import Caller
from executor.scheduler.server.uploads import Upload
from executor.scheduler.store.records import Destination, Login, Secrets, StoredJob, Surroundings
from executor.scheduler.store.secrets import with_secrets, without_secrets
from isolators.errors import EXIT_USAGE, Failure, Invalid, brief, one_line

# Agents take a moment to register with a new master.
_SETTLE_SECONDS = 2.0
_PAUSE, _LISTING_PAUSE = 0.02, 0.25
_POOL_SECONDS, _SURVEY_SECONDS = 90.0, 330.0
_FRESH_SECONDS = 10.0
_MOST_INSTANCES = 1_000_000
_LARGEST_RECORD = 64 << 10
_MOST_PARAMS = 256


def _until(core: Core, is_ready: Callable[[], bool], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not core.ask(is_ready):
        if time.monotonic() > deadline:
            raise Failure(f"the scheduler has not managed to {what} within {seconds:g} s", "Look in its log.")
        time.sleep(_PAUSE)


def reach_cluster(core: Core, destination: Destination, login: Login) -> MesosPool:
    """Returns the pool once it has subscribed, and so knows whether its framework has been torn down. A
    master that has answered before is not waited for."""

    def begin() -> MesosPool:
        pool = core.line_of(destination, login).pool
        assert isinstance(pool, MesosPool)
        pool.take_login(login)
        pool.try_again()
        pool.is_stale = True
        return pool

    def is_ready() -> bool:
        if pool.problem and pool.is_refused:
            raise pool.problem
        return (
            pool.has_listed
            if pool.problem is None
            else isinstance(pool.problem, Away) and pool.waits_for_master
        )

    pool = core.ask(begin)
    _until(core, is_ready, _POOL_SECONDS, f"reach {destination.master}")
    if login.principal not in (None, pool.login.principal) and not destination.credential:
        raise Invalid(
            f"your scheduler already uses this master and role as {pool.login.principal or 'nobody'}",
            "Name the other principal with --credential FILE.",
            EXIT_USAGE,
        )
    return pool


def check_waiting_limit(core: Core, stored: StoredJob) -> None:
    """Refuses one more waiting job of a user who has too many. Call it on the deciding thread."""
    user, limit = stored.submitter, core.config.queue.limit_of(stored.submitter, "waiting_per_user")
    if limit is not None:
        others = (job for job in core.jobs.values() if job.stored.submitter == user and job.id != stored.id)
        if sum(bool(job.progress.waiting) for job in others) >= limit:
            remedy = "Wait for some to start, or make one sweep of them. The limit is queue.waiting_per_user."
            raise Failure(f"{user} has {limit} jobs waiting already", remedy)
    if (
        stored.id not in core.jobs
        and core.instances_by_uid[stored.account.uid] + stored.instances > _MOST_INSTANCES
    ):
        raise Failure(
            f"a user's unfinished jobs may have {_MOST_INSTANCES} instances", "Wait for some to end."
        )


def _check_size_when_filled(job: Job) -> None:
    """Refuses a job that its parameters would blow up, before any of them is filled in."""
    sets = job.params if isinstance(job.params, tuple) else ()
    columns = job.params.values() if isinstance(job.params, dict) else (each.values() for each in sets)
    longest = max((len(value) for column in columns for value in column), default=0)
    uses = msgspec.json.encode(documents.plain(job)).count(b"params.")
    if len(sweeps.values_of(job.params, 0)) > _MOST_PARAMS or uses * longest > LARGEST_REQUEST:
        problem = (
            f"a job may have {_MOST_PARAMS} parameters, and {LARGEST_REQUEST >> 20} MiB with them filled in"
        )
        raise Invalid(problem, "Pass large values in files.", EXIT_USAGE)


class Admission:
    """One job on its way into the queue."""

    def __init__(self, core: Core, settings: Settings, caller: Caller, login: Login, request: Submit) -> None:
        self._core, self._settings, self._caller, self._request = core, settings, caller, request
        self._login = login
        # Only root can be a caller of both kinds of scheduler, and its own config may differ from the team's.
        self._is_callers_config = caller.is_privileged and not request.remote_host
        if self._is_callers_config and not settings.is_teams:
            self._config = load_config(request.surroundings.config)
            settings.config_flags = request.surroundings.config
        else:
            self._config = settings.read_config()
        self._has_new_config, core.config = core.config.gpu != self._config.gpu, self._config
        claimed = request.submitter if caller.is_privileged else None
        self._submitter = one_line(claimed or caller.name)[:LONGEST]

    def _choices(self) -> Choices:
        asked, usual = self._request.choices, self._settings.usual(self._config)
        if not self._caller.is_privileged:
            trust.check_choices(asked, usual, self._config)
        choices = with_plain_master(asked.laid_over(usual))
        if not choices.master and asked.taskfs:
            raise Invalid(
                "--taskfs is for a Mesos cluster", "Name one with --master, or use --image.", EXIT_USAGE
            )
        return choices

    def _job(self) -> Job:
        job = documents.convert(documents.parse(self._request.keys, "json", "the job"), Job, "the job")
        if (job.project and job.project.source) or any(packing.as_file(each).source for each in job.files):
            remedy = "Send their content, as `gpuexec submit` does."
            raise Invalid("the job names files to carry, and the scheduler reads none", remedy, EXIT_USAGE)
        if len(job.name or "") > LONGEST:
            raise Invalid(f"the job's name is longer than {LONGEST} characters", "Shorten it.", EXIT_USAGE)
        return with_secrets(job, self._request.secrets)

    def _within_limits(self, job: Job) -> Job:
        settings, caller = self._config.queue, self._caller
        if job.priority == "high" and not (caller.is_privileged or caller.is_among(settings.may_use_high)):
            remedy = "The operator decides that with queue.may_use_high."
            raise Invalid(f"{caller.name} may not use the priority high", remedy, EXIT_USAGE)
        if job.priority == "low" and job.stop_seconds > settings.longest_grace and not caller.is_privileged:
            problem = f"a low job must stop within {settings.longest_grace}"
            raise Invalid(problem, "Shorten its --kill-grace. The limit is queue.longest_grace.", EXIT_USAGE)
        deadline, longest = job.deadline or settings.default_deadline, settings.longest_deadline
        if longest and (deadline or 0) > longest:
            remedy = (
                "Shorten it, and go on from a checkpoint with --resume. The limit is queue.longest_deadline."
            )
            raise Invalid(
                f"the job's deadline is {deadline}, and the longest is {longest}", remedy, EXIT_USAGE
            )
        (job := replace(job, deadline=deadline or longest)).warning()
        _check_size_when_filled(job)
        templates.with_values(job, sweeps.hardest_values(job.params))
        return job

    def _surroundings(self) -> Surroundings:
        given = self._request.surroundings
        variables = {k: v for k, v in given.variables.items() if k == "PATH" or not self._settings.is_teams}
        config = (self._is_callers_config and given.config) or self._settings.config_flags
        return Surroundings(config=config, variables=variables, umask=given.umask & 0o777)

    def _demand_of_host(self, job: Job) -> Demand:
        core, asked_at = self._core, time.monotonic()
        oldest = asked_at if self._has_new_config else asked_at - _FRESH_SECONDS

        def is_surveyed() -> bool:
            if not (is_fresh := pool.survey is not None and (not job.gpus or pool.surveyed_at > oldest)):
                pool.look_again()
            return is_fresh

        check_runnable(job)
        pool = cast(HostPool, core.ask(lambda: core.line_of(None).pool))
        _until(core, is_surveyed, _SURVEY_SECONDS, "list the GPUs")
        assert pool.survey
        demand = host_demand.demand_of(job, pool.survey, self._config, self._surroundings().variables)
        whole = host_demand.whole_host(pool.survey, demand)
        if never := placement.shortfall(demand, job.instances if job.gang else 1, [whole], "agent"):
            raise Failure(never, "Ask for less.")
        return demand

    def _check_it_can_fit(self, pool: MesosPool, stored: StoredJob) -> None:
        def why_never() -> str | None:
            if pool.problem or pool.is_listing_refused or pool.has_agents_to_come:
                return None
            at_once = stored.instances if stored.gang else 1
            if never := placement.shortfall(stored.demand, at_once, pool.book.whole_agents(), "agent"):
                pool.list_agents()
            return never

        deadline = time.monotonic() + _SETTLE_SECONDS
        while never := self._core.ask(why_never):
            if time.monotonic() > deadline:
                raise Failure(never, "Ask for less, or use --wait DURATION if an agent is about to join.")
            time.sleep(_LISTING_PAUSE)

    def _stored(self, job: Job, choices: Choices, demand: Demand) -> StoredJob:
        request, core = self._request, self._core
        limit, gpus = (
            self._config.queue.limit_of(self._submitter, "gpus_per_user"),
            demand.needs.get("gpus", 0),
        )
        if limit is not None and (at_once := gpus * (job.instances if job.gang else 1)) > limit:
            problem = f"the job needs {at_once:g} GPUs at once, and {self._submitter} may hold {limit}"
            raise Invalid(problem, "Ask for fewer. The limit is queue.gpus_per_user.", EXIT_USAGE)
        stored = StoredJob(
            id=request.id,
            name=job.name,
            created=time.time(),
            stamp=0,
            submitter=self._submitter,
            account=self._caller.account,
            is_confined=not self._caller.is_privileged,
            priority=job.priority,
            after=list(
                dict.fromkeys(find_one(core.database, self._caller, text) for text in job.awaited_jobs)
            ),
            instances=job.instances,
            gang=job.gang,
            retries=job.retries,
            demand=demand,
            gpu_memory=int(job.gpu_memory or 0),
            stop_seconds=job.stop_seconds,
            image=job.image and brief(job.image),
            labels=labels_to_keep(job.labels, job.secrets),
            destination=choices.destination,
            deployment=choices.deployment,
            origin=request.origin,
            remote_host=request.remote_host,
            surroundings=self._surroundings(),
            is_session=request.is_session,
            has_own_archive=request.code_digest is not None,
        )
        if len(msgspec.json.encode(stored)) > _LARGEST_RECORD:
            remedy = "Give it fewer or shorter labels, constraints and secrets."
            raise Invalid(
                f"what the queue keeps of the job is over {_LARGEST_RECORD >> 10} KiB", remedy, EXIT_USAGE
            )
        return stored

    def _add(self, stored: StoredJob, keys: bytes) -> StoredJob:
        core, secrets = self._core, self._request.secrets
        check_waiting_limit(core, stored)
        return core.add(stored, keys, core.seal.sealed(secrets) if secrets != Secrets() else None)

    def run(self, upload: Upload) -> StoredJob:
        core, request, caller = self._core, self._request, self._caller
        if not re.fullmatch(JOB_ID, request.id):
            raise no_such_job(brief(request.id, 80))
        if known := core.database.job(request.id):
            if known.stored.account.uid != caller.account.uid:
                raise no_such_job(request.id)
            return known.stored
        # The agents and the ledger still know a removed job's tasks by its id.
        if core.database.was_removed(request.id):
            raise no_such_job(request.id)
        choices, job = self._choices(), self._within_limits(self._job())
        if not caller.is_privileged:
            config = self._settings.read_config(choices.destination.role if choices.destination else None)
            job = trust.confined(job, caller, config, core.state_dir, has_taskfs=bool(choices.taskfs))
        if destination := choices.destination:
            task_builder.check_submittable(job, choices.deployment)
            Access(destination, self._login)
        stored = self._stored(
            job, choices, task_builder.demand_of(job) if destination else self._demand_of_host(job)
        )
        if request.is_dry_run:
            return stored
        if destination:
            pool = reach_cluster(core, destination, self._login)
            if not request.may_never_fit:
                self._check_it_can_fit(pool, stored)
        core.ask(partial(check_waiting_limit, core, stored))
        if request.code_digest is not None:
            code = upload.planned(request.code_digest, stored.id)
            if destination:
                code = upload.send_to_store(self._config)
            else:
                upload.keep(code)
            job = replace(job, code=code)
        return core.ask(
            partial(self._add, stored, msgspec.json.encode(documents.plain(without_secrets(job))))
        )
