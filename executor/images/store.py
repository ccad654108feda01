"""The image store. A layer is kept once, unpacked, under the digest of its uncompressed tar.

images/layers/DIGEST/diff/        the files
                    layer.json    written last: without it the layer does not exist
images/names/HASH/image.json      what a reference last resolved to
"""

import hashlib
import io
import os
import time
from collections.abc import Callable

from executor.images.model import Image, ImageConfig, ImageError
from executor.images.source import LayerSource
from isolators import linux, storage
from isolators.errors import step


class LayerRecord(storage.Record):
    size: int
    blob_digests: list[str]
    """Compressed forms that have been seen to unpack to this layer."""


class ImageRecord(storage.Record):
    reference: str
    stamp: str
    """Changes when the source does: a file's identity and times, or a manifest's digest."""
    id: str
    config: ImageConfig
    diff_ids: list[str]
    stored: float


class ImageStore:
    def __init__(self, state_dir: str) -> None:
        self.folder = f"{state_dir}/images"

    def layer_folder(self, diff_id: str) -> str:
        return f"{self.folder}/layers/{diff_id.removeprefix('sha256:')}"

    def name_folder(self, reference: str) -> str:
        return f"{self.folder}/names/{hashlib.sha256(os.fsencode(reference)).hexdigest()[:32]}"

    def layer(self, diff_id: str) -> LayerRecord | None:
        return storage.read_record(f"{self.layer_folder(diff_id)}/layer.json", LayerRecord)

    def record(self, reference: str) -> ImageRecord | None:
        """Only an image whose layers are all here."""
        record = storage.read_record(f"{self.name_folder(reference)}/image.json", ImageRecord)
        return record if record and all(map(self.layer, record.diff_ids)) else None

    def remember(
        self, reference: str, stamp: str, image_id: str, config: ImageConfig, diff_ids: list[str]
    ) -> ImageRecord:
        record = ImageRecord(
            reference=reference,
            stamp=stamp,
            id=image_id,
            config=config,
            diff_ids=diff_ids,
            stored=time.time(),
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

    def add_layer(self, source: LayerSource, progress: Callable[[int], None]) -> None:
        """An image only claims its digests. A stored layer is shared with one that has shown the same
        bytes, or an image could name another's private layer and so be given it."""
        folder = self.layer_folder(source.diff_id)
        with step(f"unpack a layer into {self.folder}"), storage.locked(folder):
            record = self.layer(source.diff_id)
            if record is None:
                storage.remove_tree(f"{folder}/diff")
                with storage.building(f"{folder}/diff") as staging:
                    record = LayerRecord(size=_read_layer(source, staging, progress), blob_digests=[])
                # After a power cut, the record must not vouch for files that never reached the disk.
                linux.sync_filesystem(folder)
            else:
                _read_layer(source, None, progress)
            if source.blob_digest and source.blob_digest not in record.blob_digests:
                record.blob_digests.append(source.blob_digest)
            storage.write_record(f"{folder}/layer.json", record)


def _read_layer(source: LayerSource, target: str | None, progress: Callable[[int], None]) -> int:
    from executor.images.streams import CHUNK, Hashed, decompressed
    from executor.images.unpack import unpack

    try:
        blob = tar = Hashed(source.open(), progress)
        stream = io.BufferedReader(blob, CHUNK)
        if (inner := decompressed(stream)) is not stream:
            tar = Hashed(inner)
            stream = io.BufferedReader(tar, CHUNK)
        size = unpack(stream, target) if target else 0
        if tar.digest() != source.diff_id or source.blob_digest not in (None, blob.digest()):
            raise ImageError("it does not match its digest")
    except ImageError as error:
        raise ImageError(f"the layer {source.diff_id[7:19]} is bad: {error.problem}", error.remedy) from error
    return size
