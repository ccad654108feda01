"""Puts the jobs that earlier releases stored into the scheduler's queue."""

from functools import partial

import msgspec

from executor.scheduler.pools.mesos.task_builder import demand_of
from executor.scheduler.server.core import Core
from executor.scheduler.store import migration
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.migration import OldJob
from isolators.base import log
from isolators.errors import Failure, as_failure


def _store(core: Core, old: OldJob) -> None:
    if core.database.job(old.stored.id):
        # An earlier scheduler was killed between storing the job and removing its old files.
        return
    job = ActiveJob(
        old.stored, old.standing, core.seal.sealed(old.secrets) if old.secrets else None, old.steps
    )
    job.look_back(old.steps)
    with core.database.transaction():
        for step in old.steps:
            core.database.add_step(job.id, msgspec.json.encode(step))
            for instance in (each for each in step.instances if each.agent):
                core.database.add_attempt(job.id, instance)
        # As before the takeover, `attach` does not replay the output of instances that had ended.
        job.standing.seen = max((number for number, _ in core.database.raw_steps(job.id)), default=0)
        core.database.add(job.stored, old.keys, job.standing, job.sealed)
    core.activate(job, old.login)


def take_over_old_jobs(core: Core, job_ids: list[str]) -> dict[str, Failure]:
    """Takes over each job that it can, and returns why not for the rest. This waits for their old clients."""
    left = {}
    for job_id in job_ids:
        try:
            migration.take_over(
                core.state_dir, job_id, demand_of, lambda old: core.ask(partial(_store, core, old))
            )
        except (OSError, Failure) as error:
            left[job_id] = as_failure(error, f"take over {job_id}")
        else:
            log.info("%s is taken over from an older gpuexec", job_id)
    return left
