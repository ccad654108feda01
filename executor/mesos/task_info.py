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
from executor.job import templates
from executor.job.keys.program import is_local_image
from executor.job.model import Job
from executor.job.request import Confinement, TaskRequest, Workspace
from executor.mesos import inheritance, wire
from executor.mesos.agent_host import AgentHost
from executor.mesos.environment import AgentEnvironment
from executor.mesos.gpu_shares import PREFIX, gpu_of
from executor.mesos.owner import is_placeholder, is_prefetch, owner_of, submitter_of
from executor.mesos.payloads import read_payload
from executor.mesos.payloads.model import SOURCE, Payload
from executor.mesos.plain_fields import assigned_ports, check_from, offered_ports, with_plain_fields
from isolators.base import log, storage
from isolators.base.paths import is_within
from isolators.base.units import Duration, Size
from isolators.errors import Invalid
from isolators.filesystem import SANDBOX_PATH
from isolators.gpu.request import GpuRequest

if TYPE_CHECKING:
    from executor.mesos.arguments import Arguments
    from executor.mesos.shell_line import Call

_KILL_GRACE = Duration(3)
# An NFS server keeps the locks of a host that has died for 90 s.
RESUME_WAIT = 120.0
_NO_DRIVER_IN_THE_IMAGE = (
    "Mesos mounted no usable driver in the executor's image",
    "Add `ENV NVIDIA_VISIBLE_DEVICES=all` to that image, or run `gpuexec driver build` on the agent and give "
    "the executor /var/lib/gpuexec as a volume, or give it the host's / at /host.",
)
# These variables name the executor's own files, which a framework may have had Mesos fetch.
_NAMING_OUR_FILES = ("LIBPROCESS_SSL_KEY_FILE", "LIBPROCESS_SSL_CERT_FILE", "DOCKER_CONFIG")


class ExecutorContext(NamedTuple):
    """What the tasks of one executor share: the executor's own description, its host and its framework."""

    env: AgentEnvironment
    executor: wire.ExecutorInfo
    tasks: list[wire.TaskInfo]
    words: Sequence[str]
    """The executor's own arguments."""
    host: AgentHost
    framework: wire.FrameworkInfo
    agent: wire.OwnAgent = wire.OwnAgent()

    @property
    def resources(self) -> list[wire.HeldResource]:
        return [*self.executor.resources, *(resource for task in self.tasks for resource in task.resources)]

    @property
    def volumes(self) -> list[wire.MesosVolume]:
        """The volumes that Mesos has mounted, persistent ones too, less those for the executor alone."""
        persistent = (r.disk.volume for r in self.resources if r.disk and r.disk.volume)
        ours = [*self.host.private, *self.host.config_paths]
        return [
            volume
            for volume in (*self.executor.volumes, *persistent)
            if not any(is_within(os.path.normpath(volume.container_path), path) for path in ours)
        ]

    @property
    def variables(self) -> dict[str, str]:
        return inheritance.declared_variables(self.executor, os.environ)

    def fetched_files(self, images: Sequence[str | None] = ()) -> inheritance.FetchedFiles:
        named = [sys.argv[0], *self.host.config_paths, *map(os.environ.get, _NAMING_OUR_FILES)]
        ours = [*(os.path.abspath(path) for path in named if path), self.host.state_dir]
        ours += (image for image in images if image and is_local_image(image))
        return inheritance.FetchedFiles(self.env.sandbox, ours, [v.container_path for v in self.volumes])


class ParsedTask(NamedTuple):
    """What a TaskInfo asks for: the request for the core, and how to report on the task."""

    request: TaskRequest
    config: Config
    """The host's config, with whatever the executor's flags or the task have changed in it."""
    successful_codes: Sequence[int] = (0,)
    running_means_healthy: bool = False
    """Whether RUNNING waits until the job's health check has passed, with no word of health after it. Aurora
    expects that."""


def _share(task: wire.TaskInfo) -> tuple[int | None, Size | None]:
    """Returns the number of the GPU that the task's resources hold a share of, and that share."""
    if not (names := {each.name for each in task.resources if gpu_of(each.name) is not None}):
        return None, None
    if len(names) > 1 or wire.total(task.resources, "gpus"):
        raise Invalid(
            "the task has a share of a GPU, and more GPUs besides", "Give it one share, or whole GPUs."
        )
    return gpu_of(name := names.pop()), Size(wire.total(task.resources, name) * (1 << 20))


