"""Removes images and layers from the store, but never those that a task uses."""

import glob
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from executor.images.store.image_store import ImageRecord, ImageStore, order_of_use
from executor.state import records
from isolators.base import storage
from isolators.errors import Failure


class StoredImage(NamedTuple):
    """One image in the store, with its size and when it was last used."""

    record: ImageRecord
    folder: str
    size: int
    last_used: float


class Collector:
    """Works out which images and layers can go, and removes them.

    It reads the store once, and what it has read stays true only while launches are kept out."""

    def __init__(self, state_dir: str, in_use: Collection[str]) -> None:
        self._store, self._state_dir, self.in_use = ImageStore(state_dir), state_dir, in_use
        self._layer_sizes = {
            self._store.layer_folder(name): record.size if (record := self._store.layer(name)) else 0
            for name in storage.list_folder(f"{self._store.folder}/layers")
        }
        self.images: list[StoredImage] = []
        self._unfinished = []
        for name in storage.list_folder(names := f"{self._store.folder}/names"):
            if image := storage.read_record(f"{names}/{name}/image.json", ImageRecord):
                size = sum(self._layer_sizes.get(folder, 0) for folder in self._layers_of(image))
                self.images.append(
                    StoredImage(image, f"{names}/{name}", size, os.stat(f"{names}/{name}").st_mtime)
                )
            else:
                self._unfinished.append(f"{names}/{name}")
        self.images.sort(key=lambda image: order_of_use(image.folder))
        self.removed: list[str] = []

    def _layers_of(self, image: ImageRecord) -> set[str]:
        return set(map(self._store.layer_folder, image.layer_ids))

    @property
    def size(self) -> int:
        return sum(self._layer_sizes.values())

    def _discard(self, folder: str) -> None:
        # A rename is quick and whole; the slow deletion comes once launches are let in again.
        os.rename(folder, f"{storage.make_folder(f'{self._store.folder}/trash')}/{storage.random_name()}")

    def remove_orphans(self) -> None:
        needed = {folder for image in self.images for folder in self._layers_of(image.record)}
        for folder in {*self._layer_sizes, *self._unfinished} - needed - set(self.in_use):
            self._discard(folder)
            self._layer_sizes.pop(folder, None)
        self._unfinished = []

    def remove(self, image: StoredImage) -> None:
        if image.folder in self.in_use:
            raise Failure(
                f"the image {image.record.reference} is in use", "Remove it when its tasks have ended."
            )
        self._discard(image.folder)
        self.images.remove(image)
        self.removed.append(image.record.reference)
        for cached in glob.glob(f"{glob.escape(self._state_dir)}/cache/ld*-{image.record.id}-*"):
            storage.remove_file(cached)
        self.remove_orphans()

    def spare_those_used_since(self, moment: float) -> None:
        """Counts the images that were used at or after this Unix time as in use, so that none is removed."""
        self.in_use = {*self.in_use, *(image.folder for image in self.images if image.last_used >= moment)}

    def shrink_to(self, max_bytes: int, keep: Callable[[StoredImage], bool] = lambda _: True) -> None:
        """Removes images that are not in use, least recently used first, until the store fits.

        An image that `keep` rejects is removed even if the store fits."""
        self.remove_orphans()
        for image in [image for image in self.images if image.folder not in self.in_use]:
            if self.size > max_bytes or not keep(image):
                self.remove(image)


@contextmanager
def collecting(state_dir: str) -> Iterator[Collector]:
    """Keeps launches out while the caller removes images, and deletes the files afterwards."""
    trash = f"{ImageStore(state_dir).folder}/trash"
    try:
        with records.collecting(state_dir) as in_use:
            yield Collector(state_dir, in_use)
    finally:
        for name in storage.list_folder(trash):
            storage.remove_tree(f"{trash}/{name}")
