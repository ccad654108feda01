"""HTTP for registries: each host's TLS and proxy, and which faults may pass."""

import ipaddress
import os
import re
import socket
import ssl
import threading
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ProxyError, ResponseError

from executor import __version__
from executor.config.images import ImageSettings
from executor.images.registry import answers, tls
from executor.images.registry.answers import Response
from executor.images.registry.deadline import deadline
from executor.images.registry.retries import Transient, Unreachable
from isolators.errors import Failure

_TIMEOUTS_IN_A_STEP = 5
_MAX_REDIRECTS = 10
_LONGEST_RETRY_AFTER = 300.0
# urllib3 only follows redirects. `retrying` repeats whole steps, since an answer's body can fail too.
_ONLY_REDIRECTS = urllib3.Retry(
    total=None,
    connect=0,
    read=0,
    other=0,
    redirect=_MAX_REDIRECTS,
    respect_retry_after_header=False,
    remove_headers_on_redirect=("Authorization", "Host"),
)
# A socket's time limit is for the whole of one write, so a body goes in pieces. The kernel must not take in
# much more than it has sent, or a slow upload's last megabytes would count as waiting for the answer.
_PIECE = 1 << 16
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _PIECE),
]
_PASSING = {408, 429, *range(500, 600)} - {501, 505}
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")
_REFUSED_TLS = "ALERT.*(CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE)"


class NotTls(Failure):
    """The host answered, but not in TLS."""


