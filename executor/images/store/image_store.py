"""The image store. A layer is kept once, unpacked, under the digest of its uncompressed tar.

images/layers/DIGEST/diff/        the files
                    layer.json    written last: without it the layer does not exist
                    implied       the folders that it has no entry for, if there are any
images/names/HASH/image.json      what a reference last resolved to
                  used            its time puts the images in the order of their last use
                  checked         which file of the shared store has passed its check on this host
                  unpublished     why this host could not publish the image there
                  unanswered      when its registry last failed, slowly, to complete an old record
images/used                       its time is the latest of those
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import UNSET, UnsetType

from executor.images.model import Image, ImageConfig
from executor.images.reference import short_digest
from isolators.base import linux, storage

if TYPE_CHECKING:
    from executor.images.source import ImageSource, LayerSource
    from executor.images.store.unpack import Unpacked


class LayerRecord(storage.Record):
    size: int
    provenances: list[str]
    """The registries and blobs that have been seen to unpack to this layer."""
    lists_implied: bool = False
    """Whether a missing `implied` file proves that the layer implies no folder."""


class ImageRecord(storage.Record):
    """What a reference last resolved to: the image's config and layers."""

    reference: str
    stamp: str
    """A value that changes when the source does: a file's identity and times, or a manifest's digest."""
    id: str
    config: ImageConfig
    diff_ids: list[str]
    stored: float
    credentials: str | None = None
    """Whose credentials the image was pulled with, "host" or "job". It is None for a public image."""
    corrections: str | UnsetType | None = UNSET
    """The id of our own layer, on top of the image's, that gives implied folders their owners and modes.

    It is None if the image needs no such layer. Only a record that the first release wrote lacks the key."""
    folders_in_doubt: list[str] = []  # noqa: RUF012
    """Folders whose owner or mode may be wrong, because it is not known whether a layer only implies them."""
    is_shared: bool = False
    """Whether the image's files are in the shared store, and not in layers here.

    Such a record leaves `corrections` unset, so an earlier release takes it for one whose layers are gone."""

    @property
    def has_whole_config(self) -> bool:
        """False for a record of the first release, which dropped the ports, volumes and health check."""
        return self.is_shared or self.corrections is not UNSET

    @property
    def is_complete(self) -> bool:
        return self.has_whole_config and not self.folders_in_doubt

    @property
    def layer_ids(self) -> list[str]:
        if self.is_shared:
            return []
        if isinstance(self.corrections, str):
            return [*self.diff_ids, self.corrections]
        return self.diff_ids


def _touched(path: str) -> int:
    with suppress(FileNotFoundError):
        return os.stat(path).st_mtime_ns
    return 0


def order_of_use(name_folder: str) -> int:
    return _touched(f"{name_folder}/used") or _touched(name_folder)


