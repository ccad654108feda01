"""Fetches a large blob as ranges over several connections, and gives it out in order.

The blob is cut into pieces, of which a window is in memory. Each connection is a thread that takes the first
piece that nobody is fetching, from where that piece has got to. So a range that is cut, refused or starved
needs only to be let go, and keeps its bytes. The reader's thread watches over the others, and goes on with a
single stream if they can do no more.
"""

import mmap
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from urllib3.exceptions import HTTPError

from executor.config.images import ImageSettings
from executor.images.registry.answers import Response
from executor.images.registry.connection_speeds import ConnectionSpeeds
from executor.images.registry.retries import GivenUp, Transient, retrying
from executor.images.source import Readable
from isolators.base import log

LEAST_SIZE = 16 << 20
"""The smallest blob that is split. A smaller blob arrives before more connections are up to speed."""

_MEMORY_OF_A_PULL = 64 << 20
_PIECES_PER_CONNECTION = 2
_LARGEST_PIECE = 8 << 20
_STEP = 1 << 17
_LOOK_SECONDS = 0.05


class RemoteBlob(Protocol):
    """What `Ranges` needs of a registry's blob."""

    size: int
    name: str
    longest_step: float

    def get_range(self, start: int, end: int) -> Response:
        """Returns an answer whose body begins at `start`, or raises Failure."""

    def stream(self, start: int = 0) -> Readable: ...

    def hang_up(self) -> None:
        """Closes the calling thread's connections."""


@dataclass(eq=False)
class _Attempt:
    """One request, for the rest of a piece."""

    start: int
    sent: float
    answered: float | None = None
    response: Response | None = None


@dataclass(eq=False)
class _Piece:
    start: int
    end: int
    buffer: mmap.mmap
    reached: int
    attempt: _Attempt | None = None
    replaced: int = 0