def _gpus(job: Job, task: wire.TaskInfo) -> GpuRequest:
    granted = wire.total(task.resources, "gpus")
    if (job.gpu_memory or 0) > (share := _share(task)[1] or 0) and not granted:
        raise Invalid(
            f"the job asks for gpu_memory = {job.gpu_memory}, but the task's resources hold {Size(share)}",
            f"Give the task that many MiB of a `{PREFIX}N` resource.",
        )
    granted = 1 if share else granted
    if granted != int(granted):
        raise Invalid(
            f"the task has {granted:g} GPUs", f"Ask for a whole number, or for a `{PREFIX}N` resource."
        )
    if job.gpus.ids:
        raise Invalid(
            "the job names its GPUs, but under Mesos the agent chooses them", "Give a count instead."
        )
    if job.gpus and (job.gpus.count or 1) > granted:
        raise Invalid(
            f"the job asks for gpus = {job.gpus}, but the TaskInfo's resources hold {granted:g}",
            "Add a `gpus` resource to the task; the framework needs the GPU_RESOURCES capability.",
        )
    return GpuRequest(int(granted), capabilities=job.gpus.capabilities)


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
        gpu_memory=_share(task)[1],
        cpus=None,
        cpu_shares=None,
        memory=memory if is_root else None,
        disk=Size(disk * (1 << 20)) or job.disk,
        kill_grace=_KILL_GRACE if job.kill_grace is None else job.kill_grace,
    )


def request_for(job: Job, task: wire.TaskInfo, context: ExecutorContext, path_in_image: str) -> TaskRequest:
    """Returns the request with what all tasks under Mesos have in common.

    `path_in_image` is where a task that has an image sees its sandbox."""
    env, host = context.env, context.host
    taskfs = path if os.path.isdir(path := f"{env.sandbox}/taskfs") else None
    # With no image, the task's sandbox covers the Mesos sandbox itself, and so hides the executor's files.
    sandbox = path_in_image if job.image or taskfs else os.path.realpath(env.sandbox)
    mounted = (os.path.join(env.sandbox, volume.container_path) for volume in context.volumes)
    user = (context.executor.command and context.executor.command.user) or context.framework.user
    depends_on_mesoss_driver = env.has_own_rootfs and not host.config.gpu.driver_root
    policy = host.config.policy
    if os.geteuid() != 0 and (policy.users is not None or policy.groups is not None):
        from executor.launch.policy import check_ids

        check_ids(os.geteuid(), {os.getegid(), *os.getgroups()}, host.config)
    return TaskRequest(
        id=storage.random_name(),
        job=_with_resources(job, task),
        holder=f"the Mesos task {task.task_id.value!r} of framework {env.framework_id}",
        state_dir=host.state_dir,
        external_id=task.task_id.value,
        owner=owner_of(task, context.executor, context.framework, job),
        offered_ports=offered_ports(task),
        rootfs=taskfs,
        workspace=Workspace(env.sandbox, env.sandbox_on_host),
        # Without root the task has the executor's own ids, checked above, whichever uid it sees inside.
        confinement=Confinement(
            open_paths=[env.sandbox, *mounted],
            view=host.view,
            checks_user=os.geteuid() == 0,
            submitter=submitter_of(task, job),
        ),
        private_paths=host.private,
        caller_name=None if user in ("", "root") else user,
        sandbox_path=sandbox,
        starts_in_sandbox=True,
        base_env={"MESOS_SANDBOX": sandbox},
        checks_command=not job.processes,
        granted_gpus=int(wire.total(context.resources, "gpus")),
        agents_shared_gpus=[n for each in context.agent.resources if (n := gpu_of(each.name)) is not None],
        share_of=_share(task)[0],
        no_driver=_NO_DRIVER_IN_THE_IMAGE if depends_on_mesoss_driver else None,
        killing_check=check_from(task.health_check),
        reported_check=check_from(task.check),
        log_destination="file",
        only_fetches=is_prefetch(task),
    )


def _with_volumes(request: TaskRequest, context: ExecutorContext) -> TaskRequest:
    """Gives the task the executor's volumes, except where the job mounts something at the same path."""
    job = request.job
    assert request.sandbox_path
    own = {*(volume.container_path for volume in job.volumes), *(tmpfs.path for tmpfs in job.tmpfs)}
    passed = inheritance.volumes_for_task(context.volumes, request.sandbox_path, has_image=request.has_image)
    volumes = *(volume for volume in passed if volume.container_path not in own), *job.volumes
    return replace(request, job=replace(job, volumes=volumes))