class ImageStore:
    """Finds and adds the images and layers in one state folder."""

    def __init__(self, state_dir: str) -> None:
        self.folder = f"{state_dir}/images"

    def layer_folder(self, diff_id: str) -> str:
        return f"{self.folder}/layers/{diff_id.removeprefix('sha256:')}"

    def name_folder(self, reference: str) -> str:
        return f"{self.folder}/names/{short_digest(reference)}"

    def unpublished_note(self, reference: str) -> str:
        return f"{self.name_folder(reference)}/unpublished"

    def layer(self, diff_id: str) -> LayerRecord | None:
        return storage.read_record(f"{self.layer_folder(diff_id)}/layer.json", LayerRecord)

    def record(self, reference: str) -> ImageRecord | None:
        """Returns what a reference last resolved to, but only if all that image's layers are stored."""
        record = storage.read_record(f"{self.name_folder(reference)}/image.json", ImageRecord)
        return record if record and all(map(self.layer, record.layer_ids)) else None

    def remember(
        self,
        reference: str,
        stamp: str,
        source: "ImageSource",
        corrections: str | None,
        credentials: str | None = None,
        *,
        is_shared: bool = False,
    ) -> ImageRecord:
        record = ImageRecord(
            reference=reference,
            stamp=stamp,
            id=source.id,
            config=source.config,
            diff_ids=[layer.diff_id for layer in source.layers],
            stored=time.time(),
            credentials=credentials,
            corrections=UNSET if is_shared else corrections,
            is_shared=is_shared,
        )
        self.save(record)
        return record

    def save(self, record: ImageRecord) -> None:
        storage.write_record(f"{storage.make_folder(self.name_folder(record.reference))}/image.json", record)

    def note_use(self, record: ImageRecord) -> None:
        """Marks the image as the latest used, for garbage collection. The order survives a clock set back."""
        name, latest = self.name_folder(record.reference), f"{self.folder}/used"
        when = max(time.time_ns(), _touched(latest) + 1)
        # A full disk is no reason to refuse an image that is here.
        with suppress(OSError):
            os.utime(name)
            for path in (latest, f"{name}/used"):
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
                os.utime(path, ns=(when, when))

    def image(self, record: ImageRecord) -> Image:
        name = self.name_folder(record.reference)
        # An overlay refuses one folder twice, and the upper copy of a repeated layer does all that both do.
        folders = list(dict.fromkeys(map(self.layer_folder, reversed(record.layer_ids))))[::-1]
        layers = [f"{folder}/diff" for folder in folders]
        return Image(layers=layers, config=record.config, id=record.id, stored=[name, *folders])

    def implied_folders(self, diff_id: str) -> set[str] | None:
        """Returns the folders that a layer has files in but no entry for, or None if that is not known."""
        with suppress(FileNotFoundError), open(f"{self.layer_folder(diff_id)}/implied", "rb") as file:
            return set(os.fsdecode(file.read()).split("\0"))
        record = self.layer(diff_id)
        return set() if record and record.lists_implied else None

    def _note_implied(self, layer_id: str, implied: set[str]) -> None:
        folder = self.layer_folder(layer_id)
        if implied:
            storage.write_atomically(f"{folder}/implied", os.fsencode("\0".join(implied)))
        # After a power cut, the record must not vouch for files that never reached the disk.
        linux.sync_filesystem(folder)

    def _build(self, layer_id: str, fill: Callable[[str], "Unpacked"]) -> LayerRecord:
        folder = self.layer_folder(layer_id)
        storage.remove_tree(f"{folder}/diff")
        with storage.building(f"{folder}/diff") as staging:
            size, implied = fill(staging)
        self._note_implied(layer_id, implied)
        return LayerRecord(size=size, provenances=[], lists_implied=True)

    def _list_again(self, layer_id: str, fill: Callable[[str], "Unpacked"]) -> None:
        """Learns which folders a stored layer implies, from a second copy: tasks may use the first."""
        storage.remove_tree(copy := f"{self.layer_folder(layer_id)}/listing")
        try:
            implied = fill(storage.make_folder(copy)).implied
        finally:
            storage.remove_tree(copy)
        self._note_implied(layer_id, implied)

    def add_own_layer(self, layer_id: str, fill: Callable[[str], "Unpacked"]) -> None:
        """Stores a layer that `fill` writes, unless it is there. The caller must hold the layer's `Turn`."""
        if self.layer(layer_id) is None:
            storage.write_record(f"{self.layer_folder(layer_id)}/layer.json", self._build(layer_id, fill))

    def add_layer(self, source: "LayerSource", max_bytes: int, progress: Callable[[int], None]) -> None:
        """Stores a layer, or checks the source against the stored copy. The caller must hold the layer's
        `Turn`.

        An image only claims its digests. So a stored layer is shared only with a source that has supplied the
        same bytes; otherwise an image could get another's private layer by naming it."""
        from executor.images.store.verify import read_layer

        folder = self.layer_folder(source.diff_id)
        if (record := self.layer(source.diff_id)) is None:
            record = self._build(source.diff_id, lambda to: read_layer(source, to, max_bytes, progress))
        elif source.needs_listing and not record.lists_implied:
            self._list_again(source.diff_id, lambda to: read_layer(source, to, max_bytes, progress))
            record.lists_implied = True
        elif source.provenance not in record.provenances:
            read_layer(source, None, max_bytes, progress)
        if source.provenance and source.provenance not in record.provenances:
            record.provenances.append(source.provenance)
        storage.write_record(f"{folder}/layer.json", record)