class Ranges:
    """Reads a blob as one stream, over as many connections as `allowed()` says, which may grow to `most`."""

    def __init__(
        self, blob: RemoteBlob, settings: ImageSettings, most: int, allowed: Callable[[], int]
    ) -> None:
        self._blob, self._retry_for, self._allowed = blob, settings.retry_for, allowed
        self._piece_size = min(_LARGEST_PIECE, _MEMORY_OF_A_PULL // _PIECES_PER_CONNECTION // most)
        self._lock = threading.Lock()
        self._has_work, self._has_news = threading.Condition(self._lock), threading.Condition(self._lock)
        self._window, self._spare_buffers = deque[_Piece](), list[mmap.mmap]()
        self._speeds, self._next_look = ConnectionSpeeds(), 0.0
        self._position = self._planned = self._started = 0
        self._endings: list[Exception] = []
        self._is_closed = self.were_served = False
        self._single: Readable | None = None

    # The reader's thread

    def read(self, size: int, /) -> bytes:
        if self._single is None:
            with self._lock:
                if (data := self._await(size)) is not None:
                    return data
            self.close()
            if sum(isinstance(ending, GivenUp) for ending in self._endings) == self._started:
                raise self._endings[-1]
            why = self._endings[-1] if self._endings else "its ranges have come to a stop"
            log.info("fetching %s as one stream: %s", self._blob.name, getattr(why, "problem", why))
            self._single = self._blob.stream(self._position)
        return self._single.read(size)

    def _await(self, size: int) -> bytes | None:
        """Waits for the next bytes, and returns None if the connections will not bring them.

        Only a socket's limit bounds each connection's wait, and a trickle outlasts that, so the bound on the
        whole wait is here."""
        if self._position == self._blob.size:
            return b""
        limit = time.monotonic() + self._blob.longest_step + self._retry_for
        while True:
            self._look_after_connections(now := time.monotonic())
            ready, rest = self._window[0].reached - self._position, self._window[0].end - self._position
            if ready >= min(size, rest, _STEP):
                return self._give(min(size, ready))
            if len(self._endings) == self._started or now > limit:
                return None
            self._has_news.wait(_LOOK_SECONDS)

    def _give(self, size: int) -> bytes:
        piece = self._window[0]
        offset, self._position = self._position - piece.start, self._position + size
        if self._position == piece.end:
            self._spare_buffers.append(self._window.popleft().buffer)
        return piece.buffer[offset : offset + size]

    def _look_after_connections(self, now: float) -> None:
        allowed = self._allowed()
        while len(self._window) < _PIECES_PER_CONNECTION * allowed and self._planned < self._blob.size:
            start, self._planned = self._planned, min(self._planned + self._piece_size, self._blob.size)
            spare = self._spare_buffers
            buffer = spare.pop() if spare else mmap.mmap(-1, self._piece_size, mmap.MAP_PRIVATE)
            self._window.append(_Piece(start, self._planned, buffer, start))
            self._has_work.notify()
        # One connection goes first, since a host that serves no ranges would send each the whole blob.
        while self._started < (allowed if self.were_served else 1):
            threading.Thread(target=self._connection, args=[self._started == 0], daemon=True).start()
            self._started += 1
        if now >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            self._replace_starved(now)

    def _replace_starved(self, now: float) -> None:
        for piece in self._window:
            if (attempt := piece.attempt) and self._speeds.is_starved(
                piece.reached + _STEP - attempt.start, now - attempt.sent, piece.replaced
            ):
                log.info("replacing a starved connection at byte %d of %s", piece.reached, self._blob.name)
                piece.replaced += 1
                self._cut_off(piece)

    def _cut_off(self, piece: _Piece) -> None:
        if piece.attempt and piece.attempt.response:
            # The response may have ended just now.
            with suppress(OSError, ValueError, RuntimeError):
                piece.attempt.response.shutdown()
        self._let_go(piece)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._window:
                self._cut_off(self._window.pop())
            self._spare_buffers.clear()
            self._has_work.notify_all()

    # Any thread, with the lock

    def _let_go(self, piece: _Piece) -> None:
        if (attempt := piece.attempt) and attempt.answered and piece.reached > attempt.start:
            seconds = time.monotonic() - attempt.answered
            self._speeds.note(attempt.answered - attempt.sent, piece.reached - attempt.start, seconds)
        piece.attempt = None
        if piece.reached < piece.end:
            self._has_work.notify()

    # A connection's thread

    def _connection(self, is_first: bool) -> None:
        """Fetches pieces until closed or refused. A host may limit connections, so the others then go on."""
        try:
            while not self._is_closed:
                retrying(self._fetch_next, self._retry_for, is_quiet=not is_first)
        except Exception as error:
            self._blob.hang_up()
            with self._lock:
                self._endings.append(error)
                self._has_news.notify()
        else:
            self._blob.hang_up()

    def _first_unattended(self) -> _Piece | None:
        return next((each for each in self._window if each.reached < each.end and not each.attempt), None)

    def _fetch_next(self) -> None:
        with self._lock:
            self._has_work.wait_for(lambda: self._is_closed or self._first_unattended())
            if (piece := self._first_unattended()) is None:
                return
            piece.attempt = attempt = _Attempt(piece.reached, time.monotonic())
        reason = "the connection was closed"
        try:
            response = self._blob.get_range(attempt.start, piece.end)
            with self._lock:
                attempt.response, attempt.answered, self.were_served = response, time.monotonic(), True
                self._has_news.notify()
            self._receive(piece, attempt, response)
        except (HTTPError, OSError) as error:
            reason = str(error)
        finally:
            with self._lock:
                if is_ours := piece.attempt is attempt:
                    self._let_go(piece)
                brought = piece.reached - attempt.start
            # A connection whose answer was read to its end is back in the pool, and stays open.
            if attempt.response:
                attempt.response.close()
        if is_ours and brought < min(_STEP, piece.end - attempt.start):
            raise Transient(f"the download of {self._blob.name} broke off at byte {piece.reached}: {reason}")

    def _receive(self, piece: _Piece, attempt: _Attempt, response: Response) -> None:
        while piece.attempt is attempt and (data := response.read(min(_STEP, piece.end - piece.reached))):
            with self._lock:
                if piece.attempt is not attempt:
                    return
                offset, piece.reached = piece.reached - piece.start, piece.reached + len(data)
                piece.buffer[offset : offset + len(data)] = data
                if piece is self._window[0]:
                    self._has_news.notify()
                if piece.reached == piece.end:
                    self._let_go(piece)
