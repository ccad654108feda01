"""Bounds the total time of a call to a peer, which may answer too slowly for a socket's limit to notice."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Expired(BaseException):
    """Not an Exception, which a library would wrap or swallow."""


def _expire(*_: object) -> None:
    raise _Expired


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises TimeoutError if the block takes longer. A socket's own limit starts again with each byte.

    A signal interrupts only the main thread, so that one must bound its own wait for any other."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGALRM, _expire)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Expired:
        raise TimeoutError(f"it took more than {seconds:g} s") from None
    finally:
        signal.signal(signal.SIGALRM, earlier)
