"""Turns a TaskInfo into a request for the core."""

import argparse
import math
import os
from typing import NamedTuple

from msgspec.structs import replace

from executor import documents
from executor.aurora.thrift import looks_like_struct
from executor.config import CONFIG_FOLDER, STATE_FOLDER, Config, state_folder
from executor.job import Job
from executor.mesos import wire
from executor.mesos.environment import AgentEnvironment
from executor.mesos.plain_fields import assigned_ports, check_from, with_plain_fields
from executor.request import PRIVATE_FOLDER, AgentContainer, TaskRequest
from isolators.errors import Invalid
from isolators.gpu.request import GpuRequest
from isolators.paths import is_within
from isolators.units import Size
from isolators.volumes import Volume

_SOURCE = "TaskInfo.data"


def _state_dir(env: AgentEnvironment) -> str:
    folder = state_folder()
    if env.has_own_rootfs and folder == STATE_FOLDER and not os.path.isdir(folder):
        return f"{env.sandbox}/{PRIVATE_FOLDER}/state"
    return folder


def _gpus(job: Job, task: wire.TaskInfo) -> GpuRequest:
    granted = wire.total(task.resources, "gpus")
    if granted != int(granted):
        raise Invalid(f"the task has {granted:g} GPUs, and GPUs are not shared", "Ask for a whole number.")
    if job.gpus.ids:
        raise Invalid(
            "the job names its GPUs, but under Mesos the agent chooses them", "Give a count instead."
        )
    if job.gpus and (job.gpus.count or 1) > granted:
        raise Invalid(
            f"the job asks for gpus = {job.gpus}, but the TaskInfo's resources hold {granted:g}",
            "Add a `gpus` resource to the task; the framework needs the GPU_RESOURCES capability.",
        )
    return GpuRequest(int(granted))


def _memory(task: wire.TaskInfo) -> Size | None:
    mebibytes = float(task.limits["mem"].value) if "mem" in task.limits else wire.total(task.resources, "mem")
    return Size(mebibytes * (1 << 20)) if mebibytes and math.isfinite(mebibytes) else None


class Placement(NamedTuple):
    """What the tasks of one executor share."""

    env: AgentEnvironment
    executor: wire.ExecutorInfo
    tasks: list[wire.TaskInfo]
    flags: argparse.Namespace


def _agent(
    task: wire.TaskInfo, placement: Placement, config: Config
) -> tuple[AgentContainer, list[wire.Volume]]:
    """Also returns the executor's volumes that are not for itself alone."""
    env, executor, root = placement.env, placement.executor, config.gpu.driver_root
    private = [root] if env.has_own_rootfs and root and root != "/" else []
    volumes = [
        volume
        for volume in (executor.container.volumes if executor.container else ())
        if not any(
            is_within(volume.container_path, folder) for folder in (STATE_FOLDER, CONFIG_FOLDER, *private)
        )
    ]
    resources = [*executor.resources, *(resource for each in placement.tasks for resource in each.resources)]
    agent = AgentContainer(
        task_id=task.task_id.value,
        sandbox=env.sandbox,
        sandbox_on_host=env.sandbox_on_host,
        gpus=int(wire.total(resources, "gpus")),
        mounted=[os.path.join(env.sandbox, volume.container_path) for volume in volumes],
        private=private,
        health_check=check_from(task.health_check),
        check=check_from(task.check),
    )
    return agent, volumes


def _from_aurora(
    task: wire.TaskInfo,
    placement: Placement,
    volumes: list[wire.Volume],
    request: TaskRequest,
    config: Config,
) -> tuple[TaskRequest, Config]:
    from executor.aurora.payload import read_assigned_task
    from executor.aurora.translate import translate

    # Mesos has mounted the job's volumes for the executor, and the task's image needs them again.
    sandbox, has_image = placement.flags.sandbox_mount_point, any(volume.image for volume in volumes)
    inside = sandbox if has_image else os.path.realpath(placement.env.sandbox)
    passed_on = tuple(
        Volume(v.container_path, os.path.normpath(os.path.join(inside, v.container_path)), v.mode == "RO")
        for v in volumes
        if not v.image and (has_image or not v.container_path.startswith("/"))
    )
    assigned = read_assigned_task(task.data)
    job, ports, rules, patience = translate(assigned, placement.flags, passed_on, os.environ)
    announcer = replace(
        config.announcer, timeout=patience, hostname=config.announcer.hostname or assigned.hostname
    )
    if job.announce and job.announce.path.startswith("/") and not announcer.allow_custom_path:
        job = replace(job, announce=replace(job.announce, path=job.name))
    job = replace(job, instance=assigned.instance)
    return replace(request, job=job, ports=ports, thermos=rules), replace(config, announcer=announcer)


def _request(task: wire.TaskInfo, placement: Placement, config: Config) -> tuple[TaskRequest, Config]:
    agent, volumes = _agent(task, placement, config)
    holder = f"the Mesos task {task.task_id.value!r} of framework {placement.env.framework_id}"
    request = TaskRequest(job=Job(), holder=holder, state_dir=_state_dir(placement.env), agent=agent)
    if looks_like_struct(task.data):
        request, config = _from_aurora(task, placement, volumes, request, config)
    elif task.data or task.command or task.container:
        job = documents.convert(documents.parse(task.data, "json", _SOURCE), Job, _SOURCE)
        request = replace(request, job=job, ports=assigned_ports(job.ports, task))
    else:
        raise Invalid(
            f"{_SOURCE} is empty", 'Put the job there as JSON, such as {"command": ["nvidia-smi"]}.'
        )
    job = with_plain_fields(request.job, task)
    disk = Size(wire.total(task.resources, "disk") * (1 << 20)) or job.disk
    # The agent decides how CPU is shared. The task's own memory limit spares the executor when hit.
    job = replace(job, gpus=_gpus(job, task), cpus=None, cpu_shares=None, memory=_memory(task), disk=disk)
    return replace(request, job=job), config


def request_from(task: wire.TaskInfo, placement: Placement, config: Config) -> tuple[TaskRequest, Config]:
    """The config comes back with what an Aurora job decides for itself."""
    try:
        return _request(task, placement, config)
    except ValueError as error:
        raise Invalid(f"the TaskInfo cannot be run: {error}", "Correct it in the framework.") from error
