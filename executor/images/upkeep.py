"""Lists and removes stored images, for `gpuexec image ls`, `rm` and `gc`."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import Struct

from executor.images.resolve import stored_name
from executor.images.store.collect import Collector, StoredImage, collecting
from executor.state import records
from isolators.base import storage
from isolators.errors import Invalid

SHORT_ID = 12
"""This many digits of an image's id are shown, and are enough to name the image."""


class ListedImage(Struct, frozen=True):
    """One entry of `gpuexec image ls --json`."""

    reference: str
    id: str
    digest: str | None
    size: int
    layers: int
    last_used: float
    in_use: bool
    shared: bool
    """Whether the image's files are in the shared store, so that it takes no room here."""


class Listing(NamedTuple):
    """The stored images, the last used first. `size` counts a layer once, however many images share it."""

    size: int
    images: list[ListedImage]


def listing(state_dir: str) -> Listing:
    with storage.locked(state_dir, shared=True):
        store = Collector(state_dir, records.in_use(state_dir))
    images = [
        ListedImage(
            reference=image.record.reference,
            id=f"sha256:{image.record.id}",
            digest=image.record.stamp if image.record.stamp.startswith("sha256:") else None,
            size=image.size,
            layers=len(image.record.diff_ids),
            last_used=image.last_used,
            in_use=image.folder in store.in_use,
            shared=image.record.is_shared,
        )
        for image in reversed(store.images)
    ]
    return Listing(store.size, images)


def _named(store: Collector, name: str) -> list[StoredImage]:
    """Finds images by their reference as it is stored, or their id, and failing that by a short reference."""
    prefix = name.removeprefix("sha256:")
    found = [
        image
        for image in store.images
        if image.record.reference == name or (len(prefix) >= SHORT_ID and image.record.id.startswith(prefix))
    ]
    found = found or [image for image in store.images if image.record.reference == stored_name(name)]
    if not found:
        raise Invalid(f"the store has no image {name}", "`gpuexec image ls` lists them.")
    return found


def remove(state_dir: str, names: Iterable[str], on_removed: Callable[[str], None]) -> None:
    """Removes the named images in turn, and stops at the first that is absent or in use."""
    with collecting(state_dir) as store:
        for name in names:
            for image in _named(store, name):
                store.remove(image)
                on_removed(image.record.reference)


def _can_be_asked_for(image: StoredImage) -> bool:
    """An image that came from an archive is known by that archive's path, so it is useless without it."""
    reference = image.record.reference
    return not reference.startswith("/") or os.path.exists(reference)


def collect_garbage(state_dir: str, max_size: int, *, removes_all: bool) -> list[str]:
    """Shrinks the store to `max_size`, sparing what is in use, and returns the references that went."""
    with collecting(state_dir) as store:
        store.shrink_to(max_size, lambda image: not removes_all and _can_be_asked_for(image))
    return store.removed
