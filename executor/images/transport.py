"""HTTP for registries: TLS, proxies, redirects and retries."""

import glob
import http.client
import ipaddress
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import tenacity

from executor import __version__
from executor.images.settings import ImageSettings, RegistrySettings
from isolators import log
from isolators.errors import Failure, describe_os_error

T = TypeVar("T")
Response = http.client.HTTPResponse

_ATTEMPTS = 5
_MAX_REDIRECTS = 10
_LONGEST_RETRY_AFTER = 300.0
_REDIRECTS = (301, 302, 303, 307, 308)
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


class Transport:
    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._openers: dict[tuple[str, str], urllib.request.OpenerDirector] = {}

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

    def _opener(self, scheme: str, host: str) -> urllib.request.OpenerDirector:
        """It has no handler for redirects, errors or other schemes, so each of those is decided here."""
        if (scheme, host) not in self._openers:
            proxy = self._settings.proxy
            proxies = {scheme: proxy} if proxy else {} if is_loopback(host) else urllib.request.getproxies()
            self._openers[scheme, host] = opener = urllib.request.OpenerDirector()
            opener.add_handler(urllib.request.ProxyHandler(proxies))
            opener.add_handler(urllib.request.HTTPHandler())
            if scheme == "https":
                opener.add_handler(urllib.request.HTTPSHandler(context=self._tls(host)))
        return self._openers[scheme, host]

    def _once(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        scheme, host = urlsplit(url)[:2]
        remedy = f'To allow it, set plain_http = true under [images.registries."{host}"] in the config.'
        if scheme != "https" and not (scheme == "http" and self.allows_plain_http(host)):
            raise Failure(f"the registry leads to {scheme}://{host}, which is not HTTPS", remedy)
        request = urllib.request.Request(
            url, body, {"User-Agent": f"gpuexec/{__version__}", **headers}, method=method
        )
        try:
            response = self._opener(scheme, host).open(request, timeout=self._settings.timeout)
        except (OSError, http.client.HTTPException) as error:
            reason = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(reason, ssl.SSLCertVerificationError):
                raise Failure(
                    f"the certificate of {host} is not trusted: {reason.verify_message}",
                    f'For a private CA, set ca_file under [images.registries."{host}"] in the config.',
                ) from error
            if isinstance(reason, ssl.SSLError) and reason.reason in _NOT_TLS:
                raise NotTls(f"{host} does not speak HTTPS", remedy) from error
            raise Transient(f"cannot reach {host}: {getattr(reason, 'strerror', None) or reason}") from error
        assert isinstance(response, Response)
        if response.status in _PASSING:
            response.close()
            problem = f"{host} answered {response.status} {response.reason}"
            if (
                pause := _retry_after(response.headers.get("Retry-After", ""))
            ) and pause > _LONGEST_RETRY_AFTER:
                raise Failure(
                    f"{problem}, and asks for a pause of {pause:.0f} s", "Try again then, or use a mirror."
                )
            raise Transient(problem, pause)
        return response

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        try:
            origin = urlsplit(url)[:2]
            for _ in range(_MAX_REDIRECTS):
                response = self._once(method, url, headers, body)
                if response.status not in _REDIRECTS or body is not None:
                    return response
                response.close()
                url = urljoin(url, response.headers.get("Location", ""))
                if urlsplit(url)[:2] != origin:
                    headers = {name: value for name, value in headers.items() if name != "Authorization"}
        except ValueError as error:
            raise Failure(
                f"the registry gave a bad address or header: {error}", "Tell its operator."
            ) from error
        raise Failure(f"{origin[1]} redirects more than {_MAX_REDIRECTS} times", "Tell its operator.")


def read_up_to(response: Response, limit: int) -> bytes:
    with response:
        try:
            data = response.read(limit)
        except (OSError, http.client.HTTPException) as error:
            raise Transient(f"the answer broke off: {error}") from error
        if len(data) < limit and response.length:
            raise Transient("the answer broke off")
        return data