def _from_aurora(task: wire.TaskInfo, context: ExecutorContext) -> ParsedTask:
    from executor.aurora.flags import with_announcer_flags
    from executor.aurora.payload import read_assigned_task
    from executor.aurora.translate import translate
    from executor.mesos.arguments import parse_flags_only

    flags, _, unknown, _ = parse_flags_only(context.words)
    _warn_of(unknown)
    config, assigned = with_announcer_flags(context.host.config, flags), read_assigned_task(task.data)
    job, ports, rules, account, patience = translate(assigned, flags, inheritance.without_ours(os.environ))
    announcer = replace(
        config.announcer, timeout=patience, hostname=config.announcer.hostname or assigned.hostname
    )
    if job.announce and job.announce.path.startswith("/") and not announcer.allow_custom_path:
        job = replace(job, announce=replace(job.announce, path=job.name))
    job = with_plain_fields(replace(job, instance=assigned.instance), task)
    request = _with_volumes(request_for(job, task, context, flags.sandbox_mount_point), context)
    request = replace(
        request,
        ports=ports,
        owner=replace(request.owner, user=assigned.role),
        rules=rules,
        account=account if os.geteuid() == 0 else None,
        base_env={"HOME": f"{request.sandbox_path}", "BASH_ENV": f"{request.sandbox_path}/.thermos_profile"},
        checks_command=True,
    )
    return ParsedTask(request, replace(config, announcer=announcer), running_means_healthy=True)


def _warn_of(ignored: Sequence[str]) -> None:
    if ignored:
        log.warning("these flags are not known, and are ignored: %s", " ".join(ignored))


def _shell_line(executor: wire.ExecutorInfo) -> str:
    """Returns the line that the agent's shell ran to start the executor, or "" if there was no shell."""
    command = executor.command
    return command.value if command and command.shell and command.value else ""


def _marathons_call(line: str) -> "Call | None":
    if "chmod ug+rx" not in line:
        return None
    from executor.mesos.payloads.marathon import call_in

    return call_in(line)


def _command_in(given: "Arguments", context: ExecutorContext) -> str | tuple[str, ...]:
    if call := _marathons_call(_shell_line(context.executor)):
        from executor.mesos.payloads.marathon import whole_command

        if text := whole_command(call, len(context.words) - len(given.command), given.command):
            return text
    return tuple(given.command)


def _with_arguments(payload: Payload, context: ExecutorContext, config: Config) -> tuple[Job, Config]:
    """Puts the executor's flags and command on the payload's job, and then the payload's own flags."""
    from fnmatch import fnmatchcase

    from executor.aurora.flags import with_announcer_flags
    from executor.mesos import arguments

    job, given = payload.job, arguments.parse_for_payload(context.words, payload)
    _warn_of(given.unknown)
    every = [given.flags, *([arguments.parse_job_flags(payload.flags)] if payload.flags else [])]
    for flags in every:
        job = arguments.with_flags_applied(
            flags, job, context.env.sandbox, context.variables, context.fetched_files()
        )
    if bare := [volume for volume in job.volumes if volume.bare_name]:
        from executor.state.volumes import Volumes

        # A volume that the policy keeps from the job cannot be what the job means.
        allowed = (v for v in bare if any(fnmatchcase(v.bare_name or "", p) for p in config.policy.volumes))
        Volumes(context.host.state_dir).check_unambiguous(allowed)
    if command := _command_in(given, context):
        job = replace(job, command=command, processes=(), order=())
    if given.flags.image and job.image and job.image.startswith("/") and not payload.flags:
        # Whoever writes the executor's command line could as well have given it that path as a volume.
        paths = *config.policy.host_paths, f"{context.host.view.reach(job.image)}:ro"
        config = replace(config, policy=replace(config.policy, host_paths=paths))
    return job, with_announcer_flags(config, given.flags)


def _inheriting(request: TaskRequest, context: ExecutorContext) -> TaskRequest:
    job = _with_volumes(request, context).job
    variables: Mapping[str, str] = context.variables
    secret = {v.name for v in context.executor.variables if v.secret} & variables.keys() - job.env.keys()
    job = replace(
        job,
        secrets={name: f"text:{variables[name]}" for name in secret} | job.secrets,
    )
    if context.env.has_own_rootfs and not request.has_image:
        # The framework has put the job's image on the executor, and the agent has applied its config to us.
        variables = inheritance.image_variables(os.environ) | dict(variables)
        job = replace(job, workdir=job.workdir or os.getcwd())
    return replace(request, job=replace(job, env={**variables, **job.env}))


