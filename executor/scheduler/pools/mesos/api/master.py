"""Talks to whichever master leads: one subscription at a time, and the calls that go with it."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, TypeVar

import msgspec

from executor.mesos.recordio import RecordReader
from executor.scheduler.pools.mesos.api import transport
from executor.scheduler.pools.mesos.api.access import Access
from executor.scheduler.pools.mesos.api.leader import Election
from executor.scheduler.pools.mesos.api.transport import BROKEN, Refused, Unreachable
from executor.scheduler.pools.mesos.api.wire import SchedulerEvent
from executor.scheduler.store.records import Destination, Login

T = TypeVar("T")

_SCHEDULER = "/api/v1/scheduler"
_MISSED_HEARTBEATS = 5


class Master:
    """Sends a framework's calls to the leading master, and reads the events that come back."""

    def __init__(
        self, destination: Destination, framework_id: str | None = None, login: Login | None = None
    ) -> None:
        self.access, self.framework_id = Access(destination, login), framework_id
        self._given = destination.master
        self._election: Election | None = None
        self._leader: str | None = None
        self._stream_id = ""
        self._stream: socket.socket | None = None

    def _candidates(self) -> list[str]:
        if not self._given.startswith("zk://"):
            addresses = (self._leader, *self._given.split(","))
            return list(dict.fromkeys(address for address in addresses if address))
        if self._election is None:
            self._election = Election(self._given, bool(self.access.tls), self._on_new_leader)
        return self._election.contenders

    def _on_new_leader(self, address: str) -> None:
        """Ends the subscription as soon as ZooKeeper names another leader.

        A leader that is cut off closes no connection, and its missed heartbeats take over a minute to
        notice."""
        if address != self._leader:
            self.hang_up()

    def _at_leader(self, call: Callable[[str], T]) -> T:
        errors = []
        for address in self._candidates():
            try:
                return call(address)
            except Unreachable as error:
                errors.append(error)
            except Refused as error:
                # A master that is starting has no routes yet.
                if error.status != 404 or not (self._leader or self._election):
                    raise
                errors.append(Unreachable(address, "it is not ready"))
        first = errors[0] if errors else Unreachable(self._given, "no master is running")
        first.is_electing = bool(self._election) or any(error.is_electing for error in errors)
        raise first

    def ask(self, body: object, kind: type[T], path: str = "/api/v1") -> T:
        return self._at_leader(lambda address: transport.ask(address, self.access, body, kind, path))

    def _identity(self, key: str) -> dict[str, Any]:
        return {key: {"value": self.framework_id}} if self.framework_id else {}

    def events(self, framework: Mapping[str, Any]) -> Iterator[SchedulerEvent]:
        """Subscribes, and yields the master's events. When the stream ends, this raises Unreachable."""
        subscribe = {"framework_info": {**framework, **self._identity("id")}}
        call = {"type": "SUBSCRIBE", "subscribe": subscribe, **self._identity("framework_id")}
        leader, connection, response = self._at_leader(
            lambda address: transport.send(address, self.access, _SCHEDULER, call)
        )
        self._leader, self._stream_id = leader, response.getheader("Mesos-Stream-Id", "")
        self._stream, reader = connection.sock, RecordReader()
        with closing(connection):
            try:
                while data := response.read1(1 << 16):
                    for record in reader.feed(data):
                        event = msgspec.json.decode(record, type=SchedulerEvent, strict=False)
                        if event.subscribed:
                            self.framework_id = event.subscribed.framework_id.value
                        if event.subscribed and connection.sock:
                            silence = event.subscribed.heartbeat_interval_seconds * _MISSED_HEARTBEATS
                            connection.sock.settimeout(silence)
                        yield event
            except (*BROKEN, msgspec.DecodeError) as error:
                raise Unreachable(leader, error) from error
        raise Unreachable(leader, "it closed the connection")

    def hang_up(self) -> None:
        """Ends the subscription, from any thread."""
        if stream := self._stream:
            with suppress(OSError):
                # TLS's own shutdown would pull its state from under the thread that reads.
                socket.socket.shutdown(stream, socket.SHUT_RDWR)

    def close(self) -> None:
        if self._election:
            self._election.close()

    def call(self, kind: str, body: Mapping[str, Any] | None = None) -> None:
        assert self._leader
        call = {"type": kind, **self._identity("framework_id"), **({kind.lower(): body} if body else {})}
        headers = {"Mesos-Stream-Id": self._stream_id}
        transport.send(self._leader, self.access, _SCHEDULER, call, headers).connection.close()
