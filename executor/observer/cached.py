"""Caches an answer that is slow to get, and renews it only while somebody has an interest in it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from isolators.errors import Failure, as_failure

T = TypeVar("T")

# A renewal that takes longer than this makes the answer stale.
_RENEWAL_SECONDS = 10.0


class Cached(Generic[T]):
    """One cached answer, and the time `at` which it came. It stays in `value` even if a later try ends in
    `failure`."""

    def __init__(
        self, doing: str, fetch: Callable[[], Awaitable[T]], lifetime: float, *, interest: float = 0
    ) -> None:
        """For `interest` seconds after it was last asked for, the answer is renewed without being asked."""
        self._doing, self._fetch, self._lifetime, self._interest = doing, fetch, lifetime, interest
        self._asked = self._tried = self._came = -math.inf
        self._key = object()
        self.tried_for = object()
        """The `key` for which the last try was made."""
        self._renewal: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.value: T | None = None
        self.failure: Failure | None = None
        self.at: float | None = None

    @property
    def is_current(self) -> bool:
        """Whether the answer can be taken for the present: it is recent, and no later try has failed."""
        return not self.failure and time.monotonic() - self._came < self._lifetime + _RENEWAL_SECONDS

    async def get(self, patience: float = 0, key: object = None) -> T | None:
        """Returns the latest answer. An answer that is old, or was for another `key`, is renewed first, but
        the renewal is awaited only for `patience` seconds."""
        self._asked = time.monotonic()
        if not self._renewal and (key != self._key or self._asked - self._tried > self._lifetime):
            self._key = key
            self._begin_renewal()
        if self._renewal and patience:
            await asyncio.wait([self._renewal], timeout=patience)
        return self.value

    def _begin_renewal(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._renewal = asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        try:
            self.value, self.failure, self.at = await self._fetch(), None, time.time()
            self._came = time.monotonic()
        except Exception as error:
            self.failure = as_failure(error, self._doing)
        self._tried, self.tried_for, self._renewal = time.monotonic(), self._key, None
        if self._tried - self._asked < self._interest:
            self._timer = asyncio.get_running_loop().call_later(self._lifetime, self._begin_renewal)
