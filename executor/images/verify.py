"""Reads a layer once: decompresses it, unpacks it, and checks both of its digests on the way."""

import io
from collections.abc import Callable

from executor.images.model import ImageError, TooLarge
from executor.images.source import LayerSource, Readable
from executor.images.streams import CHUNK, Hashed, decompressed, relay
from executor.images.unpack import Unpacked, unpack


def read_layer(
    source: LayerSource, target: str | None, max_bytes: int, progress: Callable[[int], None]
) -> Unpacked:
    """With no target it is only checked."""

    def check_size(position: int) -> None:
        if position > max_bytes:
            raise TooLarge("it unpacks to more than images.max_size", "Raise that in the config.")

    def unpacked(tar: Hashed, stream: "io.BufferedReader[Hashed]") -> Unpacked:
        result = unpack(stream, target) if target else Unpacked(0, set())
        if tar.digest() != source.diff_id:
            raise ImageError("it does not match its digest")
        return result

    def from_decompressed(inner: Readable) -> Unpacked:
        return unpacked(tar := Hashed(inner, check_size), io.BufferedReader(tar, CHUNK))

    try:
        stream = io.BufferedReader(blob := Hashed(source.open(), progress), CHUNK)
        if (inner := decompressed(stream)) is stream:
            check_size(source.size)
            result = unpacked(blob, stream)
        else:
            result = relay(inner, from_decompressed)
        if source.blob_digest not in (None, blob.digest()):
            raise ImageError("it does not match its digest")
    except ImageError as error:
        raise type(error)(
            f"the layer {source.diff_id[7:19]} is bad: {error.problem}", error.remedy
        ) from error
    return result
