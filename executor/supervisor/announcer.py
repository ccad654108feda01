"""Announces a task in a ZooKeeper ServerSet. kazoo has threads and can block, so it runs in a child."""

import logging
import math
import os
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from kazoo.client import KazooClient
from kazoo.exceptions import ConnectionLoss, KazooException, SessionExpiredError
from kazoo.security import make_acl, make_digest_acl_credential

from executor import documents
from executor.config import AnnouncerSettings
from executor.job.keys.supervision import Announce
from isolators.base import log
from isolators.base.child import Message, Send, TimeIsUp, WatchedChild
from isolators.base.loop import Loop
from isolators.contract import Settings
from isolators.errors import Failure, Invalid, blamed_on_the_host

_LEAVE, _REJOIN = signal.SIGUSR1, signal.SIGUSR2
_LEAVE_SECONDS = 1.0
_RETRY_SECONDS = 1.0


class _Joined(Message):
    node: str


class _Identity(Settings, frozen=True):
    scheme: str
    credential: str


class _Acl(_Identity, frozen=True):
    permissions: dict[str, bool] = {}  # noqa: RUF012


class _AuthFile(Settings, frozen=True):
    """The file that `announcer.auth_file` names, in Thermos's format."""

    auth: tuple[_Identity, ...] = ()
    acl: tuple[_Acl, ...] = ()


def serverset_path(announce: Announce, settings: AnnouncerSettings) -> str:
    if not announce.path.startswith("/"):
        return f"{settings.root.rstrip('/')}/{announce.path}"
    if not settings.allow_custom_path:
        raise Invalid(
            "an absolute announce path is not open to jobs here",
            "The operator sets announcer.allow_custom_path.",
        )
    return announce.path


def member(announce: Announce, host: str, ports: Mapping[str, int], shard: int) -> bytes:
    endpoints = {name: {"host": host, "port": port} for name, port in ports.items()}
    primary = {"host": host, "port": ports.get(announce.primary_port, 0)}
    return msgspec.json.encode(
        {"serviceEndpoint": primary, "additionalEndpoints": endpoints, "status": "ALIVE", "shard": shard}
    )


def _make_zookeeper(settings: AnnouncerSettings) -> Any:
    auth = _AuthFile()
    if path := settings.auth_file:
        with blamed_on_the_host():
            auth = documents.convert(
                documents.parse(documents.read_bytes(path), "json", path), _AuthFile, path
            )
    acls = [
        make_acl(
            entry.scheme,
            make_digest_acl_credential(*entry.credential.split(":", 1))
            if entry.scheme == "digest"
            else entry.credential,
            **entry.permissions,
        )
        for entry in auth.acl
    ]
    logging.getLogger("kazoo").addHandler(logging.NullHandler())
    identities = {(identity.scheme, identity.credential) for identity in auth.auth}
    retry = {"max_tries": -1, "max_delay": 10}
    return KazooClient(
        settings.ensemble,
        settings.session_timeout,
        default_acl=acls or None,
        auth_data=identities,
        connection_retry=retry,
    )


def _stay_joined(settings: AnnouncerSettings, path: str, content: bytes, send: Send) -> None:
    def wake(*_: object) -> None:
        os.kill(os.getpid(), _REJOIN)

    def is_ours(name: str) -> bool:
        found = zookeeper.exists(f"{path}/{name}")
        return bool(found and found.ephemeralOwner == (zookeeper.client_id or [None])[0])

    zookeeper, node, patience = _make_zookeeper(settings), None, None
    zookeeper.add_listener(wake)
    zookeeper.start_async()
    while (
        received := signal.sigtimedwait([_LEAVE, _REJOIN], patience or 86400)
    ) is None or received.si_signo != _LEAVE:
        try:
            patience = None if zookeeper.connected else _RETRY_SECONDS
            if zookeeper.connected and not (node and zookeeper.exists(node, watch=wake)):
                # A create whose answer was lost may have worked.
                zookeeper.ensure_path(path)
                mine = next(filter(is_ours, zookeeper.get_children(path)), None) if node == "" else None
                node = ""
                node = (
                    f"{path}/{mine}"
                    if mine
                    else zookeeper.create(f"{path}/member_", content, ephemeral=True, sequence=True)
                )
                send(_Joined(node))
                wake()
        except (ConnectionLoss, SessionExpiredError):
            patience = _RETRY_SECONDS
        except KazooException as error:
            raise Failure(
                f"ZooKeeper refused to announce at {path}: {error!r}", "Check announcer.auth_file."
            ) from error
    zookeeper.stop()


class Announcer:
    """Keeps a task's address in ZooKeeper until it is closed, and fails the task if joining fails."""

    def __init__(
        self,
        loop: Loop,
        settings: AnnouncerSettings,
        announce: Announce,
        ports: Mapping[str, int],
        shard: int,
        fail: Callable[[Failure], None],
    ) -> None:
        self._settings, self._fail = settings, fail
        path = serverset_path(announce, settings)
        content = member(announce, settings.hostname or socket.gethostname(), ports, shard)
        self.child = WatchedChild(
            loop,
            lambda send: _stay_joined(settings, path, content, send),
            "announce the task",
            _Joined,
            on_messages=self._joined,
            on_end=self._ended,
            limit=settings.timeout,
            awaited_signals=(_LEAVE, _REJOIN),
        )

    def _joined(self, joinings: list[_Joined]) -> None:
        self.child.set_limit(math.inf)
        for joined in joinings:
            log.info("announced as %s", joined.node)

    def _ended(self, result: _Joined | Failure | None) -> None:
        if isinstance(result, TimeIsUp):
            problem = f"cannot reach ZooKeeper at {self._settings.ensemble} within {self._settings.timeout}"
            self._fail(Failure(problem, "Check announcer.ensemble."))
        elif isinstance(result, Failure):
            self._fail(result)
        else:
            self._fail(Failure("the announcer was killed", "Look in `dmesg`."))

    def close(self) -> None:
        """Tells the child to leave the ServerSet now, rather than when its session expires.

        This does not wait. The supervisor must not exit before `child` is gone, or the address stays."""
        self.child.mute()
        self.child.signal(_LEAVE)
        self.child.set_limit(_LEAVE_SECONDS)
