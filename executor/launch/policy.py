"""The operator's limits on what a framework's job may ask for. The launcher and `config diff` both ask here.

`check_as_written` judges all that the job's own text shows. The ids of its user, and where its paths lead at
the moment that they are mounted, are known only later in a launch, and are checked then.
"""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from executor.config import CONFIG_FOLDER, STATE_FOLDER, Config, IdRange
from executor.images.reference import Reference
from executor.job.keys.program import is_local_image
from executor.job.model import Job
from executor.job.request import PRIVATE_FOLDER, Confinement
from isolators.base.paths import is_within
from isolators.base.volumes import split_device
from isolators.errors import EXIT_USAGE, Invalid
from isolators.resources import SHM, inherited_limit
from isolators.security import plain_name


def _refusal(what: str, key: str) -> Invalid:
    return Invalid(
        f"{what} is not open to jobs on this agent", f"The operator decides that with {key} in the config."
    )


def matches(reference: str, patterns: Sequence[str]) -> bool:
    """Whether an image matches any pattern. A pattern names a registry, a folder of repositories in a
    registry, or one repository."""
    if is_local_image(reference):
        return False
    parsed = Reference.parse(reference)
    for pattern in patterns:
        host, _, folder = pattern.partition("/")
        if fnmatchcase(parsed.registry, host.lower().replace("[", "[[]")) and is_within(
            f"/{parsed.repository}", f"/{folder}".rstrip("/")
        ):
            return True
    return False


def _check_limits(job: Job, config: Config) -> None:
    for key in ("swap", "pids", "shm_size", "disk"):
        asked, most = getattr(job, key), getattr(config.resources, key)
        # Zero means no limit, but for swap it means none.
        if (
            asked is not None
            and most is not None
            and (most or key == "swap")
            and (asked > most or (not asked and key != "swap"))
        ):
            raise _refusal(f"{key} = {asked}, where the most is {most},", f"resources.{key}")
    if most := config.resources.shm_size:
        # The tmpfs mounts in /dev/shm add up, with /dev/shm itself unless a tmpfs takes its place.
        usual, sizes = job.shm_size or most, {t.path: t.size for t in job.tmpfs if is_within(t.path, SHM)}
        asked_sizes = [usual if size is None else size for size in ({SHM: None} | sizes).values()]
        if 0 in asked_sizes or sum(asked_sizes) > most:
            raise _refusal(f"a tmpfs that makes {SHM} larger than {most}", "resources.shm_size")
    for name, value in job.rlimits.items():
        allowed = config.resources.rlimits.get(name)
        if value.hard > (allowed.hard if allowed else inherited_limit(name)) and (
            allowed or name != "memlock"
        ):
            raise _refusal(f"the rlimit {name} = {value}", "resources.rlimits")


def _check_registry(reference: str | None, config: Config) -> None:
    if reference and not is_local_image(reference) and not matches(reference, config.policy.registries):
        raise _refusal(f"the registry of {Reference.parse(reference)}", "policy.registries")


def _check_device(path: str, allowed: Sequence[str]) -> None:
    """Refuses a device that the policy does not list. A listed folder opens its character devices, but no
    disk.

    Paths in the folders of /dev that tasks can write are always refused, since a link there could be swapped
    after this check."""
    real, listed = os.path.realpath(path), list(map(os.path.realpath, allowed))
    is_disk = os.path.exists(real) and stat.S_ISBLK(os.stat(real).st_mode)
    first = os.path.normpath(path).split("/")[2:3]
    if (
        ".." in path.split("/")
        or first in (["shm"], ["mqueue"], ["fd"])
        or not (real in listed if is_disk else any(is_within(real, folder) for folder in listed))
    ):
        raise _refusal(f"the device {path}", "policy.devices")


def _check_privileged(config: Config) -> None:
    """Refuses `privileged` unless the operator has opened each of the powers that it stands for."""
    policy = config.policy
    has_all = "ALL" in map(plain_name, (*policy.capabilities, *config.security.capabilities))
    if not (has_all and policy.unconfined and "/dev" in map(os.path.normpath, policy.devices)):
        raise _refusal(
            "`privileged`", "ALL in policy.capabilities, /dev in policy.devices, and policy.unconfined"
        )


def _check_submitters_job(job: Job) -> None:
    """Refuses what would lend root's rights to a job of the team's scheduler, whatever the policy says."""
    if job.privileged:
        raise Invalid("on the team's scheduler only root may use `privileged`", "Leave it out.", EXIT_USAGE)
    # The runtime enters a first process's working folder as root, and so could enter one that is closed.
    if not job.init:
        raise Invalid("on the team's scheduler only root may do without `init`", "Leave it on.", EXIT_USAGE)


