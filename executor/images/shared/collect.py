"""Lists and removes the shared store's images, but never one that a task on any host is running."""

import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct

from executor.config.images import ImageSettings
from executor.images.reference import Reference
from executor.images.shared import claims, folder, seal
from executor.images.shared.watched import Tick, watched
from isolators.base import log, storage
from isolators.base.child import Message, Send
from isolators.errors import EXIT_USAGE, Failure, Invalid, require_root


class SharedImage(Struct, frozen=True):
    """One entry of `gpuexec image ls --shared --json`."""

    reference: str | None
    """The name by which the image was first pulled. It is None if the file is too damaged to tell."""
    id: str
    path: str
    size: int
    last_used: float
    in_use: bool

    @property
    def name(self) -> str:
        return self.reference or self.path


class _Entry(Message):
    image: SharedImage


def _described(path: str) -> SharedImage:
    key, found = os.path.basename(path), os.lstat(file := f"{path}/{folder.IMAGE}")
    reference, in_use, last_used = None, False, found.st_mtime
    with suppress(FileNotFoundError):
        last_used = os.stat(f"{path}/{folder.USED}").st_mtime
    with suppress(seal.Damaged), seal.opened(path) as fd:
        reference = seal.read(fd, key).reference
    # A host that may only read the store cannot ask for this lock, and so shows no image as in use.
    with suppress(OSError), open(os.open(file, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as opened:
        in_use = not folder.try_lock(opened.fileno(), fcntl.LOCK_EX)
    return SharedImage(reference, f"sha256:{key[:64]}", file, found.st_size, last_used, in_use)


def _folders(store: str, tick: Tick) -> Iterator[str]:
    for key in folder.keys_in(store):
        tick()
        try:
            yield folder.image_folder(store, key)
        except Failure as failure:
            log.warning("%s", failure)


def _images(store: str, tick: Tick) -> list[SharedImage]:
    """Returns the published images, the least recently used first."""
    images = []
    for path in _folders(store, tick):
        with suppress(FileNotFoundError):
            images.append(_described(path))
    return sorted(images, key=lambda image: image.last_used)


def _idle_claim(path: str) -> claims.Claim | None:
    """Claims an image's folder, unless a publisher has it."""
    with suppress(FileExistsError, FileNotFoundError):
        if not claims.look(path, number := claims.latest(path))[0]:
            return claims.Claim(path, number + 1)
    return None


def _tidy(path: str) -> None:
    """Removes what dead publishers left and what has been withdrawn, and then the folder if it is empty.

    It takes no claim, because that needs room. At worst a publisher that starts just now loses its claim."""
    names = folder.names_in(path)
    if claims.look(path, claims.latest(path))[0]:
        return
    for name in names:
        if name.startswith(folder.DAMAGED):
            folder.remove_unless_in_use(f"{path}/{name}")
        elif name.startswith((folder.PARTIAL, folder.CLAIM)) or (
            name == folder.USED and folder.IMAGE not in names
        ):
            storage.remove_file(f"{path}/{name}")
    with suppress(OSError):
        os.rmdir(path)


def _remove(image: SharedImage, send: Send) -> bool:
    if is_gone := folder.remove_unless_in_use(image.path):
        _tidy(os.path.dirname(image.path))
        send(_Entry(image))
    return is_gone


def _is_whole(path: str, tick: Tick) -> bool:
    try:
        with suppress(FileNotFoundError), seal.opened(path) as fd:
            seal.check(fd, os.path.basename(path), tick, whole=True)
    except seal.Damaged:
        return False
    return True


def _withdraw_if_damaged(image: SharedImage, send: Send, tick: Tick) -> bool:
    if _is_whole(path := os.path.dirname(image.path), tick):
        return False
    log.warning("%s is damaged", image.path)
    if not folder.remove_unless_in_use(image.path) and (claim := _idle_claim(path)):
        with claim:
            folder.withdraw(path)
    send(_Entry(image))
    return True


def _in_store(settings: ImageSettings, work: Callable[[str, Send, Tick], None]) -> Iterator[SharedImage]:
    if (store := settings.shared_store) is None:
        raise Invalid("this host has no shared store", "Set images.shared_store in the config.", EXIT_USAGE)
    require_root("read the shared store")

    def checked(send: Send, tick: Tick) -> None:
        folder.check_store(store)
        work(store, send, tick)

    try:
        for entry in watched(checked, _Entry, settings.shared_timeout):
            yield entry.image
    except Failure as error:
        raise Failure(f"the shared store {store}: {error.problem}", error.remedy, error.cause) from error


def listing(settings: ImageSettings) -> list[SharedImage]:
    """Returns the published images, the last used first."""

    def work(store: str, send: Send, tick: Tick) -> None:
        for image in reversed(_images(store, tick)):
            send(_Entry(image))

    return list(_in_store(settings, work))


def _named(images: Sequence[SharedImage], name: str, least_digits: int) -> list[SharedImage]:
    prefix = f"sha256:{name.removeprefix('sha256:')}"
    found = [image for image in images if len(prefix[7:]) >= least_digits and image.id.startswith(prefix)]
    found = found or [image for image in images if image.reference == str(Reference.parse(name))]
    if not found:
        raise Invalid(f"it has no image {name}", "`gpuexec image ls --shared` lists them.")
    return found


def remove(settings: ImageSettings, names: Sequence[str], least_digits: int) -> Iterator[SharedImage]:
    """Removes and yields the named images in turn, and stops at the first that is absent or in use."""

    def work(store: str, send: Send, tick: Tick) -> None:
        for name in names:
            for image in _named(_images(store, tick), name, least_digits):
                if not _remove(image, send):
                    raise Failure(f"the image {image.name} is in use", "Remove it when its tasks have ended.")

    return _in_store(settings, work)


def _collect(max_size: int | None, verifies: bool, store: str, send: Send, tick: Tick) -> None:
    images = _images(store, tick)
    if verifies:
        images = [image for image in images if not _withdraw_if_damaged(image, send, tick)]
    size = sum(image.size for image in images)
    for image in images:
        if max_size is not None and size > max_size and _remove(image, send):
            size -= image.size
    for path in _folders(store, tick):
        _tidy(path)


def collect_garbage(
    settings: ImageSettings, max_size: int | None, *, verifies: bool
) -> Iterator[SharedImage]:
    """Removes and yields the least recently used images until the rest fit, sparing those that are in use.

    With `verifies`, every file is first read whole, and the damaged ones go too."""
    return _in_store(settings, partial(_collect, max_size, verifies))
