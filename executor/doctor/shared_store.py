"""Checks that this host can run the shared store's images, and publish its own there."""

import fcntl
import os
from collections.abc import Iterator
from functools import partial

from executor.config.images import ImageSettings
from executor.doctor.findings import Finding
from executor.images.shared import folder, writing
from executor.images.shared.watched import Tick, watched
from executor.images.store.image_store import ImageRecord, ImageStore
from isolators.base import storage
from isolators.base.child import Message, Send
from isolators.base.units import Size
from isolators.errors import Failure

_CHECK = "shared"


class _Found(Message):
    finding: Finding


def _try_writing(store: str) -> None:
    """Does with a file of its own all that publishing and removing need of the filesystem."""
    path = f"{store}/.doctor-{storage.random_name()}"
    try:
        with open(path, "xb", buffering=0) as first, open(path, "rb") as second:
            first.write(b"\n")
            os.link(path, f"{path}.link")
            if not folder.try_lock(first.fileno(), fcntl.LOCK_EX) or folder.try_lock(
                second.fileno(), fcntl.LOCK_SH
            ):
                raise Failure("its locks keep nobody out", folder.NEEDS_LOCKS)
    finally:
        for each in filter(os.path.lexists, (path, f"{path}.link")):
            os.unlink(each)


def _examine(store: str, send: Send, _: Tick) -> None:
    def warn(detail: str, remedy: str) -> None:
        send(_Found(Finding(_CHECK, "warning", detail, remedy)))

    mounted, room = folder.check_store(store), os.statvfs(store)
    if mounted and mounted.kind == "nfs":
        warn(
            f"{store} is on NFS 3, where a dead host's images stay locked until that host is back",
            "Mount it with NFS 4.",
        )
    try:
        writing.find_mksquashfs()
        _try_writing(store)
    except OSError as error:
        warn(f"this host cannot publish in {store}: {error.strerror}", "Make room, or mount it for writing.")
    except Failure as failure:
        warn(f"this host cannot publish in {store}: {failure.problem}", failure.remedy)
    else:
        detail = f"{store} is root's, and has {Size(room.f_bfree * room.f_frsize)} free"
        send(_Found(Finding(_CHECK, "ok", detail)))


def _unpublished(state_dir: str) -> Iterator[Finding]:
    store = ImageStore(state_dir)
    for name in storage.list_folder(names := f"{store.folder}/names"):
        record = storage.read_record(f"{names}/{name}/image.json", ImageRecord)
        if (
            record
            and not record.is_shared
            and (why := storage.read_text(store.unpublished_note(record.reference)))
        ):
            detail = f"this host could not publish {record.reference}: {why.strip()}"
            yield Finding(_CHECK, "warning", detail, f"`gpuexec image pull {record.reference}` tries again.")


def examine(settings: ImageSettings, state_dir: str) -> Iterator[Finding]:
    if (store := settings.shared_store) is None:
        return
    if os.geteuid() != 0:
        yield Finding(_CHECK, "ok", f"only root's tasks use {store}, so yours pull their own images")
        return
    try:
        for found in watched(partial(_examine, store), _Found, settings.shared_timeout):
            yield found.finding
    except Failure as failure:
        yield Finding(
            _CHECK, "fault", f"the shared store {store} is not used: {failure.problem}", failure.remedy
        )
    yield from _unpublished(state_dir)
