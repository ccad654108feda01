"""Completes the record of an image that the first release stored, the first time that the image is used.

That release kept neither an image's ports, volumes and health check, nor which folders its layers imply. The
layers themselves are whole, so an image whose record cannot be completed still runs, with a warning.
"""

import os
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from executor.images.model import UNKNOWN_CONFIG, Image, ImageConfig
from executor.images.reference import Reference
from executor.images.request import ImageRequest
from executor.images.store.image_store import ImageRecord, ImageStore
from executor.images.store.turn import Turn
from isolators.base import log, storage
from isolators.base.child import Child, Message, Send
from isolators.base.units import Duration
from isolators.errors import Failure, brief, describe_os_error

if TYPE_CHECKING:
    from executor.images.importer import Importer

# A stored image must start promptly whatever has become of its registry. So each host gets one short try,
# all of them together get a few seconds, and after a slow failure the next launches do not ask at all.
_HOST_SECONDS = 2.0
_TOTAL_SECONDS = 5.0
_SLOW_SECONDS = 1.5
_PAUSE_SECONDS = 600.0


class _Fetched(Message):
    config: ImageConfig


def _importer(request: ImageRequest) -> "Importer":
    from executor.images.importer import Importer

    return Importer(request)


def _fetch_config(request: ImageRequest, record: ImageRecord, send: Send) -> None:
    timeout = Duration(min(request.settings.timeout, _HOST_SECONDS))
    hurried = replace(request, settings=replace(request.settings, timeout=timeout, retry_for=Duration(0)))
    send(_Fetched(_importer(hurried).config(Reference.parse(record.reference), record.id)))


def _config_in_time(request: ImageRequest, record: ImageRecord) -> ImageConfig:
    """Asks the registry in a child, because nothing but a kill bounds a name lookup."""
    with Child(partial(_fetch_config, request, record), "fetch the image's config", _Fetched) as child:
        with suppress(TimeoutError):
            for fetched in child.messages(_TOTAL_SECONDS):
                config: ImageConfig = fetched.config
                return config
        raise Failure(f"its registry gave no answer within {_TOTAL_SECONDS:g} s", "")


def _from_registry(request: ImageRequest, record: ImageRecord) -> ImageRecord:
    if (request.pull or request.settings.pull) == "never":
        raise Failure("the pull policy is never", "")
    store = ImageStore(request.state_dir)
    unanswered = f"{store.name_folder(record.reference)}/unanswered"
    with suppress(FileNotFoundError):
        if abs(time.time() - os.stat(unanswered).st_mtime) < _PAUSE_SECONDS:
            raise Failure("its registry gave no answer a short while ago", "")
    began = time.monotonic()
    try:
        config = _config_in_time(request, record)
    except Failure:
        if time.monotonic() - began > _SLOW_SECONDS:
            with suppress(OSError):
                storage.write_atomically(unanswered, b"")
        raise
    completed = _importer(request).completed_with(record, config)
    # This launch has what it needs, so it neither waits for a pull that replaces the record, nor fails on a
    # full disk.
    with suppress(OSError), Turn(store.name_folder(record.reference)) as turn:
        if turn.take_if_free() and store.record(record.reference) == record:
            store.save(completed)
    return completed


def _from_archive(request: ImageRequest, record: ImageRecord, path: str) -> ImageRecord:
    store, importer = ImageStore(request.state_dir), _importer(request)
    # A compressed archive is unpacked whole to be read, so tasks that start together take turns.
    with importer.turn(record.reference):
        current = store.record(record.reference)
        if current and current.is_complete and current.id == record.id:
            request.hold(store.image(current).stored)
            return current
        completed = importer.completed_from(record, path)
        if current == record:
            with suppress(OSError):
                store.save(completed)
        return completed


def _migrated(request: ImageRequest, record: ImageRecord, complete: Callable[[], ImageRecord]) -> Image:
    store, name = ImageStore(request.state_dir), request.reference
    remedy = f"Run `gpuexec image pull {shlex.quote(name)}` on this host to complete it."
    if not record.has_whole_config:
        try:
            record = complete()
        except (Failure, OSError) as error:
            reason = error.problem if isinstance(error, Failure) else describe_os_error(error)
            log.warning("%s: %s, and they cannot be read now: %s. %s", name, UNKNOWN_CONFIG, reason, remedy)
            return replace(store.image(record), config_remedy=remedy)
    if record.folders_in_doubt:
        log.warning(
            "%s: an earlier release stored the image, and the owner and mode of %s may be wrong. %s",
            name,
            brief(", ".join(record.folders_in_doubt), 200),
            remedy,
        )
    return store.image(record)


def registry_image(request: ImageRequest, record: ImageRecord) -> Image:
    """Returns the image of an incomplete record, after fetching its config if that is allowed and quick."""
    return _migrated(request, record, partial(_from_registry, request, record))


def local_image(request: ImageRequest, record: ImageRecord, path: str) -> Image:
    """Returns the image of an incomplete record, after reading what it lacks from the archive at `path`."""
    return _migrated(request, record, partial(_from_archive, request, record, path))
