"""Builds the TaskInfo that runs a job under gpuexec-executor."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.config import CONFIG_FOLDER, STATE_FOLDER
from executor.framework import placement
from executor.framework.placement import Amounts, Resource
from executor.job import Job, is_local_image
from executor.job_parts import LogSettings
from isolators.errors import EXIT_USAGE, Invalid

EXECUTOR_NEEDS = {"cpus": 0.1, "mem": 192.0}
_DEFAULT_CPUS, _DEFAULT_MEMORY = 1.0, 1 << 30
_SHUTDOWN_MARGIN = 2.0


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    executor_image: str | None = None
    """Runs the executor in its own root filesystem, from this image in the agent's registry."""
    executor_command: str | None = None
    taskfs: str | None = None
    """An image that the agent provides as the task's filesystem."""
    host_folders: tuple[str, ...] = (CONFIG_FOLDER, STATE_FOLDER)
    """Shared with an executor that is in its own root filesystem."""


def task_needs(job: Job) -> Amounts:
    if job.gpus.count is None or job.gpus.ids:
        raise Invalid(
            f"a Mesos agent chooses the GPUs, so they cannot be `{job.gpus}`", "Give a count.", EXIT_USAGE
        )
    memory = (job.memory or _DEFAULT_MEMORY) / (1 << 20)
    return {
        "gpus": job.gpus.count,
        "cpus": job.cpus or _DEFAULT_CPUS,
        "mem": memory,
        "disk": (job.disk or 0) / (1 << 20),
        "ports": len(job.ports),
    }


def total_needs(job: Job) -> Amounts:
    return {name: value + EXECUTOR_NEEDS.get(name, 0) for name, value in task_needs(job).items()}


def _host_volume(host_path: str, container_path: str, read_only: bool) -> dict[str, Any]:
    return {"host_path": host_path, "container_path": container_path, "mode": "RO" if read_only else "RW"}


def _docker_image(name: str) -> dict[str, Any]:
    return {"type": "DOCKER", "docker": {"name": name}}


def _with_paths_in_sandbox(job: Job) -> tuple[Job, list[dict[str, Any]]]:
    """Mesos mounts the job's host paths. That is all that an agent's default policy allows, and it
    works from the executor's own root filesystem too."""
    mounts: list[dict[str, Any]] = []

    def mounted(path: str, read_only: bool) -> str:
        mounts.append(_host_volume(path, f"mount-{len(mounts)}", read_only))
        return f"./{mounts[-1]['container_path']}"

    image = mounted(job.image, True) if job.image and is_local_image(job.image) else job.image
    volumes = tuple(volume.at(mounted(volume.host_path, volume.read_only)) for volume in job.volumes)
    return replace(job, image=image, volumes=volumes), mounts


def _command(deployment: Deployment, local_executor: str | None) -> dict[str, Any]:
    if deployment.executor_command:
        return {"shell": True, "value": f"exec {deployment.executor_command}"}
    if local_executor and not deployment.executor_image and os.path.exists(local_executor):
        return {"shell": True, "value": f"exec {shlex.quote(local_executor)}"}
    return {"shell": True, "value": "exec gpuexec-executor"}


def build_task(
    job: Job,
    deployment: Deployment,
    *,
    task_id: str,
    agent_id: str,
    offered: Sequence[Resource],
    local_executor: str | None = None,
) -> dict[str, Any]:
    """`local_executor` is the executor's path, where the agent is on this machine."""
    for_task, left = placement.take(offered, task_needs(job))
    job, volumes = _with_paths_in_sandbox(job)
    if job.processes and not (job.logs and job.logs.destination):
        # So that there is something for `submit` to show.
        job = replace(job, logs=replace(job.logs or LogSettings(), destination="both"))
    container: dict[str, Any] = {"type": "MESOS", "volumes": volumes}
    if deployment.taskfs:
        volumes.append({"container_path": "taskfs", "mode": "RO", "image": _docker_image(deployment.taskfs)})
    if deployment.executor_image:
        container["mesos"] = {"image": _docker_image(deployment.executor_image)}
        volumes += [_host_volume(path, path, path == CONFIG_FOLDER) for path in deployment.host_folders]
    executor = {
        # Mesos would reuse an executor of the same id, even with another image.
        "executor_id": {"value": task_id},
        "name": "gpuexec",
        "command": _command(deployment, local_executor),
        "resources": placement.take(left, EXECUTOR_NEEDS)[0],
        "container": container,
    }
    if job.kill_grace is not None:
        executor["shutdown_grace_period"] = {"nanoseconds": int((job.kill_grace + _SHUTDOWN_MARGIN) * 1e9)}
    return {
        "name": job.name or "gpuexec",
        "task_id": {"value": task_id},
        "agent_id": {"value": agent_id},
        "resources": for_task,
        "executor": executor,
        "data": msgspec.json.encode(documents.plain(job)),
    }
