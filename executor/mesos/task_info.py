"""Turns a TaskInfo into a request for the core."""

import math
import os

from msgspec.structs import replace

from executor import documents
from executor.config import CONFIG_FOLDER, STATE_FOLDER, state_folder
from executor.job import Job
from executor.mesos import wire
from executor.mesos.environment import AgentEnvironment
from executor.request import PRIVATE_FOLDER, AgentContainer, TaskRequest
from isolators.errors import Invalid
from isolators.gpu.request import GpuRequest
from isolators.gpu.settings import GpuSettings
from isolators.paths import is_within
from isolators.units import Size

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


def request_from(
    task: wire.TaskInfo, executor: wire.ExecutorInfo, env: AgentEnvironment, gpu: GpuSettings
) -> TaskRequest:
    if not task.data:
        raise Invalid(
            f"{_SOURCE} is empty", 'Put the job there as JSON, such as {"command": ["nvidia-smi"]}.'
        )
    job = documents.convert(documents.parse(task.data, "json", _SOURCE), Job, _SOURCE)
    try:
        # The agent decides how CPU is shared. The task's own memory limit spares the executor when hit.
        disk = Size(wire.total(task.resources, "disk") * (1 << 20)) or job.disk
        job = replace(job, gpus=_gpus(job, task), cpus=None, cpu_shares=None, memory=_memory(task), disk=disk)
    except ValueError as error:
        raise Invalid(f"the task's resources are too small: {error}", "Raise its `mem`.") from error
    volumes = executor.container.volumes if executor.container else ()
    mounted = [os.path.join(env.sandbox, volume.container_path) for volume in volumes]
    private = [gpu.driver_root] if env.has_own_rootfs and gpu.driver_root not in (None, "/") else []
    ours = (STATE_FOLDER, CONFIG_FOLDER, *filter(None, private))
    agent = AgentContainer(
        sandbox=env.sandbox,
        sandbox_on_host=env.sandbox_on_host,
        gpus=int(wire.total([*task.resources, *executor.resources], "gpus")),
        mounted=[path for path in mounted if not any(is_within(path, folder) for folder in ours)],
        private=list(filter(None, private)),
    )
    holder = f"the Mesos task {task.task_id.value!r} of framework {env.framework_id}"
    return TaskRequest(job=job, holder=holder, state_dir=_state_dir(env), agent=agent)
