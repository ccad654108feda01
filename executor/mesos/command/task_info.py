"""Turns a plain command into a request for the core, with all that the agent has prepared for it.

The agent has authorised the task's user, volumes and capabilities, and made them ready around this process.
So they are passed on as they are, and the config's defaults for jobs do not narrow them.
"""

import os
import pwd
import re
import stat
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from executor.config import Config
from executor.job.model import Job
from executor.job.request import Confinement, Rules, Workspace
from executor.mesos import wire
from executor.mesos.command.flags import Flags
from executor.mesos.plain_fields import command_of, rlimits_of, with_plain_fields
from executor.mesos.task_info import ExecutorContext, ParsedTask, request_for
from isolators.base import mount_table
from isolators.base.cgroups.host_cgroups import is_forbidden
from isolators.base.paths import is_within
from isolators.base.volumes import Volume
from isolators.edits import User
from isolators.errors import Invalid
from isolators.gpu.driver.locate import MOUNT_POINT
from isolators.gpu.inventory.kernel import character_majors
from isolators.resources import SHM
from isolators.security import SecuritySettings, spelt_out

# Every container mounts these paths for itself, so the agent's mounts of them are not passed on.
_KERNEL_MOUNTS = rf"/proc(/.*)?|/sys(/fs/cgroup(/.*)?)?|/dev(/pts|/mqueue)?|{MOUNT_POINT}(/.*)?"
_USUAL_DEVICES = r"/dev/(null|zero|full|u?random|tty[0-9]*|console|ptmx|pts/.*|nvidia.*|dri/.*)"
# Mesos puts this folder ahead of the driver, whether or not the driver is too old for the image.
_FORWARD_COMPATIBILITY = "/usr/local/cuda/compat"


def _account(flags: Flags) -> User | None:
    """Returns the account to run as. As under Mesos, the name is looked up on the agent, not in the image."""
    if os.geteuid() != 0:
        return None
    try:
        entry = pwd.getpwnam(flags.user) if flags.user else pwd.getpwuid(0)
    except KeyError:
        raise Invalid(f"the agent has no user {flags.user!r}", "Run the task as one that it has.") from None
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid) if flags.user else os.getgroups()
    every = tuple(sorted({entry.pw_gid, *groups, *flags.task_supplementary_groups}))
    return User(entry.pw_uid, entry.pw_gid, every, entry.pw_dir, entry.pw_name)


def _mounted_in(rootfs: str) -> dict[str, bool]:
    """Returns each path in the image at which the agent has mounted something, and whether it is
    read-only."""
    inside = (each for each in mount_table.read() if is_within(each.path, rootfs) and each.path != rootfs)
    return {each.path.removeprefix(rootfs): each.is_read_only for each in inside}


def _volumes(rootfs: str, mounted: Mapping[str, bool], sandbox: str) -> Iterator[Volume]:
    for path, is_read_only in mounted.items():
        is_ours = path == sandbox or re.fullmatch(f"{_KERNEL_MOUNTS}|{_USUAL_DEVICES}", path)
        # A mount that a later one has covered, as a volume at /etc covers /etc/hosts, is no longer there.
        if not is_ours and os.path.lexists(rootfs + path) and not _is_device(rootfs + path):
            yield Volume(rootfs + path, path, is_read_only, frozenset(["bind"]))


def _is_device(path: str) -> bool:
    return stat.S_IFMT(os.lstat(path).st_mode) in (stat.S_IFCHR, stat.S_IFBLK)


def _devices(root: str) -> Iterator[str]:
    """Yields the devices in the task's /dev that the agent allows, such as InfiniBand's.

    GPUs are left out, because they come with the grant."""
    gpus = {major for name, major in character_majors().items() if "nvidia" in name}
    for folder, folders, names in os.walk(f"{root}/dev"):
        folders[:] = [name for name in folders if f"{folder}/{name}" not in (root + SHM, f"{root}/dev/pts")]
        for path in (f"{folder}/{name}".removeprefix(root) for name in names):
            if re.fullmatch(_USUAL_DEVICES, path) or not (os.path.exists(path) and _is_device(root + path)):
                continue
            is_usable = os.access(path, os.R_OK | os.W_OK) and not is_forbidden(path)
            if is_usable and os.major(os.stat(path).st_rdev) not in gpus:
                yield path


