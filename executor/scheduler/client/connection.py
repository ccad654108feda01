"""A command's connection to a scheduler. Several threads may ask on it at once, and it is made again if it
breaks, so a restart of the scheduler only makes a command wait."""

import itertools
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from executor.scheduler import protocol
from executor.scheduler.protocol import Away, Reply, Welcome
from executor.scheduler.store.records import NO_LOGIN, Login
from isolators.base import log, storage

T = TypeVar("T")

_LARGEST_REPLY = 1 << 30
_ANSWER_SECONDS, _WELCOME_SECONDS = 120.0, 30.0
_QUIET_SECONDS, _PAUSE = 3.0, 0.1


class Link(NamedTuple):
    """A stream of bytes to a scheduler and back."""

    read: Callable[[int], bytes]
    write: Callable[[bytearray], object]
    close: Callable[[], None]


class NotThere(Away):
    """No scheduler listens at that place just now."""


class Broken(Away):
    """The connection ended before the answer came."""


def link_over(connection: socket.socket) -> Link:
    def close() -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    return Link(connection.makefile("rb").read, connection.sendall, close)


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_WELCOME_SECONDS)
        with storage.short_path(path) as short:
            connection.connect(short)
        connection.settimeout(None)
    except OSError as error:
        connection.close()
        raise NotThere(f"cannot reach the scheduler at {path}: {error.strerror or error}", "") from error
    return connection


def dial(path: str) -> Link:
    return link_over(connect(path))


class Pending:
    """A request whose answer has yet to be taken."""

    def __init__(self, name: str) -> None:
        self._name, self.box = name, queue.SimpleQueue[Reply | None]()

    def answer(self, kind: type[T], seconds: float | None = _ANSWER_SECONDS) -> T:
        try:
            reply = self.box.get(timeout=seconds)
        except queue.Empty:
            remedy = "If it is suspended, resume it with SIGCONT. It loses nothing if it is killed."
            raise Away(f"{self._name} has not answered within {seconds:g} s", remedy) from None
        if reply is None:
            raise Broken(f"{self._name} has closed the connection", "Try again.")
        if reply.refusal:
            raise reply.refusal.as_failure()
        return msgspec.msgpack.decode(reply.answer, type=kind)


class _Session:
    """One link, for as long as it lasts."""

    def __init__(self, link: Link, name: str) -> None:
        self._link, self._name, self._numbers = link, name, itertools.count(1)
        self._pending: dict[int, Pending] = {}
        self._writing, self.is_broken = threading.Lock(), False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(OSError, EOFError, ValueError, msgspec.DecodeError):
            while True:
                reply = msgspec.msgpack.decode(
                    protocol.read_frame(self._link.read, _LARGEST_REPLY), type=Reply
                )
                if pending := self._pending.pop(reply.number, None):
                    pending.box.put(reply)
        self.is_broken = True
        self._link.close()
        for pending in list(self._pending.values()):
            pending.box.put(None)

    def send(self, request: protocol.Request) -> Pending:
        self._pending[number := next(self._numbers)] = pending = Pending(self._name)
        frame = protocol.framed(number, request)
        try:
            with self._writing:
                self._link.write(frame)
        except (OSError, ValueError):
            self.is_broken = True
        if self.is_broken:
            pending.box.put(None)
        return pending

    def close(self) -> None:
        self.is_broken = True
        self._link.close()


class Scheduler:
    """One scheduler, as a command sees it."""

    def __init__(
        self,
        dial: Callable[[], Link],
        name: str,
        *,
        patience: float = 60.0,
        remedy: str = "",
        host: str | None = None,
        login: Login = NO_LOGIN,
    ) -> None:
        """`patience` is how long the scheduler may stay away once it has answered, and `remedy` says what to
        do then. `host` is set for a scheduler on another machine."""
        self._dial, self.name, self._patience, self._remedy, self._login = dial, name, patience, remedy, login
        self.host, self._turn = host, threading.Lock()
        self._session: _Session | None = None
        self._welcome: Welcome | None = None

    def _open(self) -> _Session:
        with self._turn:
            if self._session is None or self._session.is_broken:
                session = _Session(self._dial(), self.name)
                try:
                    self._welcome = session.send(protocol.Hello(self._login)).answer(
                        Welcome, _WELCOME_SECONDS
                    )
                except BaseException:
                    session.close()
                    raise
                self._session = session
            return self._session

    def _patiently(self, call: Callable[[], T]) -> T:
        began, has_said = None, False
        while True:
            try:
                return call()
            except (NotThere, Broken) as away:
                waited = time.monotonic() - (began := began or time.monotonic())
                if waited >= (self._patience if self._welcome else min(self._patience, _QUIET_SECONDS)):
                    raise Away(
                        away.problem, away.remedy if isinstance(away, Broken) else self._remedy
                    ) from away
                if waited > _QUIET_SECONDS and not has_said:
                    has_said = True
                    log.warning("waiting up to %g s for %s to come back", self._patience, self.name)
            time.sleep(_PAUSE)

    @property
    def welcome(self) -> Welcome:
        if self._welcome is None:
            self._patiently(self._open)
        assert self._welcome
        return self._welcome

    def begin(self, request: protocol.Request) -> Pending:
        """Sends a request that means something only on this connection, and so is never repeated."""
        return self._patiently(self._open).send(request)

    def ask(self, request: protocol.Request, kind: type[T], *, may_take_long: bool = False) -> T:
        """Returns the answer to a request. The request is sent again if the connection breaks."""
        seconds = None if may_take_long else _ANSWER_SECONDS
        return self._patiently(lambda: self._open().send(request).answer(kind, seconds))

    def tell(self, request: protocol.Request) -> None:
        kind: Any = object
        self.ask(request, kind)

    def close(self) -> None:
        if self._session:
            self._session.close()


def descriptor_from(path: str, request: protocol.Request) -> socket.socket:
    """Makes a request that is answered with a connection, on a link of its own."""
    with connect(path) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        connection.sendall(protocol.framed(1, request))
        data, fds, _, _ = socket.recv_fds(connection, 1 << 16, 1)
    if fds:
        os.set_inheritable(fds[0], False)
        return socket.socket(fileno=fds[0])
    if data and (refusal := msgspec.msgpack.decode(data[4:], type=Reply).refusal):
        raise refusal.as_failure()
    raise Broken("the scheduler has closed the connection", "Try again.")
