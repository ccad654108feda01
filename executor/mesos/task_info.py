"""Turns a TaskInfo, with the executor's own arguments and volumes, into a request for the core."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from executor.aurora.thrift import looks_like_struct
from executor.config import Config
from executor.job.model import Job, is_local_image
from executor.job.request import AgentContainer, TaskRequest
from executor.mesos import inheritance, wire
from executor.mesos.environment import AgentEnvironment
from executor.mesos.payloads import read_payload
from executor.mesos.payloads.model import SOURCE, Payload
from executor.mesos.plain_fields import assigned_ports, check_from, with_plain_fields
from executor.mesos.site import Site
from isolators.base import log
from isolators.base.paths import is_within
from isolators.base.units import Size
from isolators.errors import Invalid
from isolators.filesystem import SANDBOX_PATH
from isolators.gpu.request import GpuRequest

if TYPE_CHECKING:
    from executor.mesos.arguments import Arguments

# Variables that name files of the executor's, which a framework may have had fetched.
_NAMING_OUR_FILES = ("LIBPROCESS_SSL_KEY_FILE", "LIBPROCESS_SSL_CERT_FILE", "DOCKER_CONFIG")


class Placement(NamedTuple):
    """What the tasks of one executor share."""

    env: AgentEnvironment
    executor: wire.ExecutorInfo
    tasks: list[wire.TaskInfo]
    words: Sequence[str]
    """The executor's own arguments."""
    site: Site

    @property
    def resources(self) -> list[wire.HeldResource]:
        return [*self.executor.resources, *(resource for task in self.tasks for resource in task.resources)]

    @property
    def volumes(self) -> list[wire.Volume]:
        """Those that Mesos has mounted, persistent ones too, and that are not for the executor alone."""
        persistent = (r.disk.volume for r in self.resources if r.disk and r.disk.volume)
        ours = [*self.site.private, *filter(None, [self.site.config_file])]
        return [
            volume
            for volume in (*self.executor.volumes, *persistent)
            if not any(is_within(os.path.normpath(volume.container_path), path) for path in ours)
        ]

    @property
    def variables(self) -> dict[str, str]:
        return inheritance.declared_variables(self.executor, os.environ)

    def fetched_files(self, images: Sequence[str | None] = ()) -> inheritance.FetchedFiles:
        named = [sys.argv[0], self.site.config_file, *map(os.environ.get, _NAMING_OUR_FILES)]
        ours = [*(os.path.abspath(path) for path in named if path), self.site.state_dir]
        ours += (image for image in images if image and is_local_image(image))
        return inheritance.FetchedFiles(self.env.sandbox, ours, [v.container_path for v in self.volumes])


class Reading(NamedTuple):
    """A TaskInfo, understood."""

    request: TaskRequest
    config: Config
    """The site's, with what an Aurora job decides for itself."""
    successful_codes: Sequence[int] = (0,)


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


def _with_resources(job: Job, task: wire.TaskInfo) -> Job:
    disk = wire.total((r for r in task.resources if not (r.disk and r.disk.volume)), "disk")
    # The agent decides how CPU is shared. The task's own memory limit spares the executor when hit.
    # Without root there can be none, and the container's stands in.
    memory, is_root = _memory(task), os.geteuid() == 0
    return replace(
        job,
        gpus=_gpus(job, task),
        cpus=None,
        cpu_shares=None,
        memory=memory if is_root else None,
        disk=Size(disk * (1 << 20)) or job.disk,
    )


def _bare_request(task: wire.TaskInfo, placement: Placement) -> TaskRequest:
    env, site = placement.env, placement.site
    agent = AgentContainer(
        task_id=task.task_id.value,
        sandbox=env.sandbox,
        sandbox_on_host=env.sandbox_on_host,
        gpus=int(wire.total(placement.resources, "gpus")),
        mounted=[os.path.join(env.sandbox, volume.container_path) for volume in placement.volumes],
        private=site.private,
        view=site.view,
        health_check=check_from(task.health_check),
        check=check_from(task.check),
    )
    holder = f"the Mesos task {task.task_id.value!r} of framework {env.framework_id}"
    return TaskRequest(job=Job(), holder=holder, state_dir=site.state_dir, agent=agent)


def _from_aurora(task: wire.TaskInfo, placement: Placement) -> Reading:
    from executor.aurora.flags import with_announcer_flags
    from executor.aurora.payload import read_assigned_task
    from executor.aurora.translate import translate
    from executor.mesos.arguments import parse_flags_only

    flags, _, unknown, _ = parse_flags_only(placement.words)
    _warn_of(unknown)
    config, has_image = with_announcer_flags(placement.site.config, flags), _has_taskfs(placement)
    inside = flags.sandbox_mount_point if has_image else os.path.realpath(placement.env.sandbox)
    volumes = inheritance.volumes_for_task(placement.volumes, inside, has_image=has_image)
    assigned = read_assigned_task(task.data)
    job, ports, rules, patience = translate(assigned, flags, volumes, inheritance.without_ours(os.environ))
    announcer = replace(
        config.announcer, timeout=patience, hostname=config.announcer.hostname or assigned.hostname
    )
    if job.announce and job.announce.path.startswith("/") and not announcer.allow_custom_path:
        job = replace(job, announce=replace(job.announce, path=job.name))
    job = with_plain_fields(replace(job, instance=assigned.instance), task)
    request = replace(
        _bare_request(task, placement), job=job, ports=ports, thermos=rules, has_templates=False
    )
    return Reading(request, replace(config, announcer=announcer))


