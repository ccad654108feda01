"""Works out what a job needs of the scheduler's own host, and what that host has."""

import os
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from executor.config import Config
from executor.job import publishing
from executor.job.model import Job
from executor.scheduler.policy import attributes
from executor.scheduler.policy.amounts import Amounts, rounded_down, rounded_up
from executor.scheduler.policy.placement import HOST, HOST_PORT, SOME_GPUS, Demand, Room
from executor.scheduler.pools.host.survey import Survey, as_if_mended, cpus
from isolators.errors import Failure
from isolators.gpu import allocator
from isolators.gpu.callers_gpus import callers_gpus
from isolators.gpu.inventory import kernel
from isolators.gpu.model import Gpu
from isolators.gpu.requirements import Host, Requirements

# A task with no GPU needs one place, so that a long sweep of those does not start all at once.
_PLACES_FOR_EACH_CPU, _LEAST_PLACES = 2, 16
_PART_FOR_ONE_ADDRESS = 0.001


def units_of(survey: Survey, gpus: list[Gpu]) -> list[Gpu]:
    """Returns the GPUs and MIG instances that a task can be given, of `gpus`."""
    return [gpu for gpu in gpus if gpu.uuid in survey.leasable and not gpu.mig_enabled]


def besides_gpus() -> Amounts:
    places = max(cpus() * _PLACES_FOR_EACH_CPU, _LEAST_PLACES)
    return {"cpus": cpus(), "mem": kernel.host_memory() >> 20, "places": places}


def attributes_of(survey: Survey) -> attributes.Attributes:
    text = attributes.agent_attributes(survey.gpus, survey.driver, survey.cuda) if survey.driver else ""
    pairs = (pair.partition(":")[::2] for pair in text.split(";") if pair)
    return {"hostname": os.uname().nodename, **dict(pairs)}


def choices_of(needs: Amounts) -> Collection[str] | None:
    """Returns the UUIDs of the only GPUs that suit a job, or None if all do."""
    names = (name.removeprefix(SOME_GPUS) for name in needs if name.startswith(SOME_GPUS))
    return next((name.split(",") for name in names), None)


def _gpus(job: Job, survey: Survey, config: Config, variables: Mapping[str, str]) -> Amounts:
    if survey.problem:
        raise Failure(survey.problem, survey.remedy)
    # The image's compat driver may supply a newer CUDA, so that need is left to the launch.
    requirements, host = Requirements(replace(job.requires, cuda=None), {}), Host(survey.driver, survey.cuda)
    gpus = survey.gpus if job.gpus.count is None else as_if_mended(survey.gpus)
    pool = allocator.eligible(
        job.gpus,
        gpus,
        config.gpu.leasable,
        lambda gpu: requirements.unmet(host, gpu),
        callers_gpus(variables, gpus),
        job.gpu_memory or 0,
    )
    needed: float = pool.needed
    if job.gpu_memory:
        # The queue counts a share as that part of the smallest GPU that could have it.
        smallest = min(gpu.memory for gpu in pool.gpus)
        needed = rounded_up(job.gpu_memory / smallest)
        if job.gang:
            # A gang must really fit when the count says so, so it also counts what its shares leave unusable.
            needed = rounded_down(1 / (smallest // job.gpu_memory))
    uuids = sorted(gpu.uuid for gpu in pool.gpus)
    is_any = len(uuids) == len(units_of(survey, gpus))
    return {"gpus": needed} | ({} if is_any else {SOME_GPUS + ",".join(uuids): needed})


def _fixed_ports(job: Job) -> Amounts:
    """Returns the host's ports that a job names by number.

    Tasks can share a number on different addresses. So a port on one address is a resource of its own, and
    takes only a small part of the number, which is enough to keep out a task that wants every address."""
    publishing.check_distinct(ports := publishing.parse(job.publish))
    needs: dict[str, float] = {}
    for port in (port for port in ports if isinstance(port.outer, int)):
        number = f"{port.outer}/{port.protocol}"
        needs[HOST_PORT + number] = _PART_FOR_ONE_ADDRESS if port.address else 1
        if port.address:
            needs[f"{HOST_PORT}{port.address}:{number}"] = 1
    return needs


def ports_in(needs: Amounts) -> Amounts:
    """Returns what the host has of each port that `needs` names."""
    return {name: 1 for name in needs if name.startswith(HOST_PORT)}


def whole_host(survey: Survey, demand: Demand) -> Room:
    """Returns the host as it would be with no task and no fault, with the resources that `demand` names."""
    some = {name: len(choices_of(demand.needs) or ()) for name in demand.needs if name.startswith(SOME_GPUS)}
    return Room(
        HOST,
        {**besides_gpus(), "gpus": len(units_of(survey, survey.gpus)), **some, **ports_in(demand.needs)},
        attributes_of(survey),
    )


def demand_of(job: Job, survey: Survey, config: Config, variables: Mapping[str, str]) -> Demand:
    """Returns what one instance needs. CPUs and memory count only if the job states them.

    `variables` are the submitter's, which may limit its GPUs. Raises if no GPU here could ever suit it."""
    needs = dict(_gpus(job, survey, config, variables) if job.gpus else {"places": 1})
    needs |= {"cpus": job.cpus} if job.cpus else {}
    needs |= {"mem": job.memory / (1 << 20)} if job.memory else {}
    needs |= _fixed_ports(job)
    constraints = [each for each in attributes.constraints_of(job) if not each.is_hint]
    return Demand(needs, constraints, gang=job.gang, deadline=float(job.deadline) if job.deadline else None)
