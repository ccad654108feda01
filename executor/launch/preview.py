"""What a config would give a framework's job, worked out from the two alone.

It needs no root, GPU or image, so it can run far from the agents. For the same reason it takes paths by
their names, and knows neither the image's user nor what a plugin would add.
"""

import json
import os
import re
from collections.abc import Iterator

import msgspec

from executor import documents
from executor.config import STATE_FOLDER, Config
from executor.job.keys.program import is_local_image, names_squashfs
from executor.job.model import Job
from executor.job.request import Confinement
from executor.launch import policy
from isolators.base.host_view import HostView
from isolators.edits import User
from isolators.errors import Invalid
from isolators.filesystem import SANDBOX_PATH
from isolators.security import plain_name

Fact = tuple[str, str]
"""A kind, such as `mount`, and one thing of that kind."""


def _mounts(job: Job, config: Config) -> Iterator[Fact]:
    operators = config.filesystem
    mounts = [volume.mount() for volume in (*job.volumes, *operators.volumes)]
    mounts += (tmpfs.mount() for tmpfs in job.tmpfs)
    taken = {mount.container_path for mount in mounts}
    for mount in mounts + [tmpfs.mount() for tmpfs in operators.tmpfs if tmpfs.path not in taken]:
        options = ",".join(["ro" if mount.read_only else "rw", *mount.options])
        yield "mount", f"{mount.container_path} <- {mount.host_path or 'tmpfs'} ({options})"
    yield "root", "read-only" if job.read_only or operators.read_only else "writable"
    yield "network", job.network_under(operators.network)
    yield from (("port", entry) for entry in job.publish)
    yield "ipc", job.ipc


def _devices(job: Job, config: Config) -> Iterator[Fact]:
    yield from (("device", os.path.normpath(path)) for path in (*config.filesystem.devices, *job.devices))
    if job.gpus and config.gpu.nvswitch:
        yield "device", "/dev/nvidia-nvswitch*"


def _limits(job: Job, config: Config) -> Iterator[Fact]:
    limits = msgspec.structs.asdict(job.resources(config.resources))
    yield from (("limit", f"rlimit {name} = {value}") for name, value in limits.pop("rlimits").items())
    yield from (
        ("limit", f"{name} = {value}") for name, value in limits.items() if value and name != "own_rlimits"
    )


def _privileges(job: Job, config: Config) -> Iterator[Fact]:
    settings = job.security(config.security)
    yield "user", job.user or f"the image's, else {settings.user or 'root'}"
    yield "secure", f"no_new_privileges = {settings.no_new_privileges}"
    yield "secure", f"seccomp = {settings.seccomp}"
    dropped = set(map(plain_name, job.drop_capabilities))
    kept = (name for name in settings.capabilities if not dropped & {"ALL", plain_name(name)})
    yield from (("capability", plain_name(name)) for name in (*kept, *job.capabilities))


def facts(job: Job, config: Config) -> list[Fact]:
    found = [fact for part in (_mounts, _devices, _limits, _privileges) for fact in part(job, config)]
    found += (
        ("plugin", f"{name} {json.dumps(documents.plain(table))}") for name, table in config.isolators.items()
    )
    return list(dict.fromkeys(found))


def _check(job: Job, config: Config) -> None:
    policy.check_job(job, bool(job.image), config)
    confinement = Confinement(open_paths=[SANDBOX_PATH], view=HostView({}), checks_user=True)
    paths = [(volume.host_path, not volume.read_only) for volume in job.volumes if not volume.is_managed]
    for path, writable in paths + [
        (image, False) for image in [job.image] if image and is_local_image(image)
    ]:
        real = os.path.realpath(os.path.join(SANDBOX_PATH, path))
        policy.check_host_path(path, real, writable, confinement, config, STATE_FOLDER)
    if job.image and names_squashfs(job.image):
        policy.check_mountable(os.path.realpath(os.path.join(SANDBOX_PATH, job.image)), confinement, config)
    # With no image there is none to name a user. Root is the one name that every image agrees on.
    user = job.user or (None if job.image else config.security.user or "0")
    if ids := re.fullmatch(r"([0-9]+)(?::([0-9]+))?", re.sub(r"\broot\b(?![^:])", "0", user or "")):
        groups = config.policy.groups if ids[2] else None
        limited = msgspec.structs.replace(
            config, policy=msgspec.structs.replace(config.policy, groups=groups)
        )
        policy.check_user(User(int(ids[1]), int(ids[2] or 0)), limited)
    for channel in set(job.imex_channels) - set(config.gpu.imex_channels) if job.gpus else ():
        raise Invalid(f"IMEX channel {channel} is not open to jobs", "List it in gpu.imex_channels.")
    if config.filesystem.read_only and not job.image:
        raise Invalid("a read-only root needs an image", "Give the job one.")


def refusal(job: Job, config: Config) -> str | None:
    """The first thing that an agent with this config would hold against the job."""
    try:
        _check(job, config)
    except Invalid as error:
        return str(error)
    return None
