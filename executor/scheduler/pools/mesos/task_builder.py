"""Builds the TaskInfo that runs a job under gpuexec-executor."""

import math
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from executor.job import publishing
from executor.job.checkpoint import LABEL
from executor.job.keys.program import is_local_image, names_squashfs
from executor.job.model import Job
from executor.mesos.wire import Label, Labels
from executor.scheduler.policy.amounts import GPU_MEMORY, Amounts
from executor.scheduler.policy.attributes import constraints_of
from executor.scheduler.policy.placement import Demand
from executor.scheduler.pools.instances import Instances, check_runnable, gang_variables
from executor.scheduler.pools.mesos.api.wire import Offer
from executor.scheduler.pools.mesos.locality import image_label
from executor.scheduler.pools.mesos.resources import OfferedResources, port_numbers
from executor.scheduler.store.records import Deployment, StoredJob
from isolators.base.host_view import HOST_ROOT
from isolators.errors import EXIT_USAGE, Invalid

EXECUTOR_NEEDS = {"cpus": 0.1, "mem": 192.0}
_DEFAULT_CPUS, _DEFAULT_MEMORY = 1.0, 1 << 30
_SHUTDOWN_MARGIN = 2.0


class Member(NamedTuple):
    """An instance that is about to be launched, with the offer that it goes on."""

    task_id: str
    number: int
    offer: Offer
    pool: OfferedResources
    local_executor: str | None = None
    """The executor's path, where the agent is on this machine."""


def with_named_ports(job: Job) -> Job:
    """Adds the host's side of each published port to the job's `ports`, so that Mesos offers a number."""
    if publishing.EXPOSED in job.publish:
        raise Invalid("ports are asked for before the image is read", "Name each with -p PORT.", EXIT_USAGE)
    named = list(dict.fromkeys(publishing.by_name(job.publish)))
    ports = tuple(dict.fromkeys((*job.ports, *(str(port.outer) for port in named))))
    try:
        return replace(job, ports=ports, publish=tuple(map(str, named))) if named else job
    except ValueError as error:
        raise Invalid(str(error), "Publish fewer ports, or use the host's network.", EXIT_USAGE) from error


def task_needs(job: Job) -> Amounts:
    if job.gpus.count is None or job.gpus.ids:
        raise Invalid(
            f"a Mesos agent chooses the GPUs, so they cannot be `{job.gpus}`", "Give a count.", EXIT_USAGE
        )
    memory = (job.memory or _DEFAULT_MEMORY) / (1 << 20)
    return {
        **(
            {GPU_MEMORY: math.ceil(job.gpu_memory / (1 << 20))}
            if job.gpu_memory
            else {"gpus": job.gpus.count}
        ),
        "cpus": job.cpus or _DEFAULT_CPUS,
        "mem": memory,
        "disk": (job.disk or 0) / (1 << 20),
        "ports": len(with_named_ports(job).ports) + (1 if job.gang else 0),
    }


def check_submittable(job: Job, deployment: Deployment) -> None:
    task_needs(job)
    if job.image and deployment.taskfs:
        raise Invalid("the job has both an image and --taskfs", "Keep one.", EXIT_USAGE)
    check_runnable(job)


def demand_of(job: Job) -> Demand:
    needs = {name: value + EXECUTOR_NEEDS.get(name, 0) for name, value in task_needs(job).items()}
    deadline = float(job.deadline) if job.deadline else None
    return Demand(needs, constraints_of(job), job.placement == "spread", job.gang, deadline, image_label(job))


def _host_volume(host_path: str, container_path: str, read_only: bool) -> dict[str, Any]:
    return {"host_path": host_path, "container_path": container_path, "mode": "RO" if read_only else "RW"}


def _docker_image(name: str) -> dict[str, Any]:
    return {"type": "DOCKER", "docker": {"name": name}}


