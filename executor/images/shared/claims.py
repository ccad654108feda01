"""Lets one host pull and publish an image, while the others that want it wait.

A claim is a numbered file that its holder keeps locked, and in which it counts as the work goes on. Only the
highest number counts, and link(2) gives the next number to just one host. A claim whose lock is free is a
dead process's, and one whose count stands still is a stalled one's; either is passed by taking the next
number. Only a change in the count is looked at, so no two clocks need agree.

Claims only save work. If two hosts do publish at once, the first whole file stays.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from executor.images.shared import folder
from isolators.base import storage

_LOOK_SECONDS = 0.05
_COUNT_SECONDS = 0.2


class Ending(Enum):
    """How the wait for a claim has ended."""

    WAS_FREE = auto()
    RELEASED = auto()
    """The holder has published the image, or has died."""
    STALLED = auto()
    GAVE_UP = auto()
    """The holder could not publish, so another host would probably fare no better."""


def latest(image_folder: str) -> int:
    """Returns the number of the image's latest claim, or 0 if it has had none."""
    numbers = (name.removeprefix(folder.CLAIM) for name in folder.names_in(image_folder, folder.CLAIM))
    return max(map(int, filter(str.isdecimal, numbers)), default=0)


def look(image_folder: str, number: int) -> tuple[bool, bytes | None]:
    """Returns whether a claim is held, and its count. NFS shows another host's writes to a new opening."""
    with suppress(FileNotFoundError), open(f"{image_folder}/{folder.CLAIM}{number}", "rb") as file:
        return not folder.try_lock(file.fileno(), fcntl.LOCK_SH), file.read()
    return False, None


def wait_for(image_folder: str, number: int, patience: float, on_look: Callable[[], None]) -> Ending:
    """Waits until a claim is free, or its count has stood still for `patience` seconds."""
    (is_held, seen), changed = look(image_folder, number), time.monotonic()
    if not is_held:
        return Ending.WAS_FREE
    while time.monotonic() - changed <= patience:
        on_look()
        time.sleep(_LOOK_SECONDS)
        is_held, count = look(image_folder, number)
        if count == b"":
            return Ending.GAVE_UP
        if not is_held:
            return Ending.RELEASED
        if count != seen:
            seen, changed = count, time.monotonic()
    return Ending.STALLED


class Claim:
    """This process's claim to an image. The claim's file stays, so that its number is not given again."""

    def __init__(self, image_folder: str, number: int) -> None:
        """Takes the claim with this number. Raises FileExistsError if another process has been quicker."""
        self.folder, self.partial = image_folder, f"{image_folder}/{folder.PARTIAL}{storage.random_name()}"
        self._count, self._counted = 0, 0.0
        with suppress(FileExistsError):
            os.mkdir(image_folder, 0o700)
        left_by_earlier_holders = folder.names_in(image_folder, folder.PARTIAL)
        # The file is locked before it has its name, so it never looks like a dead process's.
        draft = f"{image_folder}/{folder.CLAIM}{storage.random_name()}.new"
        self._fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            self.show_progress()
            link_once(draft, f"{image_folder}/{folder.CLAIM}{number}")
        except OSError:
            os.close(self._fd)
            raise
        finally:
            storage.remove_file(draft)
        for name in left_by_earlier_holders:
            storage.remove_file(f"{image_folder}/{name}")

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            storage.remove_file(self.partial)
        finally:
            os.close(self._fd)

    def show_progress(self) -> None:
        if not self._count or time.monotonic() - self._counted >= _COUNT_SECONDS:
            self._count += 1
            os.pwrite(self._fd, b"%d\n" % self._count, 0)
            os.fdatasync(self._fd)
            self._counted = time.monotonic()

    def give_up(self) -> None:
        """Tells those who wait to pull for themselves. Emptying the file works on a full disk too."""
        with suppress(OSError):
            os.ftruncate(self._fd, 0)


def link_once(source: str, target: str) -> None:
    """Gives a file a second name. Raises FileExistsError if another file has that name."""
    try:
        os.link(source, target)
    except FileExistsError:
        # NFS sends a request again if its answer is lost, and then reports our own link as another's.
        if not os.path.samestat(os.lstat(source), os.lstat(target)):
            raise
