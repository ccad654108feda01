"""The JSON documents that describe an image, in their OCI and Docker forms."""

import hashlib
import os
import re
import typing
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from executor import documents
from executor.images.model import MAX_LAYERS, MAX_METADATA_BYTES, ImageConfig, ImageError

T = TypeVar("T")

_MAX_INDEX_DEPTH = 4
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}


def architecture() -> str:
    return _ARCHITECTURES.get(os.uname().machine, os.uname().machine)


def check_digest(digest: str) -> str:
    """Raises ValueError for anything but a sha256 digest, because digests become file names and URLs."""
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        raise ValueError(f"{digest[:80]!r} is not a sha256 digest")
    return digest


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Platform(Struct, frozen=True):
    """The system and CPU that an image is built for."""

    architecture: str = ""
    os: str = ""
    variant: str = ""

    @property
    def is_ours(self) -> bool:
        name = self.architecture.lower()
        return self.os.lower() in ("", "linux") and _ARCHITECTURES.get(name, name) in ("", architecture())

    @property
    def rank(self) -> tuple[bool, list[int]]:
        """The sort key: a named platform is best, and then the variant that asks least of a CPU."""
        level = [int(number) for number in re.findall(r"[0-9]{1,4}", self.variant)]
        return not self.architecture, level

    def __str__(self) -> str:
        return f"{self.os or 'linux'}/{self.architecture}"


class Descriptor(Struct, frozen=True, rename="camel"):
    digest: str
    size: int = 0
    platform: Platform = Platform()
    media_type: str = ""
    artifact_type: str = ""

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
    """The id of the layer below. Only the oldest `docker save` layout has this key."""


@cache
def _fields_by_any_case(kind: Any) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name.lower(): field for field in msgspec.structs.fields(kind)}


def _as_engines_read(value: Any, kind: Any) -> Any:
    """Rewrites a document to fit `kind` as leniently as container engines read it.

    They are written in Go, where a key may have any case and a null is as good as no key. Docker also takes
    one word where a list of words is wanted."""
    kind = documents.options_of(kind)[0]
    if documents.is_table(kind) and isinstance(value, dict):
        fields = _fields_by_any_case(kind)
        known = ((fields.get(key.lower()), item) for key, item in value.items() if item is not None)
        return {field.encode_name: _as_engines_read(item, field.type) for field, item in known if field}
    if typing.get_origin(kind) is list and isinstance(value, list):
        [inner] = typing.get_args(kind)
        return [_as_engines_read(item, inner) for item in value] if documents.is_table(inner) else value
    return [value] if kind == list[str] and isinstance(value, str) else value


def decode(data: bytes, kind: type[T], what: str) -> T:
    if len(data) > MAX_METADATA_BYTES:
        raise ImageError(f"{what} is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")
    try:
        document = msgspec.json.decode(data.decode(errors="replace"))
        return msgspec.convert(_as_engines_read(document, kind), kind)
    except (ValueError, RecursionError) as error:
        raise ImageError(f"{what} is malformed: {error}") from error


def verified(data: bytes, digest: str) -> bytes:
    """Returns the data if it has this digest. Data over the size limit is left for `decode` to refuse."""
    if len(data) <= MAX_METADATA_BYTES and digest_of(data) != digest:
        raise ImageError(f"the blob {digest} does not match its digest")
    return data


def check_layer_count(count: int) -> None:
    if count > MAX_LAYERS:
        raise ImageError(f"the image has more than the limit of {MAX_LAYERS} layers", "Squash some of them.")


def best_for_this_host(entries: Sequence[Descriptor]) -> list[Descriptor]:
    """Returns the entries of an index that suit this host best, leaving out signatures and the like."""
    ours = [entry for entry in entries if entry.platform.is_ours and not _is_artifact(entry.artifact_type)]
    best = min((entry.platform.rank for entry in ours), default=None)
    return [entry for entry in ours if entry.platform.rank == best]


def not_for_this_host(platforms: Iterable[Platform]) -> ImageError:
    offered = ", ".join(sorted(set(map(str, platforms)))[:12])
    return ImageError(f"the image is for {offered}", f"Use one for linux/{architecture()}.")


def _is_artifact(media_type: str) -> bool:
    return media_type.startswith("application/") and not re.search("image|octet-stream|/json$", media_type)


def select(top: bytes, fetch: Callable[[str], bytes]) -> tuple[Descriptor, list[Descriptor]]:
    """Follows indexes down to this host's manifest, and returns its config and layers."""
    manifest = decode(top, Manifest, "the manifest")
    for _ in range(_MAX_INDEX_DEPTH):
        if manifest.config:
            if _is_artifact(kind := manifest.config.media_type):
                raise ImageError(
                    f"it is not an image, but an artifact of type {kind[:100]}", "Check the name."
                )
            check_layer_count(len(manifest.layers or ()))
            return manifest.config, manifest.layers or []
        if not manifest.manifests:
            raise ImageError("the manifest names no image, or is of Docker's retired schema 1")
        if not (ours := best_for_this_host(manifest.manifests)):
            raise not_for_this_host(entry.platform for entry in manifest.manifests)
        manifest = decode(verified(fetch(ours[0].digest), ours[0].digest), Manifest, "the manifest")
    raise ImageError(f"the image's indexes nest deeper than {_MAX_INDEX_DEPTH} levels")
