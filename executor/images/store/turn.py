"""Lets one process store an image or a layer, while the others that want it wait."""

import fcntl
import os
import time
from contextlib import suppress

from isolators.base import log, storage

_LOOK_SECONDS = 0.02
_QUIET_SECONDS = 15.0
# A busy machine can keep a healthy process from running for a while.
_LEAST_PATIENCE = 5.0


def patience_with_a_process(timeout: float) -> float:
    return max(timeout, _LEAST_PATIENCE)


class Turn:
    """The lock on a folder of the store, so that one process does work that several want.

    The work can rightly take hours, so the others wait for as long as the holder shows signs of life by
    touching the folder. Only a change in the folder's time counts, never its value."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(storage.make_folder(folder), os.O_RDONLY | os.O_DIRECTORY)
        self.is_ours = False

    def __enter__(self) -> "Turn":
        return self

    def __exit__(self, *_: object) -> None:
        self.is_ours = False
        os.close(self._fd)

    def take_if_free(self) -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.is_ours = True
            self.show_life()
        return self.is_ours

    def take(self, what: str, timeout: float) -> bool:
        """Waits for the lock. Returns False if its holder shows no sign of life for `timeout` seconds."""
        began = changed = time.monotonic()
        seen, has_warned = None, False
        while not self.take_if_free():
            now = time.monotonic()
            if (touched := os.fstat(self._fd).st_mtime_ns) != seen:
                seen, changed = touched, now
            if now - changed > patience_with_a_process(timeout):
                return False
            if now - began > _QUIET_SECONDS and not has_warned:
                log.warning("waiting for another process that is storing %s", what)
                has_warned = True
            time.sleep(_LOOK_SECONDS)
        return True

    def show_life(self) -> None:
        if self.is_ours:
            os.utime(self._fd)
