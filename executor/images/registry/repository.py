"""One repository of an OCI or Docker registry, or of a mirror."""

import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar
from urllib.parse import urlencode

from executor.config.images import ImageSettings
from executor.images import manifest
from executor.images.manifest import Descriptor
from executor.images.model import MAX_METADATA_BYTES, ImageError
from executor.images.reference import DOCKER_HUB, Reference
from executor.images.registry import auth, ranges
from executor.images.registry.answers import Response
from executor.images.registry.blobs import RegistryBlob
from executor.images.registry.credentials import Credentials
from executor.images.registry.retries import Transient, Unreachable, retrying
from executor.images.registry.transport import NotTls, Transport, origin_of
from executor.images.source import Blob, ImageSource, image_source
from isolators.base import log
from isolators.errors import Failure, brief

T = TypeVar("T")

_MANIFEST_TYPES = (
    *("oci.image.index.v1", "oci.image.manifest.v1"),
    *("docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"),
)
_ACCEPT = {"Accept": "".join(f"application/vnd.{name}+json, " for name in _MANIFEST_TYPES) + "*/*"}


class Repository:
    """Fetches one repository's manifests and blobs from one host.

    `manifest`, `config` and `digest` try once, so that a caller can turn to another host. `source`,
    `check_blob` and the blobs' streams wait out an outage."""

    _ACTIONS = "pull"

    def __init__(
        self,
        place: str,
        reference: Reference,
        settings: ImageSettings,
        credentials: Callable[[str], Credentials | None],
    ) -> None:
        """`place` is the reference's registry, or a mirror as the config has it."""
        self.host = re.sub(r"^https?://", "", place).rstrip("/").removesuffix("/v2")
        self._address = "registry-1.docker.io" if self.host == DOCKER_HUB else self.host
        self._scheme = "http" if place.startswith("http://") else "https"
        self.transport = Transport(settings, self.host.partition("/")[0])
        self._reference, self._settings, self._find_credentials = reference, settings, credentials
        self._connections = settings.connections_to(self.host.partition("/")[0])
        self._logging_in = threading.Lock()
        self._authorization: dict[str, str] = {}
        self._scope = f"repository:{reference.repository}:{self._ACTIONS}"
        self._challenges: auth.Challenges = {}
        self._query = ""
        self._has_answered = self._has_served = self.used_credentials = False
        self._notices: set[str] = set()

    def retrying(self, action: Callable[[], T]) -> T:
        return retrying(action, self._settings.retry_for)

    def _url(self, path: str, scheme: str | None = None) -> str:
        return (
            f"{scheme or self._scheme}://{self._address}/v2/{self._reference.repository}/{path}{self._query}"
        )

    def _send(self, method: str, path: str, headers: Mapping[str, str]) -> Response:
        headers, host = {**headers, **self._authorization}, self._address.partition("/")[0]
        try:
            response = self.transport.request(method, self._url(path), headers)
        except (NotTls, Unreachable) as error:
            # With no port named, plain HTTP is on another one than HTTPS.
            may_be_plain = isinstance(error, NotTls) or not re.search(r":\d+$", host)
            is_settled = self._has_answered or self._scheme == "http"
            if is_settled or not may_be_plain or not self.transport.allows_plain_http(host):
                raise
            response = self.transport.request(method, self._url(path, "http"), headers)
            self._scheme = "http"
        self._has_answered = True
        return response

    def _log_in(self, challenges: auth.Challenges) -> None:
        # Harbor meets an expired token with a Basic challenge, so a token service once named is remembered.
        self._challenges = challenges = self._challenges | challenges
        # Credentials come first where there are any, since registries limit anonymous pulls.
        login, scope = self._find_credentials(self.host), self._scope
        self.used_credentials |= login is not None
        try:
            self._authorization = auth.authorization(self.transport, challenges, scope, login)
        except auth.Refused:
            # A public image needs no login, so an expired login must not stand in its way.
            with suppress(auth.Refused):
                if login:
                    self._authorization = auth.authorization(self.transport, challenges, scope, None)
                    return
            raise

    def _renew(self, refused: dict[str, str], challenges: auth.Challenges) -> None:
        """Logs in again. When several connections find the token expired, only the first gets a new token."""
        if not self._logging_in.acquire(timeout=self.transport.longest_step):
            raise Transient(f"the login to {self.host} has come to a stop")
        try:
            if self._authorization is refused:
                self._log_in(challenges)
        finally:
            self._logging_in.release()

    def _authorized(self, method: str, path: str, headers: Mapping[str, str]) -> Response:
        sent, response = self._authorization, self._send(method, path, headers)
        if response.status == 401 and origin_of(response.url or "") == origin_of(self._url(path)):
            self._renew(sent, auth.challenges_of(response))
            if self._authorization:
                response.close()
                response = self._send(method, path, headers)
        if response.status == 401 and origin_of(url := response.url or "") != origin_of(self._url(path)):
            # A redirect has led to another registry, which may have a token for anyone but gets no login.
            challenges = auth.challenges_of(response)
            if token := auth.authorization(self.transport, challenges, self._scope, None):
                response.close()
                response = self.transport.request(method, url, {**headers, **token})
        return response

    def _denied(self, words: str) -> ImageError:
        given = "refused the credentials" if self.used_credentials else "wants credentials"
        return ImageError(
            f"{self.host} {given}, or has no such image ({words})",
            "Check the name. Log in with `docker login`, or give the job `registry_auth`.",
        )

    def _pass_on_notices(self, response: Response) -> None:
        """Shows each Warning header once. Registries announce there that an image or an API is going away."""
        for notice in (
            set(re.findall(r'299 - "([^"]*)"', response.headers.get("Warning", ""))) - self._notices
        ):
            self._notices.add(notice)
            log.warning("%s says: %s", self.host, brief(notice))

    def request(self, method: str, path: str, headers: Mapping[str, str]) -> Response:
        try:
            response = self._authorized(method, path, headers)
            is_new_mirror = self.host != self._reference.registry and not (self._has_served or self._query)
            if response.status in (400, 404) and is_new_mirror:
                # A mirror of several registries needs to be told which is meant.
                self._query = "?" + urlencode({"ns": self._reference.registry})
                response.close()
                response = self._authorized(method, path, headers)
        except auth.Refused as refusal:
            raise self._denied(str(refusal)) from refusal
        if response.status in (200, 206):
            self._has_served = True
            self._pass_on_notices(response)
            return response
        words = self.transport.error_text(response)
        if response.status in (401, 403):
            raise self._denied(words)
        if response.status == 404:
            raise ImageError(f"{self.host} does not have it ({words})", "Check its name and tag.")
        raise Failure(f"{self.host} answered {response.status}: {words}", "Check that it is a registry.")

    def _document(self, path: str) -> bytes:
        return self.transport.read(self.request("GET", path, _ACCEPT), MAX_METADATA_BYTES + 1)

    def _head(self, path: str) -> Response | None:
        """Sends a HEAD, and returns None for any refusal, so that the caller tries a GET.

        Some registries refuse only HEAD, and only the answer to a GET has an error's words."""
        try:
            response = self.request("HEAD", path, _ACCEPT)
        except Failure as failure:
            if isinstance(failure, Unreachable) or (isinstance(failure, Transient) and failure.retry_after):
                raise
            return None
        # This frees the connection for the next request.
        response.drain_conn()
        return response

    def manifest(self, version: str) -> bytes:
        data = self._document(f"manifests/{version}")
        return manifest.verified(data, version) if ":" in version else data

    def digest(self, version: str) -> str:
        """Returns a version's current digest. It tries HEAD first, which Docker Hub counts as no pull."""
        if (response := self._head(f"manifests/{version}")) is not None:
            with suppress(ValueError):
                digest = manifest.check_digest(response.headers.get("Docker-Content-Digest", ""))
                if ":" not in version or digest == version:
                    return digest
        return manifest.digest_of(self.manifest(version))

    def check_blob(self, digest: str) -> None:
        """Raises unless this repository lets these credentials have the blob."""

        def check() -> None:
            if self._head(path := f"blobs/{digest}") is None:
                self.request("GET", path, {}).close()

        self.retrying(check)

    def _blob(self, layer: Descriptor) -> Blob:
        path, settings = f"blobs/{layer.digest}", self._settings
        get = partial(self.request, "GET", path)
        blob = RegistryBlob(layer, get, self._url(path), self.transport, settings.retry_for)
        is_split = layer.size >= ranges.LEAST_SIZE and self._connections > 1
        in_ranges = partial(ranges.Ranges, blob, settings, self._connections) if is_split else None
        return Blob(layer.size, blob.stream, layer.digest, self.host, in_ranges)

    def config(self, digest: str) -> bytes:
        """Fetches an image's config, with one try, and checks it against its digest."""
        return manifest.verified(self._document(f"blobs/{digest}"), digest)

    def source(self, top: bytes) -> ImageSource:
        config, layers = manifest.select(top, lambda digest: self.retrying(partial(self.manifest, digest)))
        source = image_source(
            self.retrying(partial(self.config, config.digest)), list(map(self._blob, layers))
        )
        return source._replace(connections=self._connections, hang_up=self.transport.hang_up)
