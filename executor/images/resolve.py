"""From a reference to an image, quickly if it is in the store already."""

import os
import stat
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from executor.images.model import Image, ImageError
from executor.images.reference import Reference
from executor.images.request import ImageRequest
from executor.images.store import ImageRecord, ImageStore
from executor.job.model import is_local_image
from isolators.base import storage
from isolators.errors import Failure, describe_os_error, step

if TYPE_CHECKING:
    from executor.images.importer import Importer


def stored_name(reference: str) -> str:
    return os.path.realpath(reference) if is_local_image(reference) else str(Reference.parse(reference))


def _importer(request: ImageRequest) -> "Importer":
    from executor.images.importer import Importer

    return Importer(request)


def _is_layout(folder: str) -> bool:
    markers = ("oci-layout", "index.json"), ("manifest.json", "repositories")
    return any(all(os.path.isfile(f"{folder}/{name}") for name in names) for names in markers)


def _stamp(path: str) -> str:
    names = ("index.json", "manifest.json") if os.path.isdir(path) else ()
    files = [os.stat(file) for file in (path, *(f"{path}/{name}" for name in names)) if os.path.exists(file)]
    return " ".join(f"{f.st_dev}:{f.st_ino}:{f.st_size}:{f.st_mtime_ns}:{f.st_ctime_ns}" for f in files)


def _stored(request: ImageRequest, name: str, bring: Callable[[ImageRecord | None], ImageRecord]) -> Image:
    """Of twenty tasks that want one image, one brings it while the others wait here."""
    store = ImageStore(request.state_dir)
    request.hold([store.name_folder(name)])
    with step(f"store the image in {store.folder}"), storage.locked(store.name_folder(name)):
        image = store.image(bring(store.record(name)))
        request.hold(image.stored)
    return image


def _local(request: ImageRequest) -> Image:
    path = request.path or os.path.realpath(request.reference)
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        raise ImageError(describe_os_error(error), "Check the path.") from error
    if stat.S_ISDIR(mode) and not _is_layout(path):
        return Image(layers=[path])
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise ImageError("it is neither a file nor a folder", "Save the image to a file first.")
    stamp = _stamp(path)
    # Mesos mounts one file at a new path for each task, so there it goes by its identity.
    name = f"file {stamp.rsplit(':', 3)[0]}" if request.path else path

    def bring(stored: ImageRecord | None) -> ImageRecord:
        return stored if stored and stored.stamp == stamp else _importer(request).local(name, path, stamp)

    return _stored(request, name, bring)


def _remote(request: ImageRequest) -> Image:
    reference, policy, asked = (
        Reference.parse(request.reference),
        request.pull or request.settings.pull,
        time.time(),
    )

    def bring(stored: ImageRecord | None) -> ImageRecord:
        if stored is None and policy == "never":
            raise Failure(
                f"{reference} is not here, and the pull policy is never", "Run `gpuexec image pull` first."
            )
        if stored is None or (policy == "always" and not reference.is_pinned and stored.stored < asked):
            return _importer(request).pull(reference, stored)
        may_use = stored.credentials is None or (stored.credentials == "host" and request.host_credentials)
        return stored if request.trusted or may_use else _importer(request).authorize(reference, stored)

    return _stored(request, str(reference), bring)


def resolve_image(request: ImageRequest) -> Image:
    try:
        return (_local if is_local_image(request.reference) else _remote)(request)
    except Failure as error:
        problem = f"cannot use the image {request.reference[:300]}: {error.problem}"
        raise Failure(problem, error.remedy, error.cause, error.exit_code) from error
