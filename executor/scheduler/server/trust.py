"""Who is calling, and what the team's scheduler refuses to a caller who is not root.

The scheduler is root, and must lend none of its rights. So a confined job runs with its submitter's ids, can
never gain others, and is held to the config's [policy]. Its launcher checks each path with the submitter's
own rights, and its results are fetched with those too.
"""

import grp
import os
import pwd
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import asdict, replace

from executor.config import Config
from executor.job import publishing
from executor.job.model import Job
from executor.job.request import Confinement
from executor.launch import policy
from executor.scheduler.protocol import Choices
from isolators.base.host_view import HostView
from isolators.base.paths import is_within
from isolators.edits import User
from isolators.errors import EXIT_USAGE, Invalid, brief

# Python has no name for this option, which gives the groups that a peer had when it connected.
_SO_PEERGROUPS = 59
_MOST_GROUPS = 256
_FIRST_OPEN_PORT = 1024
_IMEX_CHANNELS = "/dev/nvidia-caps-imex-channels"


class Caller(NamedTuple):
    """The process at the other end of a connection, as the kernel names it."""

    account: User
    name: str

    @classmethod
    def of(cls, connection: socket.socket) -> "Caller":
        _, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        groups: tuple[int, ...] = ()
        # A caller with more groups than Python can ask for gets none, which is fewer rights and never more.
        with suppress(OSError):
            packed = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 4 * _MOST_GROUPS)
            groups = struct.unpack(f"{len(packed) // 4}I", packed)
        name = str(uid)
        with suppress(KeyError):
            name = pwd.getpwuid(uid).pw_name
        return cls(User(uid, gid, tuple(sorted({gid, *groups}))), name)

    @property
    def is_privileged(self) -> bool:
        """Whether the caller has every right that the scheduler has."""
        return self.account.uid in (0, os.geteuid())

    @property
    def only_uid(self) -> int | None:
        """The user whose jobs the caller may read and stop, or None for all."""
        return None if self.is_privileged else self.account.uid

    def is_among(self, names: tuple[str, ...]) -> bool:
        """Whether one of the names is the caller's, or `@` and one of its groups, or `*`."""
        groups = set()
        for gid in self.account.groups:
            with suppress(KeyError):
                groups.add(f"@{grp.getgrgid(gid).gr_name}")
        return not {self.name, "*", *groups}.isdisjoint(names)


def _only_root(what: str, remedy: str = "Leave it out.") -> Invalid:
    return Invalid(f"on the team's scheduler only root may {what}", remedy, EXIT_USAGE)


def check_choices(asked: Choices, usual: Choices, config: Config) -> None:
    """Refuses another cluster, credential or executor than the scheduler's own, and a role that is not
    open."""
    for key, value in asdict(asked).items():
        is_open = key == "taskfs" or (key == "role" and value in (usual.role or "*", *config.queue.roles))
        if value is not None and value != getattr(usual, key) and not is_open:
            remedy = "The operator opens roles with queue.roles." if key == "role" else "Leave it out."
            raise _only_root(f"choose another --{key.replace('_', '-')}", remedy)
    # An agent pulls such an image with its own login.
    lists = config.policy.registries, config.policy.host_credentials
    if asked.taskfs and not all(policy.matches(asked.taskfs, patterns) for patterns in lists):
        remedy = "Use --image. The operator decides that with policy.registries and policy.host_credentials."
        raise _only_root(f"use --taskfs {brief(asked.taskfs, 80)}", remedy)


def _check_ids(job: Job, caller: Caller) -> None:
    account = caller.account
    user, _, group = (job.user or str(account.uid)).partition(":")
    if user not in (str(account.uid), caller.name):
        raise _only_root("name another user", "Leave out --user: the job runs as you.")
    for name in filter(None, (group, *job.groups)):
        if name not in map(str, account.groups) and not caller.is_among((f"@{name}",)):
            raise _only_root("name a group of others", "Leave it out: the job has all of your groups.")


def _check_keys(job: Job, config: Config) -> None:
    if job.no_new_privileges is False:
        raise _only_root("let setuid programs gain privileges")
    if job.inherit:
        raise _only_root("use `inherit`")
    if job.imex_channels and not any(is_within(_IMEX_CHANNELS, path) for path in config.policy.devices):
        raise _only_root(
            "use `imex_channels`", f"The operator opens them with {_IMEX_CHANNELS} in policy.devices."
        )
    if any(
        isinstance(port.outer, int) and port.outer < _FIRST_OPEN_PORT
        for port in publishing.parse(job.publish)
    ):
        raise _only_root(f"publish a port below {_FIRST_OPEN_PORT}", "Use a higher one.")
    if publishing.EXPOSED in job.publish:
        raise _only_root("publish whatever ports an image names", "Name each with -p.")


def confined(job: Job, caller: Caller, config: Config, state_dir: str, *, has_taskfs: bool) -> Job:
    """Returns the job as it may run for this caller, or raises if it asks for more than the caller may
    have."""
    account = caller.account
    _check_ids(job, caller)
    _check_keys(job, config)
    policy.check_ids(account.uid, [account.gid], config)
    # A relative path would start in the state folder, and so is refused like any other there.
    confinement = Confinement(open_paths=[state_dir], view=HostView({}), checks_user=True, submitter=account)
    for path, _ in policy.host_paths(job):
        if not path.startswith("/"):
            raise Invalid(f"the path {brief(path)} is not absolute", "Give its full path.", EXIT_USAGE)
    policy.check_as_written(job, bool(job.image) or has_taskfs, confinement, config, state_dir)
    allowed = config.policy.groups
    groups = (gid for gid in account.groups if allowed is None or any(gid in ids for ids in allowed))
    return replace(
        job, user=f"{account.uid}:{account.gid}", groups=tuple(map(str, groups)), no_new_privileges=True
    )
