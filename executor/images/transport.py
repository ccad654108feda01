"""HTTP for registries: TLS, proxies, redirects and retries."""

import glob
import ipaddress
import os
import ssl
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import tenacity
import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ResponseError

from executor import __version__
from executor.config.images import ImageSettings, RegistrySettings
from isolators.base import log
from isolators.errors import Failure, describe_os_error

T = TypeVar("T")
Response = urllib3.BaseHTTPResponse

_ATTEMPTS = 5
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
_PASSING = (408, 429, 500, 502, 503, 504)
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")


class Transient(Failure):
    def __init__(self, problem: str, retry_after: float | None = None) -> None:
        super().__init__(problem, "Check the registry and the network, and try again.")
        self.retry_after = retry_after


class NotTls(Failure):
    pass


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, Transient)
    pause = error.retry_after or tenacity.wait_exponential_jitter(0.2, 10, jitter=0.2)(state)
    log.at(log.WARNING if pause > 5 else log.INFO, "%s; trying again in %.1f s", error.problem, pause)
    return pause


def retrying(action: Callable[[], T]) -> T:
    retry = tenacity.retry_if_exception_type(Transient)
    return tenacity.Retrying(
        retry=retry, wait=_pause, stop=tenacity.stop_after_attempt(_ATTEMPTS), reraise=True
    )(action)


def _retry_after(value: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return max(
            0.0, float(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
        )
    return None


def is_loopback(host: str) -> bool:
    name = urlsplit(f"//{host}").hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def _plain_http_remedy(host: str) -> str:
    return f'To allow it, set plain_http = true under [images.registries."{host}"] in the config.'


def _failure(error: BaseException, host: str) -> Failure:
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
    return Transient(f"cannot reach {host}: {getattr(error, 'strerror', None) or error}")


class _Connections(urllib3.PoolManager):
    """The connections to one host. urllib3 follows a redirect by calling `urlopen` again, and that call is
    handed to the next host's, which may have another CA or proxy, or be refused."""

    of_url: Callable[[str], "_Connections"]

    def urlopen(self, method: str, url: str, redirect: bool = True, **options: Any) -> Response:  # type: ignore[override]
        if (right := self.of_url(url)) is not self:
            return right.urlopen(method, url, redirect, **options)
        try:
            response = super().urlopen(method, url, redirect, **options)
        except (HTTPError, OSError) as error:
            if isinstance(error, ValueError):
                raise
            raise _failure(error, urlsplit(url).netloc) from error
        # urllib3 notes only the path, and a caller needs to know who answered in the end.
        if (response.url or "/").startswith("/"):
            response.url = url
        return response


class _ProxiedConnections(_Connections, urllib3.ProxyManager):
    pass


class Transport:
    """Sends requests as the operator's config says for each host."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._connections: dict[tuple[int, str, str], _Connections] = {}

    def _of(self, host: str) -> RegistrySettings:
        return self._settings.registries.get(host, RegistrySettings())

    def allows_plain_http(self, host: str) -> bool:
        return is_loopback(host) or self._of(host).plain_http

    def _tls(self, host: str) -> ssl.SSLContext:
        context = ssl.create_default_context()
        for path in filter(
            None, (self._of(host).ca_file, *glob.glob(f"/etc/docker/certs.d/{glob.escape(host)}/*.crt"))
        ):
            try:
                context.load_verify_locations(path)
            except OSError as error:
                raise Failure(
                    f"cannot load {path}: {describe_os_error(error)}", "It must be a PEM file."
                ) from error
        return context

    def _proxy(self, scheme: str, host: str) -> str | None:
        inherited = None if is_loopback(host) else urllib.request.getproxies().get(scheme)
        return None if urllib.request.proxy_bypass(host) else self._settings.proxy or inherited

    def _new_connections(self, scheme: str, host: str) -> _Connections:
        options: dict[str, Any] = {"ssl_context": self._tls(host)} if scheme == "https" else {}
        if not (proxy := self._proxy(scheme, host)):
            return _Connections(**options)
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return _ProxiedConnections(address._replace(auth=None).url, proxy_headers=login, **options)

    def _connections_of(self, url: str) -> _Connections:
        scheme, host = urlsplit(url)[:2]
        if scheme != "https" and not (scheme == "http" and self.allows_plain_http(host)):
            problem = f"the registry leads to {scheme}://{host}, which is not HTTPS"
            raise Failure(problem, _plain_http_remedy(host))
        # Each layer is fetched by a fork, which must not use its parent's sockets.
        if (key := (os.getpid(), scheme, host)) not in self._connections:
            self._connections[key] = self._new_connections(scheme, host)
            self._connections[key].of_url = self._connections_of
        return self._connections[key]

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """Returns the answer with its body unread. A request with a body, which holds a secret, is not
        redirected."""
        try:
            response = self._connections_of(url).urlopen(
                method,
                url,
                redirect=body is None,
                body=body,
                headers={"User-Agent": f"gpuexec/{__version__}", **headers},
                retries=_ONLY_REDIRECTS,
                timeout=float(self._settings.timeout),
                preload_content=False,
                decode_content=False,
            )
        except ValueError as error:
            raise Failure(
                f"the registry gave a bad address or header: {error}", "Tell its operator."
            ) from error
        if response.status in _PASSING:
            response.close()
            problem = f"{urlsplit(response.url or url).netloc} answered {response.status} {response.reason}"
            if (
                pause := _retry_after(response.headers.get("Retry-After", ""))
            ) and pause > _LONGEST_RETRY_AFTER:
                raise Failure(
                    f"{problem}, and asks for a pause of {pause:.0f} s", "Try again then, or use a mirror."
                )
            raise Transient(problem, pause)
        return response


def read_up_to(response: Response, limit: int) -> bytes:
    with response:
        try:
            data = response.read(limit)
            # Only a further read shows whether a short answer is whole.
            return data + response.read(limit - len(data)) if len(data) < limit else data
        except (HTTPError, OSError) as error:
            raise Transient(f"the answer broke off: {error}") from error