def _values(environment: wire.Environment | None) -> dict[str, str]:
    """Returns the variables that are not secrets. The agent gives secrets' values with its isolators'."""
    return {each.name: each.value for each in environment.variables if not each.secret} if environment else {}


def _base_variables(flags: Flags, inherited: Mapping[str, str], has_mesos_driver: bool) -> dict[str, str]:
    variables = {**inherited, **_values(flags.task_environment)}
    if has_mesos_driver and (path := variables.get("LD_LIBRARY_PATH")):
        variables["LD_LIBRARY_PATH"] = ":".join(p for p in path.split(":") if p != _FORWARD_COMPATIBILITY)
    return variables


def _job(task: wire.TaskInfo, flags: Flags, base: Mapping[str, str]) -> Job:
    assert task.command
    command = flags.task_command or task.command
    if not command.value or not command.value.strip():
        raise Invalid("the task's command is empty", "Give one, or an image that has an entry point.")
    declared = task.command.environment.variables if task.command.environment else ()
    job = Job(
        command=command_of(command),
        env=_values(task.command.environment) | {"MESOS_ALLOCATION_ROLE": task.role or "*"},
        secrets={
            each.name: f"text:{base[each.name]}" for each in declared if each.secret and each.name in base
        },
        workdir=flags.working_directory and os.path.join("/", flags.working_directory),
        rlimits=rlimits_of(task.container),
        ipc="host",
        stop_all=True,
    )
    limit = (
        task.max_completion_time
        if task.max_completion_time and task.max_completion_time.nanoseconds > 0
        else None
    )
    return with_plain_fields(job, replace(task, command=None, container=None, max_completion_time=limit))


def _config(config: Config, flags: Flags, devices: tuple[str, ...]) -> Config:
    bounding = flags.bounding_capabilities
    return replace(
        config,
        security=SecuritySettings(
            capabilities=bounding.capabilities if bounding else tuple(spelt_out(["ALL"])),
            no_new_privileges=False,
            seccomp="unconfined",
        ),
        policy=replace(config.policy, host_ipc=True),
        filesystem=replace(
            config.filesystem, devices=tuple(dict.fromkeys((*config.filesystem.devices, *devices)))
        ),
    )


def _image_name(task: wire.TaskInfo) -> str | None:
    image = task.container and task.container.mesos and task.container.mesos.image
    return image.docker.name if image and image.docker else None


def read_command(
    task: wire.TaskInfo, context: ExecutorContext, flags: Flags, inherited: Mapping[str, str]
) -> ParsedTask:
    """Reads a plain command's TaskInfo. `inherited` is the environment that the agent gave this process."""
    if task.command is None:
        raise Invalid("the task has no command", "Name `gpuexec-executor` as the executor of any other task.")
    sandbox, rootfs = context.env.sandbox, flags.rootfs and os.path.realpath(flags.rootfs)
    seen_at = (flags.sandbox_directory or sandbox) if rootfs else sandbox
    mounted = _mounted_in(rootfs) if rootfs else {}
    base = _base_variables(flags, inherited, MOUNT_POINT in mounted)
    try:
        job = replace(_job(task, flags, base), volumes=tuple(_volumes(rootfs or "", mounted, seen_at)))
        request = request_for(job, task, context, seen_at)
    except ValueError as error:
        raise Invalid(f"the TaskInfo cannot be run: {error}", "Correct it in the framework.") from error
    effective = flags.effective_capabilities
    request = replace(
        request,
        # The agent measures the sandbox itself, if it is set to.
        job=replace(request.job, disk=None),
        rootfs=rootfs,
        rootfs_name=_image_name(task),
        mounted_by_others=[
            os.path.normpath(volume.container_path)
            for volume in (*(task.container.volumes if task.container else ()), *context.volumes)
            if not volume.container_path.startswith("/")
        ],
        rules=Rules(stop_cancels_deadline=True, fails_at_any_oom=True),
        workspace=Workspace(sandbox, sandbox, is_the_sandbox=True),
        confinement=Confinement(
            open_paths=[sandbox, rootfs] if rootfs else [sandbox],
            view=context.host.view,
            checks_user=os.geteuid() == 0,
        ),
        sandbox_path=seen_at,
        base_env=base,
        account=_account(flags),
        ambient_capabilities=effective.capabilities if effective else (),
        checks_command=False,
        tty=flags.tty_slave_path is not None,
    )
    return ParsedTask(request, _config(context.host.config, flags, tuple(_devices(rootfs or ""))))
