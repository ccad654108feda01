"""Blocking calls to a master or an agent. No task's supervisor makes these, so they may use http.client."""

# Python would import this with the first connection, which may come after an upgrade.
import encodings.idna  # noqa: F401
import http.client
import ssl
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec

from executor.scheduler.pools.mesos.api.access import Access
from executor.scheduler.protocol import Away
from isolators.errors import Failure

T = TypeVar("T")

BROKEN = (OSError, http.client.HTTPException, ValueError)

_ANSWER_SECONDS = 10.0
_MAX_REDIRECTS = 5
_REMEDIES = {
    401: "Give --credential FILE, or set GPUEXEC_PRINCIPAL and GPUEXEC_SECRET.",
    403: "Ask the cluster's operator what this principal may do.",
}


class Unreachable(Away):
    """A master or agent could not serve a call just now. The same call may work later."""

    def __init__(self, address: str, reason: object, *, is_electing: bool = False) -> None:
        super().__init__(
            f"cannot reach Mesos at {address}: {getattr(reason, 'strerror', None) or reason}",
            "Check the address, that it runs there, and whether it needs --tls.",
        )
        self.is_electing = is_electing
        """Whether some master did answer, so that the address is right and a leader may yet be elected."""


class Refused(Failure):
    """A master or agent answered a call with an error."""

    def __init__(self, address: str, response: http.client.HTTPResponse, text: str) -> None:
        super().__init__(
            f"{address} answered {response.status} {response.reason}: {text[:300] or 'no details'}",
            _REMEDIES.get(response.status, "Check that it is a Mesos master that accepts this framework."),
        )
        self.status = response.status


class Reply(NamedTuple):
    address: str
    connection: http.client.HTTPConnection
    response: http.client.HTTPResponse


def _connect(address: str, access: Access) -> http.client.HTTPConnection:
    if access.tls:
        return http.client.HTTPSConnection(address, timeout=_ANSWER_SECONDS, context=access.tls)
    return http.client.HTTPConnection(address, timeout=_ANSWER_SECONDS)


def send(
    address: str,
    access: Access,
    path: str,
    body: object,
    extra: Mapping[str, str] = {},
    connection: http.client.HTTPConnection | None = None,
) -> Reply:
    """Sends a POST, or with no body a GET, and follows a master's redirects to the leader.

    A `connection` to reuse must have had its last answer read to the end."""
    headers = {"Content-Type": "application/json", "Accept": "application/json", **access.headers, **extra}
    method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
    for redirects in range(_MAX_REDIRECTS):
        try:
            (connection := connection or _connect(address, access)).request(method, path, content, headers)
            if (response := connection.getresponse()).status in (200, 202):
                answer, connection = Reply(address, connection, response), None
                return answer
            text = response.read(2000).decode(errors="replace").strip()
        except ssl.SSLCertVerificationError as error:
            raise Failure(
                f"the certificate of {address} is not trusted: {error.verify_message}",
                "Name its authority with --ca-file, and use the name that it was issued to.",
            ) from error
        except BROKEN as error:
            raise Unreachable(address, error, is_electing=bool(redirects)) from error
        finally:
            if connection:
                connection.close()
                connection = None
        if response.status >= 500:
            raise Unreachable(address, text or "it is not ready", is_electing=response.status == 503)
        if response.status != 307:
            raise Refused(address, response, text)
        address = urlsplit(response.getheader("Location", "")).netloc
    raise Unreachable(address, "the masters only redirect to each other", is_electing=True)


def ask(address: str, access: Access, body: object, kind: type[T], path: str = "/api/v1") -> T:
    _, connection, response = send(address, access, path, body)
    with closing(connection):
        try:
            return msgspec.json.decode(response.read(), type=kind, strict=False)
        except (*BROKEN, msgspec.DecodeError) as error:
            raise Unreachable(address, error) from error
