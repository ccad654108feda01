"""Looks up the user and groups that the task runs as, and checks their ids against the policy."""

from collections.abc import Sequence
from contextlib import nullcontext

from msgspec.structs import replace

from executor.launch.steps import Launch
from isolators.base import log
from isolators.base.rootfs import Root
from isolators.base.users import resolve_group
from isolators.edits import User
from isolators.errors import Invalid, blamed_on_the_host

UNDONE_BY = ()


def _with_groups(user: User, names: Sequence[str], rootfs: Root) -> User:
    if not user.groups:
        log.warning("without root no group can be added; the task has your own, and owns the image's files")
        return user
    return replace(user, groups=tuple(sorted({*user.groups, *(resolve_group(rootfs, n) for n in names)})))


def run(launch: Launch) -> None:
    request, image, default = launch.request, launch.image, launch.config.security.user
    chosen = launch.job.user or (image.config.user if image else None)
    with blamed_on_the_host() if default and not chosen else nullcontext():
        user = request.account or launch.backend.user(launch.rootfs, image, chosen or default)
        if launch.job.groups:
            user = _with_groups(user, launch.job.groups, launch.rootfs)
        if request.confinement and request.confinement.checks_user:
            from executor.launch import policy

            policy.check_ids(user.uid, {user.gid, *user.groups}, launch.config)
    # An image's own files could give the submitter's numbers another meaning.
    own = request.submitter
    if own and not (user.uid == own.uid and {user.gid, *user.groups} <= {own.gid, *own.groups}):
        raise Invalid("the image gives the job's user other ids than its submitter's", "Repair the image.")
    launch.user, launch.owner = user, launch.backend.owner(user)
