"""Finds the image that a reference names: quickly in the store, or else by importing it."""

import os
import stat
from functools import cached_property
from typing import TYPE_CHECKING

from executor.images.model import Image, ImageError
from executor.images.reference import Reference
from executor.images.request import ImageRequest
from executor.images.store.image_store import ImageRecord, ImageStore
from executor.job.keys.program import is_local_image, names_squashfs
from isolators.errors import Failure, describe_os_error, step

if TYPE_CHECKING:
    from executor.images.importer import Importer
    from executor.images.shared.access import SharedStore


def stored_name(reference: str) -> str:
    """Returns an image's name in the store: a real path, or a reference written out in full."""
    return os.path.realpath(reference) if is_local_image(reference) else str(Reference.parse(reference))


def _is_layout(folder: str) -> bool:
    markers = ("oci-layout", "index.json"), ("manifest.json", "repositories")
    return any(all(os.path.isfile(f"{folder}/{name}") for name in names) for names in markers)


def _is_squashfs(path: str) -> bool:
    """Says whether the file is a squashfs filesystem, or a SIF, which holds such a filesystem."""
    with open(path, "rb", buffering=0) as file:
        start = file.read(41)
    return start.startswith(b"hsqs") or start[32:] == b"SIF_MAGIC"


def _stamp(path: str) -> str:
    names = ("index.json", "manifest.json") if os.path.isdir(path) else ()
    files = [os.stat(file) for file in (path, *(f"{path}/{name}" for name in names)) if os.path.exists(file)]
    return " ".join(f"{f.st_dev}:{f.st_ino}:{f.st_size}:{f.st_mtime_ns}:{f.st_ctime_ns}" for f in files)


class _Lookup:
    """Finds one name in the store. It takes no lock, so no pull can hold up an image that is stored."""

    def __init__(self, request: ImageRequest, name: str) -> None:
        self._request, self._name, self._store = request, name, ImageStore(request.state_dir)
        request.hold([self._store.name_folder(name)])

    @cached_property
    def importer(self) -> "Importer":
        from executor.images.importer import Importer

        return Importer(self._request)

    @cached_property
    def shared(self) -> "SharedStore | None":
        """The shared store, if the request can use one. Only root can read it, and only for a registry's
        image."""
        request = self._request
        if request.settings.shared_store is None or is_local_image(request.reference):
            return None
        from isolators.base import userns

        if os.geteuid() != 0 or userns.is_inside():
            return None
        from executor.images.shared.access import SharedStore

        return SharedStore(request, Reference.parse(self._name))

    def stored(self) -> ImageRecord | None:
        """Returns the name's record, if any, and from then on keeps its layers from garbage collection."""
        while record := self._store.record(self._name):
            if record.is_shared and not (self.shared and self.shared.may_have(record)):
                return None
            self._request.hold((image := self._store.image(record)).stored)
            # A newer pull and a collection may have come between the reading and the holding.
            if all(map(os.path.isdir, image.layers)):
                break
            if self._store.record(self._name) == record:
                raise Failure("its files are missing from the store", "Remove it with `gpuexec image rm`.")
        return record

    def serves(self, record: ImageRecord, stamp: str | None) -> bool:
        """Says whether a stored image will do. `stamp` is the source's current one, where that is known."""
        return stamp in (None, record.stamp) and (record.is_complete or not self._request.repair)

    def use(self, record: ImageRecord, path: str | None = None) -> Image:
        """Returns the image, and notes that it was used. `path` is the source of a local image."""
        self._store.note_use(record)
        if record.is_complete:
            return self._store.image(record)
        from executor.images import migration

        if path:
            return migration.local_image(self._request, record, path)
        return migration.registry_image(self._request, record)


def _local(request: ImageRequest) -> Image:
    path = request.path or os.path.realpath(request.reference)
    try:
        mode = os.stat(path).st_mode
        is_squashfs = stat.S_ISREG(mode) and _is_squashfs(path)
    except OSError as error:
        raise ImageError(describe_os_error(error), "Check the path.") from error
    if is_squashfs:
        from executor.images.squashfs.image import mounted

        return mounted(path, request)
    if stat.S_ISREG(mode) and names_squashfs(request.reference):
        raise ImageError("it is neither a squashfs nor a SIF file", "Copy or build it again.")
    if stat.S_ISDIR(mode) and not _is_layout(path):
        return Image(layers=[path])
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise ImageError("it is neither a file nor a folder", "Save the image to a file first.")
    stamp = _stamp(path)
    # Mesos mounts the same file at a new path for each task, so there its device and inode name it.
    name = f"file {stamp.rsplit(':', 3)[0]}" if request.path else path
    lookup = _Lookup(request, name)
    if (record := lookup.stored()) is None or not lookup.serves(record, stamp):
        with lookup.importer.turn(name):
            if (record := lookup.stored()) is None or not lookup.serves(record, stamp):
                record = lookup.importer.local(name, path, stamp)
    return lookup.use(record, path)


def _permitted_record(
    request: ImageRequest, reference: Reference, lookup: _Lookup
) -> tuple[ImageRecord, bool]:
    """Returns the record of an image that the job may use, and whether this call has pulled it."""
    policy, record, newest = request.pull or request.settings.pull, lookup.stored(), None
    if record is None and policy == "never":
        raise Failure(
            f"{reference} is not here, and the pull policy is never", "Run `gpuexec image pull` first."
        )
    if record and policy == "always" and not reference.is_pinned:
        newest = lookup.importer.digest(reference, reference.version)
    if record is None or not lookup.serves(record, newest):
        with lookup.importer.turn(str(reference)):
            if (record := lookup.stored()) is None or not lookup.serves(record, newest):
                return lookup.importer.pull(reference, record, lookup.shared), True
    may_use = record.credentials is None or (record.credentials == "host" and request.host_credentials)
    if not (request.trusted or may_use or newest):
        # Only a job that could pull this very image gets it.
        lookup.importer.digest(reference, record.stamp)
    return record, False


def _remote(request: ImageRequest) -> Image:
    lookup = _Lookup(request, str(reference := Reference.parse(request.reference)))
    # A shared file that cannot be opened is no longer taken for stored, so the next round pulls the image.
    while True:
        record, is_pulled = _permitted_record(request, reference, lookup)
        image = lookup.use(record)
        if not record.is_shared:
            if (is_pulled or request.repair) and lookup.shared:
                lookup.shared.offer(record)
            return image
        if lookup.shared and (mounted := lookup.shared.open(record)):
            return mounted


def resolve_image(request: ImageRequest) -> Image:
    try:
        with step(f"store the image in {ImageStore(request.state_dir).folder}"):
            return (_local if is_local_image(request.reference) else _remote)(request)
    except Failure as error:
        problem = f"cannot use the image {request.reference[:300]}: {error.problem}"
        raise Failure(problem, error.remedy, error.cause, error.exit_code) from error
