"""Bounds the total time of a call to a peer, which may answer too slowly for a socket's limit to notice."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


class _Expired(BaseException):
    """Interrupts the block. It is not an Exception, which a library would wrap or swallow."""


def _expire(*_: object) -> None:
    raise _Expired


@contextmanager
def deadline(seconds: float) -> Iterator[Callable[[], object]]:
    """Raises TimeoutError if the block takes longer than `seconds`, however steadily its bytes arrive. The
    block gets a function that starts the time again, to call when it has made real progress.

    It works by a signal, which interrupts only the main thread. In any other thread it does nothing, and the
    main thread must bound its own wait for that thread."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    earlier, renew = (
        signal.signal(signal.SIGALRM, _expire),
        partial(signal.setitimer, signal.ITIMER_REAL, seconds),
    )
    try:
        try:
            renew()
            yield renew
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Expired:
        raise TimeoutError(f"it took more than {seconds:g} s") from None
    finally:
        signal.signal(signal.SIGALRM, earlier)
