"""The JSON documents that describe an image, in their OCI and Docker forms."""

import hashlib
import os
import re
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Struct

from executor.images.model import MAX_LAYERS, MAX_METADATA_BYTES, ImageConfig, ImageError

T = TypeVar("T")

_MAX_INDEX_DEPTH = 4
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def architecture() -> str:
    return _ARCHITECTURES.get(os.uname().machine, os.uname().machine)


def check_digest(digest: str) -> str:
    """Digests become file names and URLs, so nothing else may pass for one."""
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        raise ValueError(f"{digest[:80]!r} is not a sha256 digest")
    return digest


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Platform(Struct, frozen=True):
    architecture: str = ""
    os: str = ""

    @property
    def is_ours(self) -> bool:
        return self.os in ("", "linux") and self.architecture in ("", architecture())

    def __str__(self) -> str:
        return f"{self.os or 'linux'}/{self.architecture}"


class Descriptor(Struct, frozen=True):
    digest: str
    size: int = 0
    platform: Platform = Platform()

    def __post_init__(self) -> None:
        check_digest(self.digest)


class Manifest(Struct, frozen=True):
    """An image manifest, or an index of them."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class _RootFs(Struct, frozen=True):
    diff_ids: list[str] | None = None

    def __post_init__(self) -> None:
        for digest in self.diff_ids or ():
            check_digest(digest)


class ConfigFile(Platform, frozen=True):
    config: ImageConfig | None = None
    rootfs: _RootFs = _RootFs()
    parent: str | None = None
    """Only in the oldest `docker save` layout."""


def decode(data: bytes, kind: type[T], what: str) -> T:
    if len(data) > MAX_METADATA_BYTES:
        raise ImageError(f"{what} is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise ImageError(f"{what} is malformed: {error}") from error


def verified(data: bytes, digest: str) -> bytes:
    if len(data) <= MAX_METADATA_BYTES and digest_of(data) != digest:
        raise ImageError(f"the blob {digest} does not match its digest")
    return data


def check_layer_count(count: int) -> None:
    if count > MAX_LAYERS:
        raise ImageError(f"the image has more than the limit of {MAX_LAYERS} layers", "Squash some of them.")


def select(top: bytes, fetch: Callable[[str], bytes]) -> tuple[Descriptor, list[Descriptor]]:
    """Follows indexes down to this host's manifest, and returns its config and layers."""
    manifest = decode(top, Manifest, "the manifest")
    for _ in range(_MAX_INDEX_DEPTH):
        if manifest.config:
            check_layer_count(len(manifest.layers or ()))
            return manifest.config, manifest.layers or []
        if not manifest.manifests:
            raise ImageError("the manifest names no image, or is of Docker's retired schema 1")
        if not (ours := [entry for entry in manifest.manifests if entry.platform.is_ours]):
            offered = ", ".join(sorted({str(entry.platform) for entry in manifest.manifests})[:12])
            raise ImageError(f"the image is for {offered}", f"Use one for linux/{architecture()}.")
        manifest = decode(verified(fetch(ours[0].digest), ours[0].digest), Manifest, "the manifest")
    raise ImageError(f"the image's indexes nest deeper than {_MAX_INDEX_DEPTH} levels")