def check_job(job: Job, has_image: bool, config: Config) -> None:
    """Checks the job's registries, privileges, devices, named volumes and limits."""
    policy = config.policy
    if policy.require_image and not has_image:
        raise _refusal("the host's own filesystem, which a job with no image gets,", "policy.require_image")
    _check_registry(job.image, config)
    if job.project:
        _check_registry(job.project.image, config)
    if job.privileged:
        _check_privileged(config)
    allowed = set(map(plain_name, (*policy.capabilities, *config.security.capabilities)))
    for name in () if "ALL" in allowed else set(map(plain_name, job.capabilities)) - allowed:
        raise _refusal(f"the capability {name}", "policy.capabilities")
    for entry in job.devices:
        _check_device(split_device(entry)[0], policy.devices)
    for name in job.rdma_names:
        if not any(fnmatchcase(name, pattern) for pattern in config.filesystem.rdma):
            raise _refusal(f"the RDMA device {name}", "filesystem.rdma")
    for name in (volume.host_path for volume in job.volumes if volume.is_managed and volume.host_path):
        if not any(fnmatchcase(name, pattern) for pattern in policy.volumes):
            raise _refusal(f"the named volume {name}", "policy.volumes")
    if job.ipc == "host" and not policy.host_ipc:
        raise _refusal("the host's IPC namespace", "policy.host_ipc")
    asked, given = job.security(config.security), config.security
    if asked.seccomp not in ("default", given.seccomp) and not policy.unconfined:
        raise _refusal("running with no seccomp profile", "policy.unconfined")
    if asked.no_new_privileges < given.no_new_privileges and not policy.unconfined:
        raise _refusal("gaining privileges through setuid programs", "policy.unconfined")
    _check_limits(job, config)


def check_ids(uid: int, gids: Iterable[int], config: Config) -> None:
    """Checks a task's user and groups. It goes by number, because an image chooses what each name means."""

    def check(number: int, allowed: Sequence[IdRange] | None, kind: str) -> None:
        if allowed is not None and not any(number in ids for ids in allowed):
            raise _refusal(f"the {kind} {number}", f"policy.{kind}s")

    check(uid, config.policy.users, "user")
    for gid in gids:
        check(gid, config.policy.groups, "group")


def check_host_path(
    path: str, real: str, writable: bool, confinement: Confinement, config: Config, state_dir: str
) -> None:
    """Checks a host path that the job names. `real` is where `path` leads, with its links resolved."""
    ours = state_dir, CONFIG_FOLDER, f"{confinement.open_paths[0]}/{PRIVATE_FOLDER}"
    on_host = map(confinement.view.elsewhere, (STATE_FOLDER, state_dir, CONFIG_FOLDER))
    for folder in map(os.path.realpath, (*ours, *filter(None, on_host))):
        if is_within(real, folder) or is_within(folder, real):
            raise Invalid(
                f"the path {path} would expose the executor's own folder {folder}", "Use a narrower path."
            )
    # The shared store may hang, so it is not looked at. It is used only if its path has no link in it.
    store = config.images.shared_store
    if store and (is_within(real, store.rstrip("/")) or is_within(store, real)):
        raise Invalid(f"the path {path} would expose the shared store {store}", "Use a narrower path.")
    listed = [
        entry.removesuffix(":ro")
        for entry in config.policy.host_paths
        if not (writable and entry.endswith(":ro"))
    ]
    if not any(is_within(real, os.path.realpath(folder)) for folder in (*confinement.open_paths, *listed)):
        # A submitter could otherwise learn where a link in a closed folder leads.
        leads = f", which leads to {real}," if real != path and not confinement.submitter else ""
        what = f"the host path {path}{leads}"
        raise _refusal(f"writing to {what}" if writable else what, "policy.host_paths")


def check_mountable(real: str, confinement: Confinement, config: Config) -> None:
    """Refuses a squashfs image that is not in the operator's host paths.

    The paths that are open to every job do not count, since jobs supply what is in them."""
    listed = (os.path.realpath(entry.removesuffix(":ro")) for entry in config.policy.host_paths)
    in_sandbox = is_within(real, os.path.realpath(confinement.open_paths[0]))
    if in_sandbox or not any(is_within(real, folder) for folder in listed):
        raise Invalid(
            "a squashfs image that is not in the operator's host paths is not open to jobs on this agent",
            "Name it by its path on the agent, ending in .sqsh or .sif, in a folder of policy.host_paths.",
        )


def full_path(path: str, confinement: Confinement) -> str:
    """Returns the path by which this process reaches a host path that the job names."""
    return confinement.view.reach(os.path.join(confinement.open_paths[0], path))


def host_paths(job: Job) -> Iterator[tuple[str, bool]]:
    """Yields each host path that the job names, and whether the task may write to it."""
    if job.image and is_local_image(job.image):
        yield job.image, False
    if job.project and job.project.archive:
        yield job.project.archive, False
    yield from ((volume.host_path, not volume.read_only) for volume in job.volumes if not volume.is_managed)
    if job.resume:
        yield job.resume, True


def check_as_written(
    job: Job, has_image: bool, confinement: Confinement, config: Config, state_dir: str
) -> None:
    """Makes every check that needs no image. It opens none of the job's paths."""
    if confinement.submitter:
        _check_submitters_job(job)
    check_job(job, has_image, config)
    for path, writable in host_paths(job):
        real = os.path.realpath(full_path(path, confinement))
        check_host_path(path, real, writable, confinement, config, state_dir)
