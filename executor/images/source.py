"""What the store needs of any place that an image comes from."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from executor.images import manifest
from executor.images.model import ImageConfig, ImageError


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class InRanges(Readable, Protocol):
    """A blob that comes over several connections."""

    were_served: bool

    def close(self) -> None: ...


OpenRanges = Callable[[Callable[[], int]], InRanges]
"""Opens a blob in ranges. Its argument is a function that says how many connections the blob may have now."""


class LayerSource(NamedTuple):
    """One layer that is yet to be stored: its digest, and how to read it."""

    diff_id: str
    """The digest of the uncompressed tar, which names the layer in the store."""
    size: int
    open: Callable[[], Readable]
    """Opens the layer's blob. It is called in the child that unpacks the layer."""
    blob_digest: str | None = None
    origin: str | None = None
    """The registry that serves the layer, or None for a local image."""
    open_ranges: OpenRanges | None = None
    """Opens the blob over several connections. It is None unless the layer is large enough to be split."""
    needs_listing: bool = False
    """Whether a stored copy will not do unless the store also knows which folders the layer implies."""

    @property
    def provenance(self) -> str | None:
        return f"{self.origin}/{self.blob_digest}" if self.origin else None


class ImageSource(NamedTuple):
    """An image that is yet to be stored: its id, its config, and how to read each layer."""

    id: str
    config: ImageConfig
    layers: list[LayerSource]
    connections: int | None = None
    """The most connections that all the image's layers together may have open."""
    hang_up: Callable[[], None] = lambda: None
    """Closes the connection that the image's manifest came on."""


class Blob(NamedTuple):
    size: int
    open: Callable[[], Readable]
    digest: str | None = None
    origin: str | None = None
    open_ranges: OpenRanges | None = None


def image_source(config_data: bytes, blobs: list[Blob], diff_ids: list[str] | None = None) -> ImageSource:
    """Pairs an image's config with its layers' blobs. `diff_ids` is for a config that does not list them."""
    config = manifest.decode(config_data, manifest.ConfigFile, "the image's config")
    if not config.is_ours:
        raise ImageError(f"the image is for {config}", f"Use one for linux/{manifest.architecture()}.")
    identity = manifest.digest_of(config_data + "".join(diff_ids or ()).encode())
    diff_ids = diff_ids or config.rootfs.diff_ids or []
    manifest.check_layer_count(len(blobs))
    if len(diff_ids) != len(blobs) or not blobs:
        raise ImageError(f"the image has {len(blobs)} layers, and its config lists {len(diff_ids)}")
    layers = [LayerSource(diff_id, *blob) for diff_id, blob in zip(diff_ids, blobs, strict=True)]
    return ImageSource(identity.removeprefix("sha256:"), config.config or ImageConfig(), layers)
