"""Works out what a config would give a framework's job, and how two configs differ in that.

The preview needs no root, GPU or image, so it can run far from the agents. For the same reason it takes paths
by their names, and knows neither the image's user nor what a plugin would add.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from executor import documents
from executor.config import STATE_FOLDER, Config
from executor.config.listing import changed_settings
from executor.job.keys.program import names_squashfs
from executor.job.model import Job
from executor.job.request import Confinement
from executor.launch import policy
from isolators.base.host_view import HostView
from isolators.errors import Invalid
from isolators.filesystem import SANDBOX_PATH, check_root
from isolators.security import plain_name

Fact = tuple[str, str]
"""One thing that a job would get: its kind, such as `mount`, and its description."""

_EXPLAINED_TABLES = ("filesystem.", "resources.", "security.", "policy.", "isolators.")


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
    if job.rdma == "all" or (job.gpus and job.rdma == "auto"):
        yield from (("device", f"RDMA {pattern}") for pattern in config.filesystem.rdma)
    if job.privileged:
        yield "device", "all but the GPUs of others"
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


def _facts(job: Job, config: Config) -> list[Fact]:
    found = [fact for part in (_mounts, _devices, _limits, _privileges) for fact in part(job, config)]
    found += (
        ("plugin", f"{name} {json.dumps(documents.plain(table))}") for name, table in config.isolators.items()
    )
    return list(dict.fromkeys(found))


def _known_ids(job: Job, config: Config) -> tuple[int, list[int]] | None:
    """Returns the task's user id, and its group id if that is stated. None if only an image could tell."""
    # With no image there is none to name a user. Root is the one name that every image agrees on.
    user = job.user or (None if job.image else config.security.user or "0")
    ids = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", re.sub(r"\broot\b(?![^:])", "0", user or ""))
    if ids is None:
        return None
    return int(ids[1]), [int(ids[2])] if ids[2] else []


def _check(job: Job, config: Config) -> None:
    """Calls the checks that a launch calls, in the same order."""
    has_image = bool(job.image)
    confinement = Confinement(open_paths=[SANDBOX_PATH], view=HostView({}), checks_user=True)
    policy.check_as_written(job, has_image, confinement, config, STATE_FOLDER)
    # A launch learns the next two from the image itself. Here the names that the job gives must do.
    if job.image and names_squashfs(job.image):
        policy.check_mountable(
            os.path.realpath(policy.full_path(job.image, confinement)), confinement, config
        )
    if ids := _known_ids(job, config):
        policy.check_ids(*ids, config)
    if job.gpus:
        for channel in job.imex_channels:
            config.gpu.check_imex_channel(channel)
    check_root(read_only=job.read_only or config.filesystem.read_only, has_image=has_image)


def refusal(job: Job, config: Config) -> str | None:
    """Returns the first thing that an agent with this config would hold against the job, if any."""
    try:
        _check(job, config)
    except Invalid as error:
        return str(error)
    return None


class Change(NamedTuple):
    """What a change of config does to one job. Each pair is the old config's, and then the new one's."""

    removed: list[Fact]
    added: list[Fact]
    refusals: tuple[str | None, str | None]
    settings: dict[str, tuple[Any, Any]]

    @property
    def other_settings(self) -> dict[str, tuple[Any, Any]]:
        """The changed settings whose effect does not show among the facts and refusals."""
        return {key: pair for key, pair in self.settings.items() if not key.startswith(_EXPLAINED_TABLES)}


def compare(job: Job, before: Config, after: Config) -> Change:
    old, new = _facts(job, before), _facts(job, after)
    return Change(
        removed=[fact for fact in old if fact not in new],
        added=[fact for fact in new if fact not in old],
        refusals=(refusal(job, before), refusal(job, after)),
        settings=changed_settings(before, after),
    )