def origin_of(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def is_loopback(host: str) -> bool:
    name = urlsplit(f"//{host}").hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def _is_exempt_from_proxy(host: str) -> bool:
    """Says whether no_proxy covers a host. As in other engines, it may list networks, such as 10.0.0.0/8."""
    for entry in urllib.request.getproxies().get("no", "").split(","):
        with suppress(ValueError):
            network = ipaddress.ip_network(entry.strip(), strict=False)
            if ipaddress.ip_address(urlsplit(f"//{host}").hostname or "") in network:
                return True
    return bool(urllib.request.proxy_bypass(host))


def _plain_http_remedy(host: str) -> str:
    return f'To allow it, set plain_http = true under [images.registries."{host}"] in the config.'


def _split_proxy(proxy: str) -> tuple[str, str | None]:
    """Returns a proxy's address and its login. No error repeats the login."""
    scheme, _, rest = proxy.partition("://") if "://" in proxy else ("http", "", proxy)
    login, _, place = rest.rpartition("@")
    if re.search("[/?#]", login):
        raise Failure(
            "the proxy's login has a /, ? or #, which ends the host's name in an address",
            "In images.proxy or https_proxy, write those as %2F, %3F and %23, and an @ in it as %40.",
        )
    try:
        return urllib3.util.parse_url(f"{scheme}://{place}").url, unquote(login) or None
    except ValueError:
        remedy = "Write images.proxy or https_proxy as http://[USER:PASSWORD@]HOST:PORT."
        raise Failure("the proxy's address is malformed", remedy) from None


def _in_pieces(body: bytes, on_progress: Callable[[], object]) -> Iterator[bytes]:
    for start in range(0, len(body), _PIECE):
        yield body[start : start + _PIECE]
        on_progress()


def _failure(error: BaseException, host: str, proxy: str | None = None) -> Failure:
    """Explains why a request to `host` has failed. `proxy` is the host and port that it went through."""
    is_the_proxys = isinstance(error, MaxRetryError) and isinstance(error.reason, ProxyError)
    if isinstance(error, MaxRetryError) and isinstance(error.reason, ResponseError):
        return Failure(f"{host} redirects more than {_MAX_REDIRECTS} times", "Tell its operator.")
    # urllib3 wraps the system's own error, sometimes twice.
    while isinstance(error, HTTPError) and (inner := error.__cause__ or error.__context__):
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return Failure(
            f"the certificate of {host} is not trusted: {error.verify_message}",
            f'For a private CA, set ca_file under [images.registries."{host}"] in the config.',
        )
    if isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
        return NotTls(f"{host} does not speak HTTPS", _plain_http_remedy(host))
    if isinstance(error, ssl.SSLError) and re.search(_REFUSED_TLS, error.reason or ""):
        return Failure(
            f"{host} refuses the connection ({error.reason})",
            f"If it wants a client certificate, put NAME.cert and NAME.key in /etc/docker/certs.d/{host}.",
        )
    whom = f"the proxy {proxy}, on the way to {host}" if is_the_proxys else host
    problem = f"cannot reach {whom}: {getattr(error, 'strerror', None) or error}"
    if isinstance(error, ssl.SSLEOFError):
        # With TLS 1.3 a server's refusal can be lost as it hangs up.
        problem = f"{host} hung up, as it would if it were down or wanted a client certificate"
    if re.match("Tunnel connection failed: 40[37]", str(error)):
        return Failure(problem, "The proxy refuses. Check images.proxy or https_proxy, and its login.")
    is_unknown = isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME
    is_not_running = isinstance(error, ConnectionRefusedError) and is_loopback(host)
    return Unreachable(problem, is_doubtful=is_unknown or is_not_running)


class _Connections(urllib3.PoolManager):
    """The connections to one host.

    urllib3 follows a redirect by calling `urlopen` again. That call is handed to the next host's connections,
    since that host may have another CA or proxy, or be refused."""

    of_url: Callable[[str], "_Connections"]

    def urlopen(self, method: str, url: str, redirect: bool = True, **options: Any) -> Response:  # type: ignore[override]
        if (right := self.of_url(url)) is not self:
            return right.urlopen(method, url, redirect, **options)
        try:
            response = super().urlopen(method, url, redirect, **options)
        except (HTTPError, OSError) as error:
            if isinstance(error, ValueError):
                raise
            raise _failure(error, urlsplit(url).netloc, self.proxy and self.proxy.netloc) from error
        # urllib3 notes only the path, and a caller needs to know who answered in the end.
        if (response.url or "/").startswith("/"):
            response.url = url
        return response


class _ProxiedConnections(_Connections, urllib3.ProxyManager):
    pass


class Transport:
    """Sends the requests of a pull from one registry.

    What the config allows that registry also holds for the token service and the storage that it leads to."""

    def __init__(self, settings: ImageSettings, registry: str) -> None:
        self._settings, self._registry = settings, registry
        self._connections: dict[tuple[int, int], dict[tuple[str, str], _Connections]] = {}
        self._tls_of = cache(lambda host: tls.context_for((registry, host), settings))
        self.longest_step = _TIMEOUTS_IN_A_STEP * settings.timeout
        """The time limit of a request, or of one piece of a transfer, even if bytes trickle in."""
        self.is_known_to_exist = False

    def allows_plain_http(self, host: str) -> bool:
        own = (self._settings.registries.get(name) for name in (host, self._registry))
        return is_loopback(host) or any(settings.plain_http for settings in own if settings)

    def _proxy(self, scheme: str, host: str) -> str | None:
        inherited = None if is_loopback(host) else urllib.request.getproxies().get(scheme)
        return None if _is_exempt_from_proxy(host) else self._settings.proxy or inherited

    def _new_connections(self, scheme: str, host: str) -> _Connections:
        options: dict[str, Any] = {"socket_options": _SOCKET_OPTIONS}
        if scheme == "https":
            options["ssl_context"] = self._tls_of(host)
        if not (proxy := self._proxy(scheme, host)):
            return _Connections(**options)
        address, login = _split_proxy(proxy)
        headers = urllib3.make_headers(proxy_basic_auth=login)
        return _ProxiedConnections(address, proxy_headers=headers, **options)

    def _own_connections(self) -> dict[tuple[str, str], _Connections]:
        """Returns the calling thread's connections, by scheme and host.

        Each layer is fetched by a fork, which must not use its parent's sockets, and each of its ranges by a
        thread that has one connection to a host."""
        return self._connections.setdefault((os.getpid(), threading.get_ident()), {})

    def hang_up(self) -> None:
        """Closes the calling thread's idle connections."""
        for connections in self._own_connections().values():
            for key in connections.pools.keys():  # noqa: SIM118
                connections.pools.pop(key).close()

    def _connections_of(self, url: str) -> _Connections:
        scheme, host = urlsplit(url)[:2]
        if scheme != "https" and not (scheme == "http" and self.allows_plain_http(host)):
            problem = f"the registry leads to {scheme}://{host}, which is not HTTPS"
            raise Failure(problem, _plain_http_remedy(host))
        if (key := (scheme, host)) not in (own := self._own_connections()):
            own[key] = self._new_connections(scheme, host)
            own[key].of_url = self._connections_of
        return own[key]

    def _send(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        length = {} if body is None else {"Content-Length": str(len(body))}
        try:
            with deadline(self.longest_step) as renew:
                return self._connections_of(url).urlopen(
                    method,
                    url,
                    redirect=body is None,
                    body=None if body is None else _in_pieces(body, renew),
                    headers={"User-Agent": f"gpuexec/{__version__}", **length, **headers},
                    retries=_ONLY_REDIRECTS,
                    timeout=float(self._settings.timeout),
                    preload_content=False,
                    decode_content=False,
                )
        except TimeoutError as error:
            raise _failure(error, urlsplit(url).netloc) from error
        except Unreachable as fault:
            fault.is_doubtful &= not self.is_known_to_exist
            raise
        except ValueError as error:
            raise Failure(
                f"the registry gave a bad address or header: {error}", "Tell its operator."
            ) from error

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """Sends a request, and returns the answer with its body unread.

        A request with a body is not redirected, because the body may hold a secret."""
        response = self._send(method, url, headers, body)
        self.is_known_to_exist = True
        if response.status not in _PASSING:
            return response
        problem = (
            f"{urlsplit(response.url or url).netloc} answered {response.status}: {self.error_text(response)}"
        )
        if (pause := answers.retry_after(response)) and pause > _LONGEST_RETRY_AFTER:
            raise Failure(
                f"{problem.rstrip('.')}, and asks for a pause of {pause:.0f} s",
                "Try again then, or use a mirror.",
            )
        raise Transient(problem, pause, is_doubtful=response.status == 429 and not pause)

    def read(self, response: Response, limit: int) -> bytes:
        return answers.read_up_to(response, limit, self.longest_step)

    def error_text(self, response: Response) -> str:
        return answers.error_text(response, self._settings.timeout)
