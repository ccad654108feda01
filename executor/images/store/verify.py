"""Reads a layer once: decompresses it, unpacks it, and checks both of its digests on the way.

One thread reads and hashes the blob, another decompresses it, and a third hashes and unpacks the tar.
"""

from collections.abc import Callable

from executor.images.model import ImageError, TooLarge
from executor.images.source import LayerSource, Readable
from executor.images.store.unpack import Unpacked, unpack
from executor.images.streams import Hashed, buffered, decompressed, relay


def read_layer(
    source: LayerSource, target: str | None, max_bytes: int, progress: Callable[[int], None]
) -> Unpacked:
    """Unpacks a layer into `target` and checks its digests. With no target, the layer is only checked."""

    def check_size(position: int) -> None:
        if position > max_bytes:
            raise TooLarge("it unpacks to more than images.max_size", "Raise that in the config.")

    def unpacked(tar: Readable) -> Unpacked:
        return unpack(buffered(tar), target) if target else Unpacked(0, set())

    def from_decompressed(inner: Readable) -> tuple[Unpacked, str]:
        return unpacked(tar := Hashed(inner, check_size)), tar.digest()

    def from_blob(raw: Readable) -> tuple[Unpacked, str | None]:
        """Unpacks a blob. Also returns the tar's digest, or None if the blob is the tar itself."""
        if (inner := decompressed(stream := buffered(raw))) is not stream:
            return relay(inner, from_decompressed)
        check_size(source.size)
        return unpacked(stream), None

    try:
        result, tar_digest = relay(blob := Hashed(source.open(), progress), from_blob)
        blob_digest = blob.digest()
        if (tar_digest or blob_digest) != source.diff_id or source.blob_digest not in (None, blob_digest):
            raise ImageError("it does not match its digest")
    except ImageError as error:
        raise type(error)(
            f"the layer {source.diff_id[7:19]} is bad: {error.problem}", error.remedy
        ) from error
    return result
