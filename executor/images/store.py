"""The image store. A layer is kept once, unpacked, under the digest of its uncompressed tar.

images/layers/DIGEST/diff/        the files
                    layer.json    written last: without it the layer does not exist
images/names/HASH/image.json      what a reference last resolved to
"""

import io
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from executor.images.model import Image, ImageConfig, ImageError
from isolators.base import linux, storage
from isolators.errors import step

try:
    # The same function as hashlib's, without loading OpenSSL on each launch.
    from _blake2 import blake2b
except ImportError:
    from hashlib import blake2b

if TYPE_CHECKING:
    from executor.images.source import ImageSource, LayerSource


class LayerRecord(storage.Record):
    size: int
    provenances: list[str]
    """The registries and blobs that have been seen to unpack to this layer."""


class ImageRecord(storage.Record):
    reference: str
    stamp: str
    """Changes when the source does: a file's identity and times, or a manifest's digest."""
    id: str
    config: ImageConfig
    diff_ids: list[str]
    stored: float
    credentials: str | None = None
    """Whose it was pulled with, the host's or a job's; None for a public image."""


class ImageStore:
    def __init__(self, state_dir: str) -> None:
        self.folder = f"{state_dir}/images"

    def layer_folder(self, diff_id: str) -> str:
        return f"{self.folder}/layers/{diff_id.removeprefix('sha256:')}"

    def name_folder(self, reference: str) -> str:
        return f"{self.folder}/names/{blake2b(os.fsencode(reference), digest_size=16).hexdigest()}"

    def layer(self, diff_id: str) -> LayerRecord | None:
        return storage.read_record(f"{self.layer_folder(diff_id)}/layer.json", LayerRecord)

    def record(self, reference: str) -> ImageRecord | None:
        """Only an image whose layers are all here."""
        record = storage.read_record(f"{self.name_folder(reference)}/image.json", ImageRecord)
        return record if record and all(map(self.layer, record.diff_ids)) else None

    def remember(
        self, reference: str, stamp: str, source: "ImageSource", credentials: str | None = None
    ) -> ImageRecord:
        record = ImageRecord(
            reference=reference,
            stamp=stamp,
            id=source.id,
            config=source.config,
            diff_ids=[layer.diff_id for layer in source.layers],
            stored=time.time(),
            credentials=credentials,
        )
        storage.write_record(f"{storage.make_folder(self.name_folder(reference))}/image.json", record)
        return record

    def image(self, record: ImageRecord) -> Image:
        # The folder's time tells garbage collection which image was used longest ago.
        os.utime(name := self.name_folder(record.reference))
        # An overlay refuses one folder twice, and the upper copy of a repeated layer does all that both do.
        folders = list(dict.fromkeys(map(self.layer_folder, reversed(record.diff_ids))))[::-1]
        layers = [f"{folder}/diff" for folder in folders]
        return Image(layers=layers, config=record.config, id=record.id, stored=[name, *folders])

    def add_layer(self, source: "LayerSource", max_bytes: int, progress: Callable[[int], None]) -> None:
        """An image only claims its digests. A stored layer is shared with one that has shown the same
        bytes, or an image could name another's private layer and so be given it."""
        folder = self.layer_folder(source.diff_id)
        with step(f"unpack a layer into {self.folder}"), storage.locked(folder):
            record = self.layer(source.diff_id)
            if record is None:
                storage.remove_tree(f"{folder}/diff")
                with storage.building(f"{folder}/diff") as staging:
                    record = LayerRecord(
                        size=_read_layer(source, staging, max_bytes, progress), provenances=[]
                    )
                # After a power cut, the record must not vouch for files that never reached the disk.
                linux.sync_filesystem(folder)
            elif source.provenance not in record.provenances:
                _read_layer(source, None, max_bytes, progress)
            if source.provenance and source.provenance not in record.provenances:
                record.provenances.append(source.provenance)
            storage.write_record(f"{folder}/layer.json", record)


def _read_layer(
    source: "LayerSource", target: str | None, max_bytes: int, progress: Callable[[int], None]
) -> int:
    from executor.images.streams import CHUNK, Hashed, decompressed
    from executor.images.unpack import unpack

    def check_size(position: int) -> None:
        if position > max_bytes:
            raise ImageError("it unpacks to more than images.max_size", "Raise that in the config.")

    try:
        blob = tar = Hashed(source.open(), progress)
        stream = io.BufferedReader(blob, CHUNK)
        if (inner := decompressed(stream)) is not stream:
            tar = Hashed(inner, check_size)
            stream = io.BufferedReader(tar, CHUNK)
        else:
            check_size(source.size)
        size = unpack(stream, target) if target else 0
        if tar.digest() != source.diff_id or source.blob_digest not in (None, blob.digest()):
            raise ImageError("it does not match its digest")
    except ImageError as error:
        raise ImageError(f"the layer {source.diff_id[7:19]} is bad: {error.problem}", error.remedy) from error
    return size
