"""Blocking calls to a master or an agent. The client is no task's supervisor, so it may use http.client."""

import http.client
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import tenacity

from executor.framework.wire import SchedulerEvent
from executor.mesos.recordio import RecordReader
from isolators.errors import EXIT_USAGE, Failure, Invalid

T = TypeVar("T")

_SCHEDULER = "/api/v1/scheduler"
_DEFAULT_PORT = 5050
_ANSWER_SECONDS = 10.0
_MAX_REDIRECTS = 5
_MISSED_HEARTBEATS = 5


class Unreachable(Failure):
    """The same call may work later."""

    def __init__(self, address: str, reason: object) -> None:
        super().__init__(
            f"cannot reach Mesos at {address}: {reason}", "Check the address, and that it runs there."
        )


def parse_address(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text if "//" in text else f"//{text}")
        if (
            url.hostname
            and url.scheme in ("", "http")
            and url.path in ("", "/")
            and not set(text) & set(" @\r\n")
        ):
            return url.netloc if url.port is not None else f"{url.netloc}:{_DEFAULT_PORT}"
    raise Invalid(f"{text!r} is not a master's address", "Write it as HOST:PORT.", EXIT_USAGE)


def _post(
    address: str, path: str, body: object, headers: Mapping[str, str]
) -> tuple[str, http.client.HTTPConnection, http.client.HTTPResponse]:
    """Follows a master's redirects to the leader, and returns the address that answered."""
    headers = {"Content-Type": "application/json", "Accept": "application/json", **headers}
    for _ in range(_MAX_REDIRECTS):
        connection = http.client.HTTPConnection(address, timeout=_ANSWER_SECONDS)
        try:
            connection.request("POST", path, msgspec.json.encode(body), headers)
            if (response := connection.getresponse()).status in (200, 202):
                return address, connection, response
            text = response.read(2000).decode(errors="replace").strip()
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            connection.close()
            raise Unreachable(address, getattr(error, "strerror", None) or error) from error
        connection.close()
        if response.status == 503:
            raise Unreachable(address, text or "it is not ready")
        if response.status != 307:
            raise Failure(
                f"{address} answered {response.status} {response.reason}: {text[:300] or 'no details'}",
                "Check that it is a Mesos master that accepts this framework.",
            )
        address = urlsplit(response.getheader("Location", "")).netloc
    raise Unreachable(address, "the masters only redirect to each other")


def operator_call(address: str, body: object, kind: type[T]) -> T:
    _, connection, response = _post(address, "/api/v1", body, {})
    with closing(connection):
        try:
            return msgspec.json.decode(response.read(), type=kind, strict=False)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Unreachable(address, error) from error


class Master:
    def __init__(self, address: str) -> None:
        self._first = self.leader = parse_address(address)
        self.framework_id: str | None = None
        self._stream_id = ""

    def _identity(self, key: str) -> dict[str, Any]:
        return {key: {"value": self.framework_id}} if self.framework_id else {}

    def events(self, framework: Mapping[str, Any]) -> Iterator[SchedulerEvent]:
        """One subscription. It always ends by raising."""
        subscribe = {"framework_info": {**framework, **self._identity("id")}}
        call = {"type": "SUBSCRIBE", "subscribe": subscribe, **self._identity("framework_id")}
        try:
            self.leader, connection, response = _post(self.leader, _SCHEDULER, call, {})
        except Unreachable:
            self.leader = self._first
            raise
        self._stream_id, reader = response.getheader("Mesos-Stream-Id", ""), RecordReader()
        with closing(connection):
            try:
                while data := response.read1(1 << 16):
                    for record in reader.feed(data):
                        event = msgspec.json.decode(record, type=SchedulerEvent, strict=False)
                        if event.subscribed and connection.sock:
                            self.framework_id = event.subscribed.framework_id.value
                            silence = event.subscribed.heartbeat_interval_seconds * _MISSED_HEARTBEATS
                            connection.sock.settimeout(silence)
                        yield event
            except (OSError, http.client.HTTPException, ValueError) as error:
                raise Unreachable(self.leader, error) from error
        raise Unreachable(self.leader, "it closed the connection")

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(Unreachable),
        wait=tenacity.wait_random_exponential(0.1, 1),
        stop=tenacity.stop_after_attempt(3),
        reraise=True,
    )
    def call(self, kind: str, body: Mapping[str, Any] | None = None) -> None:
        self.call_once(kind, body)

    def call_once(self, kind: str, body: Mapping[str, Any] | None = None) -> None:
        call = {"type": kind, **self._identity("framework_id"), **({kind.lower(): body} if body else {})}
        _post(self.leader, _SCHEDULER, call, {"Mesos-Stream-Id": self._stream_id})[1].close()