def _with_paths_in_sandbox(job: Job, stored: StoredJob | None) -> tuple[Job, list[dict[str, Any]]]:
    """Returns the job with its host paths moved into the sandbox, and the volumes that mount them there.

    Mesos does the mounting, because an agent's default policy allows nothing else, and because that works
    from the executor's own root filesystem too. But Mesos would mount anything, so the paths that a confined
    job names stay as they are, for the executor to check."""
    mounts: list[dict[str, Any]] = []

    def mounted(path: str, read_only: bool) -> str:
        mounts.append(_host_volume(path, f"mount-{len(mounts)}", read_only))
        return f"./{mounts[-1]['container_path']}"

    is_confined = bool(stored and stored.is_confined)
    if (code := job.project) and code.archive and (not stored or not is_confined or stored.has_own_archive):
        job = replace(job, code=replace(code, archive=mounted(code.archive, True)))
    if is_confined:
        return job, mounts
    # A squashfs image must be in the operator's host paths, and the executor could not tell through a mount.
    image = job.image
    if image and is_local_image(image) and not names_squashfs(image):
        image = mounted(image, True)
    volumes = tuple(v if v.is_managed else v.at(mounted(v.host_path, v.read_only)) for v in job.volumes)
    resume = job.resume and mounted(job.resume, False)
    return replace(job, image=image, volumes=volumes, resume=resume), mounts


def _command(deployment: Deployment, local_executor: str | None) -> dict[str, Any]:
    if deployment.executor_command:
        return {"shell": True, "value": f"exec {deployment.executor_command}"}
    if local_executor and not deployment.executor_image:
        return {"shell": True, "value": f"exec {shlex.quote(local_executor)}"}
    return {"shell": True, "value": "exec gpuexec-executor"}


class TaskBuilder:
    """Makes the TaskInfos for a job's instances, once each has an offer."""

    def __init__(
        self,
        job: Job,
        deployment: Deployment,
        *,
        labels: Labels | None = None,
        stored: StoredJob | None = None,
    ) -> None:
        """`stored` is given for a submitted job."""
        self._deployment, self._needs, self._labels = deployment, task_needs(job), labels
        self._job, self._volumes = _with_paths_in_sandbox(with_named_ports(job), stored)
        if deployment.taskfs:
            image = _docker_image(deployment.taskfs)
            self._volumes.append({"container_path": "taskfs", "mode": "RO", "image": image})
        job_id, resumes_by_name = (stored.id, stored.resumes_by_name) if stored else (None, True)
        self._instances = Instances(self._job, job_id, resumes_by_name=resumes_by_name)

    def _executor(self, member: Member) -> dict[str, Any]:
        container: dict[str, Any] = {"type": "MESOS", "volumes": self._volumes}
        if image := self._deployment.executor_image:
            container["mesos"] = {"image": _docker_image(image)}
            # The executor finds the host's config, state folder and driver under this mount.
            container["volumes"] = [*self._volumes, _host_volume("/", HOST_ROOT, False)]
        executor = {
            # Mesos would reuse an executor of the same id, even with another image.
            "executor_id": {"value": member.task_id},
            "name": "gpuexec",
            "command": _command(self._deployment, member.local_executor),
            "resources": member.pool.take(EXECUTOR_NEEDS),
            "container": container,
        }
        if (grace := self._job.kill_grace) is not None:
            executor["shutdown_grace_period"] = {"nanoseconds": int((grace + _SHUTDOWN_MARGIN) * 1e9)}
        return executor

    def build(self, members: Sequence[Member]) -> list[dict[str, Any]]:
        """Returns a TaskInfo for each member, and takes its resources from its pool.

        The members of a gang must come in one call, in the order of their ranks."""
        job, tasks, meeting_point = self._job, [], None
        for member in members:
            resources = member.pool.take(self._needs)
            ports = port_numbers(resources)
            data, checkpoint = self._instances.keys_of(member.number, members[0].task_id)
            labels = list(self._labels.labels if self._labels else ())
            if checkpoint:
                labels.append(Label(LABEL, msgspec.json.encode(checkpoint).decode()))
            if job.gang:
                address = member.offer.url.address
                meeting_point = meeting_point or (address.ip or address.hostname, ports[-1])
                data["env"] = gang_variables(job, member.number, *meeting_point) | data.get("env", {})
            task: dict[str, Any] = {
                "name": job.name or "gpuexec",
                "task_id": {"value": member.task_id},
                "agent_id": {"value": member.offer.agent_id.value},
                "resources": resources,
                "executor": self._executor(member),
                "data": msgspec.json.encode(data),
            }
            if labels:
                task["labels"] = Labels(tuple(labels))
            if job.ports:
                named = [{"name": name, "number": n} for name, n in zip(job.ports, ports, strict=False)]
                task["discovery"] = {"visibility": "FRAMEWORK", "ports": {"ports": named}}
            tasks.append(task)
        return tasks
