"""Puts one layer in a registry as an image, so that agents can pull and keep it like any other."""

import gzip
import hashlib
import io
from functools import partial
from urllib.parse import urlencode, urljoin

import msgspec

from executor.config.images import ImageSettings
from executor.images.manifest import digest_of
from executor.images.reference import Reference
from executor.images.registry import auth
from executor.images.registry.answers import Response
from executor.images.registry.credentials import host_login
from executor.images.registry.repository import Repository
from executor.images.registry.transport import origin_of
from isolators.errors import Failure

_MEDIA = "application/vnd.oci.image"


class _Writable(Repository):
    """A repository that is pushed to, as the OCI distribution spec says: POST, and then one PUT."""

    _ACTIONS = "pull,push"

    def _checked(self, response: Response) -> Response:
        if response.status in (201, 202):
            response.drain_conn()
            return response
        raise Failure(
            f"{self.host} answered {response.status}: {self.transport.error_text(response)}",
            "Log in with `docker login`, as a user who may push there.",
        )

    def _put(self, url: str, kind: str, body: bytes) -> None:
        def send() -> Response:
            login = self._authorization if is_own else {}
            return self.transport.request("PUT", url, {"Content-Type": kind, **login}, body)

        is_own = origin_of(url) == origin_of(self._url(""))
        if (response := send()).status == 401 and is_own:
            self._log_in(auth.challenges_of(response))
            response.close()
            response = send()
        self._checked(response)

    def has(self, path: str) -> bool:
        return self._head(path) is not None

    def put_blob(self, data: bytes) -> None:
        if not self.has(f"blobs/{(digest := digest_of(data))}"):
            answer = self._checked(self._authorized("POST", "blobs/uploads/", {}))
            url = urljoin(self._url("blobs/uploads/"), answer.headers.get("Location", ""))
            url += ("&" if "?" in url else "?") + urlencode({"digest": digest})
            self._put(url, "application/octet-stream", data)

    def put_manifest(self, tag: str, data: bytes) -> None:
        self._put(self._url(f"manifests/{tag}"), f"{_MEDIA}.manifest.v1+json", data)


def _descriptor(kind: str, data: bytes) -> dict[str, object]:
    return {"mediaType": f"{_MEDIA}.{kind}", "digest": digest_of(data), "size": len(data)}


def push_layer(name: str, layer: bytes, settings: ImageSettings) -> str:
    """Pushes a tar.gz as an image, unless the registry has it. Returns the image's reference, by digest."""
    reference = Reference.parse(name)
    diff_id = hashlib.file_digest(gzip.GzipFile(fileobj=io.BytesIO(layer)), "sha256").hexdigest()
    # With no architecture, the image suits every agent.
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{diff_id}"]}
    config = msgspec.json.encode({"os": "linux", "architecture": "", "rootfs": rootfs})
    manifest = msgspec.json.encode(
        {
            "schemaVersion": 2,
            "mediaType": f"{_MEDIA}.manifest.v1+json",
            "config": _descriptor("config.v1+json", config),
            "layers": [_descriptor("layer.v1.tar+gzip", layer)],
        }
    )
    digest = digest_of(manifest)
    target = _Writable(
        reference.registry, reference, settings, lambda host: host_login(host, reference.repository)
    )
    try:
        if not target.retrying(partial(target.has, f"manifests/{digest}")):
            for blob in (config, layer):
                target.retrying(partial(target.put_blob, blob))
            # A registry may collect an image that has no tag.
            target.retrying(partial(target.put_manifest, f"code-{digest[7:39]}", manifest))
    except auth.Refused as refusal:
        raise Failure(f"{target.host} refuses: {refusal}", "Log in with `docker login`.") from refusal
    return f"{reference.name}@{digest}"