def _payload_of(task: wire.TaskInfo, executor: wire.ExecutorInfo) -> Payload:
    if not task.data and (task.command or task.container):
        # A task of a group says all in its plain fields, and has variables of its own.
        return Payload(Job())
    return read_payload(task.data, {variable.name for variable in executor.variables})


@contextmanager
def _halting_shell_on_refusal(line: str) -> Iterator[None]:
    try:
        yield
    except Invalid:
        from executor.mesos import agent_shell

        agent_shell.halt(line)
        raise


def _check_marathons_cmd(line: str, words: Sequence[str]) -> None:
    if call := _marathons_call(line):
        from executor.mesos.shell_line import check_stays_inside

        with _halting_shell_on_refusal(line):
            check_stays_inside(call, words)


def _check_command_in_line(line: str, words: Sequence[str], command: Sequence[str]) -> None:
    """Refuses a task's command that the agent's shell has acted on outside the task.

    A line that holds no command of the task's is the operator's own, and may do anything."""
    if line and command and not _marathons_call(line):
        from executor.mesos.shell_line import check_line

        with _halting_shell_on_refusal(line):
            check_line(line, sys.argv[0], words, command)


def config_flags(words: Sequence[str], task: wire.TaskInfo, executor: wire.ExecutorInfo) -> list[str]:
    """Returns the executor's --config flags.

    The payload is needed to tell whether a later --config belongs to the task's command. This is the first
    reading of the command line, so it also refuses a line that the agent's shell acts on."""
    _check_marathons_cmd(line := _shell_line(executor), words)
    if not words:
        return []
    from executor.mesos import arguments

    if looks_like_struct(task.data):
        given = arguments.parse_flags_only(words)
    else:
        with _as_invalid():
            given = arguments.parse_for_payload(words, _payload_of(task, executor))
    _check_command_in_line(line, words, given.command)
    return given.flags.config or []


def _from_payload(task: wire.TaskInfo, context: ExecutorContext) -> ParsedTask:
    payload, config = _payload_of(task, context.executor), context.host.config
    job = payload.job
    if context.words or payload.flags:
        job, config = _with_arguments(payload, context, config)
    # Only the job's own name counts for its checkpoint: many tasks may share a TaskInfo's.
    as_sent, job = job, with_plain_fields(job, task)
    if not payload.is_ours and not (job.command or job.image or job.entrypoint):
        raise Invalid(
            f"{SOURCE} is empty, and the executor's arguments hold no command",
            'Put a command in either, or a job in the data as JSON, such as {"command": ["nvidia-smi"]}.',
        )
    ports = assigned_ports(job.ports, task)
    if payload.is_ours:
        job = templates.for_task(job, ports, task.task_id.value)
    request = replace(request_for(job, task, context, SANDBOX_PATH), ports=ports, has_output=payload.is_ours)
    if job.resume:
        from executor.mesos.checkpoints import checkpoint_of

        checkpoint = checkpoint_of(as_sent, task, request.id)
        request = replace(request, checkpoint=checkpoint, resume_wait=RESUME_WAIT)
    return ParsedTask(
        _inheriting(request, context) if job.inherit else request, config, payload.successful_codes
    )


@contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Invalid(f"the TaskInfo cannot be run: {error}", "Correct it in the framework.") from error


def _placeholder(task: wire.TaskInfo, context: ExecutorContext) -> ParsedTask:
    """Nothing of the framework's runs in a placeholder, so the policy has nothing to judge."""
    request = request_for(Job(name="bad-gpu", command=("/bin/sh", "-c", ":")), task, context, SANDBOX_PATH)
    request = replace(
        request, is_placeholder=True, confinement=None, rootfs=None, killing_check=None, reported_check=None
    )
    return ParsedTask(
        request,
        replace(config := context.host.config, filesystem=replace(config.filesystem, read_only=False)),
    )


def read_task(task: wire.TaskInfo, context: ExecutorContext) -> ParsedTask:
    with _as_invalid():
        if is_placeholder(task):
            return _placeholder(task, context)
        return (_from_aurora if looks_like_struct(task.data) else _from_payload)(task, context)
