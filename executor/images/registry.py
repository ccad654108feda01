"""One repository of an OCI or Docker registry."""

import base64
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from urllib.parse import urlencode, urlsplit

import msgspec
from urllib3.exceptions import HTTPError

from executor.images import manifest
from executor.images.credentials import Credentials
from executor.images.model import MAX_METADATA_BYTES, ImageError
from executor.images.reference import DOCKER_HUB
from executor.images.source import Blob, ImageSource, image_source
from executor.images.transport import NotTls, Response, Transient, Transport, read_up_to, retrying
from isolators.errors import Failure

_ACCEPT = ", ".join(
    f"application/vnd.{name}+json"
    for name in (
        *("oci.image.index.v1", "oci.image.manifest.v1"),
        *("docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"),
    )
)
_SMALL = 1 << 16


class _Token(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class _Detail(msgspec.Struct):
    message: str = ""


class _Errors(msgspec.Struct):
    errors: list[_Detail]


def _said(response: Response) -> str:
    with suppress(Failure, ValueError, IndexError):
        return msgspec.json.decode(read_up_to(response, _SMALL), type=_Errors).errors[0].message[:200]
    return response.reason or ""


def _basic(credentials: Credentials) -> str:
    return "Basic " + base64.b64encode(f"{credentials.username}:{credentials.password}".encode()).decode()


class Repository:
    def __init__(
        self, transport: Transport, host: str, name: str, credentials: Callable[[str], Credentials | None]
    ) -> None:
        self._transport, self._name, self._find_credentials = transport, name, credentials
        self.host = re.sub(r"^https?://", "", host).rstrip("/")
        self._address = "registry-1.docker.io" if self.host == DOCKER_HUB else self.host
        self._scheme = "http" if host.startswith("http://") else "https"
        self._authorization: dict[str, str] = {}
        self.used_credentials = False

    def _token(self, challenge: str, credentials: Credentials | None) -> str | None:
        fields = {key.lower(): value for key, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        realm, query = fields.get("realm", ""), {"service": fields.get("service", "")}
        query["scope"] = f"repository:{self._name}:pull"
        if credentials and credentials.identity_token:
            query |= {
                "grant_type": "refresh_token",
                "refresh_token": credentials.identity_token,
                "client_id": "gpuexec",
            }
            form = {"Content-Type": "application/x-www-form-urlencoded"}
            response = self._transport.request("POST", realm, form, urlencode(query).encode())
        else:
            url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}"
            response = self._transport.request(
                "GET", url, {"Authorization": _basic(credentials)} if credentials else {}
            )
        data = read_up_to(response, _SMALL)
        with suppress(ValueError):
            token = msgspec.json.decode(data, type=_Token)
            if response.status == 200 and re.fullmatch(r"[!-~]+", value := token.token or token.access_token):
                return f"Bearer {value}"
        return None

    def _authorize(self, challenge: str, *, anonymously: bool) -> bool:
        credentials = None if anonymously else self._find_credentials(self.host)
        if credentials is None and not anonymously:
            return False
        self.used_credentials |= credentials is not None
        if challenge.lower().startswith("bearer"):
            value = self._token(challenge, credentials)
        else:
            value = _basic(credentials) if credentials else None
        self._authorization = {"Authorization": value} if value else {}
        return bool(value)

    def _send(self, method: str, path: str, headers: Mapping[str, str]) -> Response:
        url = f"{self._scheme}://{self._address}/v2/{self._name}/{path}"
        try:
            return self._transport.request(method, url, {**headers, **self._authorization})
        except NotTls:
            if self._scheme == "http" or not self._transport.allows_plain_http(self._address):
                raise
        self._scheme = "http"
        return self._send(method, path, headers)

    def request(self, method: str, path: str, headers: Mapping[str, str]) -> Response:
        response = self._send(method, path, headers)
        challenge = response.headers.get("WWW-Authenticate", "")
        # A challenge from where a redirect led is not the registry's, and gets no credentials.
        is_challenged = response.status == 401 and urlsplit(response.url or "").netloc == self._address
        # Credentials come first where there are any, since registries limit anonymous pulls.
        if is_challenged and any(self._authorize(challenge, anonymously=choice) for choice in (False, True)):
            response.close()
            response = self._send(method, path, headers)
        if response.status in (200, 206):
            return response
        said = _said(response)
        if response.status in (401, 403):
            given = "refused the credentials" if self.used_credentials else "wants credentials"
            raise ImageError(
                f"{self.host} {given}, or has no such image ({said})",
                "Check the name. Log in with `docker login`, or give the job `registry_auth`.",
            )
        if response.status == 404:
            raise ImageError(f"{self.host} does not have it ({said})", "Check its name and tag.")
        raise Failure(f"{self.host} answered {response.status}: {said}", "Check that it is a registry.")

    def _document(self, path: str) -> bytes:
        return retrying(
            lambda: read_up_to(self.request("GET", path, {"Accept": _ACCEPT}), MAX_METADATA_BYTES + 1)
        )

    def manifest(self, version: str) -> bytes:
        data = self._document(f"manifests/{version}")
        return manifest.verified(data, version) if ":" in version else data

    def check_blob(self, digest: str) -> None:
        """Shows that this repository, with these credentials, may have the blob."""
        retrying(lambda: self.request("HEAD", f"blobs/{digest}", {})).close()

    def source(self, top: bytes) -> ImageSource:
        config, layers = manifest.select(top, self.manifest)
        blobs = [
            Blob(layer.size, partial(_Download, self, layer), layer.digest, self.host) for layer in layers
        ]
        return image_source(manifest.verified(self._document(f"blobs/{config.digest}"), config.digest), blobs)


class _Download:
    """A blob as one stream, which resumes where a connection broke."""

    def __init__(self, repository: Repository, blob: manifest.Descriptor) -> None:
        self._repository, self._blob = repository, blob
        self._response: Response | None = None
        self._position = self._to_skip = 0

    def read(self, size: int, /) -> bytes:
        # The manifest's size bounds what a hostile registry can send.
        size = min(size, self._blob.size - self._position)
        return retrying(partial(self._read, size)) if size > 0 else b""

    def _read(self, size: int) -> bytes:
        if self._response is None:
            resume = {"Range": f"bytes={self._position}-"} if self._position else {}
            self._response = self._repository.request("GET", f"blobs/{self._blob.digest}", resume)
            self._to_skip = self._position if self._response.status == 200 else 0
        try:
            while self._to_skip and (skipped := self._response.read(min(self._to_skip, size))):
                self._to_skip -= len(skipped)
            if data := self._response.read(size):
                self._position += len(data)
                return data
            reason = "the connection was closed"
        except (HTTPError, OSError) as error:
            reason = str(error)
        self._response.close()
        self._response = None
        raise Transient(
            f"the download of {self._blob.digest[7:19]} broke off at byte {self._position}: {reason}"
        )