def _warn_of(ignored: Sequence[str]) -> None:
    if ignored:
        log.warning("these flags are not known, and are ignored: %s", " ".join(ignored))


def _has_taskfs(placement: Placement) -> bool:
    return os.path.isdir(f"{placement.env.sandbox}/taskfs")


def _command_in(given: "Arguments", placement: Placement) -> str | tuple[str, ...]:
    line = placement.executor.command and placement.executor.command.value
    if line and "chmod ug+rx" in line:
        from executor.mesos.payloads.marathon import whole_command

        if text := whole_command(line, len(placement.words) - len(given.command), given.command[0]):
            return text
    return tuple(given.command)


def _with_arguments(payload: Payload, placement: Placement, config: Config) -> tuple[Job, Config]:
    """Puts the executor's flags and command on the payload's job, and then the payload's own flags."""
    from executor.aurora.flags import with_announcer_flags
    from executor.mesos import arguments

    job, given = payload.job, arguments.parse_beside(placement.words, payload)
    _warn_of(given.unknown)
    every = [given.flags, *([arguments.parse_job_flags(payload.flags)] if payload.flags else [])]
    for flags in every:
        job = arguments.applied(
            flags, job, placement.env.sandbox, placement.variables, placement.fetched_files()
        )
    if given.command:
        job = replace(job, command=_command_in(given, placement), processes=(), order=())
    return job, with_announcer_flags(config, given.flags)


def _inheriting(request: TaskRequest, placement: Placement) -> TaskRequest:
    job, env = request.job, placement.env
    has_image = bool(job.image) or _has_taskfs(placement)
    inside = SANDBOX_PATH if has_image else os.path.realpath(env.sandbox)
    own = {*(volume.container_path for volume in job.volumes), *(tmpfs.path for tmpfs in job.tmpfs)}
    volumes = inheritance.volumes_for_task(placement.volumes, inside, has_image=has_image)
    variables: Mapping[str, str] = placement.variables
    secret = {v.name for v in placement.executor.variables if v.secret} & variables.keys() - job.env.keys()
    job = replace(
        job,
        volumes=(*(volume for volume in volumes if volume.container_path not in own), *job.volumes),
        secrets={name: f"text:{variables[name]}" for name in secret} | job.secrets,
    )
    if env.has_own_rootfs and not has_image:
        # The framework has put the job's image on the executor, and the agent has applied its config to us.
        variables = inheritance.image_variables(os.environ) | dict(variables)
        job = replace(job, workdir=job.workdir or os.getcwd())
    return replace(request, job=job, inherited_env=variables)


def _payload_of(task: wire.TaskInfo, executor: wire.ExecutorInfo) -> Payload:
    if not task.data and (task.command or task.container):
        # A task of a group says all in its plain fields, and has variables of its own.
        return Payload(Job())
    return read_payload(task.data, {variable.name for variable in executor.variables})


def config_flag(words: Sequence[str], task: wire.TaskInfo, executor: wire.ExecutorInfo) -> str | None:
    """The executor's --config. Only the payload tells whether a later one is a command's own."""
    if not words:
        return None
    from executor.mesos import arguments

    if looks_like_struct(task.data):
        given = arguments.parse_flags_only(words)
    else:
        with _as_invalid():
            given = arguments.parse_beside(words, _payload_of(task, executor))
    return given.flags.config or None


def _from_payload(task: wire.TaskInfo, placement: Placement) -> Reading:
    payload, config = _payload_of(task, placement.executor), placement.site.config
    job = payload.job
    if placement.words or payload.flags:
        job, config = _with_arguments(payload, placement, config)
    job = with_plain_fields(job, task)
    if not payload.is_ours and not (job.command or job.image or job.entrypoint):
        raise Invalid(
            f"{SOURCE} is empty, and the executor's arguments hold no command",
            'Put a command in either, or a job in the data as JSON, such as {"command": ["nvidia-smi"]}.',
        )
    request = replace(
        _bare_request(task, placement),
        job=job,
        ports=assigned_ports(job.ports, task),
        has_templates=payload.is_ours,
    )
    return Reading(
        _inheriting(request, placement) if job.inherit else request, config, payload.successful_codes
    )


@contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Invalid(f"the TaskInfo cannot be run: {error}", "Correct it in the framework.") from error


def read_task(task: wire.TaskInfo, placement: Placement) -> Reading:
    with _as_invalid():
        reading = (_from_aurora if looks_like_struct(task.data) else _from_payload)(task, placement)
        return reading._replace(
            request=replace(reading.request, job=_with_resources(reading.request.job, task))
        )
