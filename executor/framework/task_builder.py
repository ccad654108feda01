"""Builds the TaskInfo that runs a job under gpuexec-executor."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.framework.attributes import constraints_of
from executor.framework.placement import Demand
from executor.framework.resources import Amounts, OfferedResources, port_numbers
from executor.framework.wire import Offer
from executor.job import publishing, sweeps, templates
from executor.job.keys.program import is_local_image, names_squashfs
from executor.job.keys.supervision import LogSettings
from executor.job.model import Job
from executor.mesos.wire import Label, Labels
from isolators.base import log, storage
from isolators.base.host_view import HOST_ROOT
from isolators.errors import EXIT_USAGE, Invalid

EXECUTOR_NEEDS = {"cpus": 0.1, "mem": 192.0}
_DEFAULT_CPUS, _DEFAULT_MEMORY = 1.0, 1 << 30
_SHUTDOWN_MARGIN = 2.0
# Room for what an instance adds to the job.
_ADDED_BYTES = 4096
_FOR_THE_CLIENT = ("gang", "retries", "constraints", "placement")


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    """How the executor, and an image that Mesos provides, are to reach the agent."""

    executor_image: str | None = None
    """An image in the agent's registry. If it is set, the executor runs with that as its root filesystem."""
    executor_command: str | None = None
    taskfs: str | None = None
    """An image that the agent provides as the task's filesystem."""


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
        "gpus": job.gpus.count,
        "cpus": job.cpus or _DEFAULT_CPUS,
        "mem": memory,
        "disk": (job.disk or 0) / (1 << 20),
        "ports": len(with_named_ports(job).ports) + (1 if job.gang else 0),
    }


def check_submittable(job: Job, deployment: Deployment) -> None:
    task_needs(job)
    if fixed := [port for port in publishing.parse(job.publish) if isinstance(port.outer, int)]:
        log.warning(
            "Mesos chooses the host's port for %d, so it will not be %s", fixed[0].inner, fixed[0].outer
        )
    if job.image and deployment.taskfs:
        raise Invalid("the job has both an image and --taskfs", "Keep one.", EXIT_USAGE)
    if not (job.image or job.command or job.entrypoint or job.processes):
        raise Invalid(
            "there is no command to run", "Give one after --, or as `command` in the job.", EXIT_USAGE
        )
    if len(msgspec.json.encode(documents.plain(job))) > documents.MAX_BYTES - _ADDED_BYTES:
        raise Invalid("with its files, code and secrets the job is over 1 MiB", "Carry less.", EXIT_USAGE)


def demand_of(job: Job) -> Demand:
    needs = {name: value + EXECUTOR_NEEDS.get(name, 0) for name, value in task_needs(job).items()}
    return Demand(needs, constraints_of(job), job.placement == "spread", job.gang, job.deadline)


def _host_volume(host_path: str, container_path: str, read_only: bool) -> dict[str, Any]:
    return {"host_path": host_path, "container_path": container_path, "mode": "RO" if read_only else "RW"}


def _docker_image(name: str) -> dict[str, Any]:
    return {"type": "DOCKER", "docker": {"name": name}}


def _with_paths_in_sandbox(job: Job) -> tuple[Job, list[dict[str, Any]]]:
    """Returns the job with its host paths moved into the sandbox, and the volumes that mount them there.

    Mesos does the mounting, because an agent's default policy allows nothing else, and because that works
    from the executor's own root filesystem too."""
    mounts: list[dict[str, Any]] = []

    def mounted(path: str, read_only: bool) -> str:
        mounts.append(_host_volume(path, f"mount-{len(mounts)}", read_only))
        return f"./{mounts[-1]['container_path']}"

    # A squashfs image must be in the operator's host paths, and the executor could not tell through a mount.
    image = job.image
    if image and is_local_image(image) and not names_squashfs(image):
        image = mounted(image, True)
    volumes = tuple(v if v.is_managed else v.at(mounted(v.host_path, v.read_only)) for v in job.volumes)
    if (code := job.project) and code.archive:
        job = replace(job, code=replace(code, archive=mounted(code.archive, True)))
    resume = job.resume and mounted(job.resume, False)
    return replace(job, image=image, volumes=volumes, resume=resume), mounts


def _command(deployment: Deployment, local_executor: str | None) -> dict[str, Any]:
    if deployment.executor_command:
        return {"shell": True, "value": f"exec {deployment.executor_command}"}
    if local_executor and not deployment.executor_image:
        return {"shell": True, "value": f"exec {shlex.quote(local_executor)}"}
    return {"shell": True, "value": "exec gpuexec-executor"}


def _gang_variables(job: Job, rank: int, host: str, port: int) -> dict[str, str]:
    """Returns the variables by which a gang's members find each other.

    torchrun reads each of its flags from PET_NAME. A program that runs without torchrun is one rank."""
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "NODE_RANK": rank}
    flags = shared | {"NNODES": job.instances, "NPROC_PER_NODE": job.gpus.count or 1}
    values = shared | {"RANK": rank, "WORLD_SIZE": job.instances} | {f"PET_{k}": v for k, v in flags.items()}
    return {name: str(value) for name, value in values.items()}


class TaskBuilder:
    """Makes the TaskInfos for a job's instances, once each has an offer."""

    def __init__(
        self,
        job: Job,
        deployment: Deployment,
        *,
        labels: Labels | None = None,
        job_id: str | None = None,
        resumes_by_name: bool = True,
    ) -> None:
        """`job_id` and `resumes_by_name` come from the StoredJob, if the job is a submitted one."""
        self._job_id, self._checkpoints = job_id, None
        if job.resume and resumes_by_name:
            from executor.job.resuming import Checkpoints

            self._checkpoints = Checkpoints(job, job_id or storage.random_name())
        elif job.resume:
            job = replace(job, resume_key=job.resume_key or job_id)
        self._deployment, self._needs = deployment, task_needs(job)
        self._labels = labels
        job, self._volumes = _with_paths_in_sandbox(with_named_ports(job))
        if job.processes and not (job.logs and job.logs.destination):
            # The processes' output must reach the sandbox's stdout and stderr too, for `submit` to show it.
            job = replace(job, logs=replace(job.logs or LogSettings(), destination="both"))
        if deployment.taskfs:
            image = _docker_image(deployment.taskfs)
            self._volumes.append({"container_path": "taskfs", "mode": "RO", "image": image})
        self._job, self._params = replace(job, params=()), job.params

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

    def _data(self, number: int) -> dict[str, Any]:
        """Returns one instance's job, for TaskInfo.data. A sweep can be long, so it has only its own
        values."""
        job = templates.for_executor(self._job, sweeps.values_of(self._params, number))
        data = {key: value for key, value in documents.plain(job).items() if key not in _FOR_THE_CLIENT}
        return data | ({"instance": number} if number else {})

    def _add_checkpoint(self, data: dict[str, Any], number: int, first: Member) -> Label:
        """Returns the label that tells an executor the instance's checkpoint.

        An older executor ignores the label. It goes by the `resume_key` that this puts in `data`, and so does
        not mix two checkpoints up either."""
        from executor.job.checkpoint import LABEL

        assert self._checkpoints
        checkpoint = self._checkpoints.of(number)
        data["resume_key"] = checkpoint.older_key or checkpoint.key
        checkpoint = replace(
            checkpoint,
            job_id=None if checkpoint.key == self._job_id else self._job_id,
            gang=first.task_id if self._job.gang else None,
        )
        return Label(LABEL, msgspec.json.encode(checkpoint).decode())

    def build(self, members: Sequence[Member]) -> list[dict[str, Any]]:
        """Returns a TaskInfo for each member, and takes its resources from its pool.

        The members of a gang must come in one call, in the order of their ranks."""
        job, tasks, meeting_point = self._job, [], None
        for member in members:
            resources = member.pool.take(self._needs)
            ports = port_numbers(resources)
            data = self._data(member.number)
            labels = list(self._labels.labels if self._labels else ())
            if self._checkpoints:
                labels.append(self._add_checkpoint(data, member.number, members[0]))
            if job.gang:
                address = member.offer.url.address
                meeting_point = meeting_point or (address.ip or address.hostname, ports[-1])
                data["env"] = _gang_variables(job, member.number, *meeting_point) | data.get("env", {})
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
