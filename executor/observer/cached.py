"""Caches an answer that is slow to get, and renews it only while somebody asks for it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from isolators.errors import Failure, as_failure

T = TypeVar("T")


class Cached(Generic[T]):
    """One cached answer, and the time `at` which it came. It stays in `value` even if a later try ends in
    `failure`."""

    def __init__(self, doing: str, fetch: Callable[[], Awaitable[T]], lifetime: float) -> None:
        self._doing, self._fetch, self._lifetime = doing, fetch, lifetime
        self._tried, self._key = -math.inf, object()
        self._renewal: asyncio.Task[None] | None = None
        self.value: T | None = None
        self.failure: Failure | None = None
        self.at: float | None = None

    async def get(self, patience: float = 0, key: object = None) -> T | None:
        """Returns the latest answer. An answer that is old, or was for another `key`, is renewed first, but
        the renewal is awaited only for `patience` seconds."""
        if not self._renewal and (key != self._key or time.monotonic() - self._tried > self._lifetime):
            self._key, self._renewal = key, asyncio.create_task(self._renew())
        if self._renewal and patience:
            await asyncio.wait([self._renewal], timeout=patience)
        return self.value

    async def _renew(self) -> None:
        try:
            self.value, self.failure, self.at = await self._fetch(), None, time.time()
        except Exception as error:
            self.failure = as_failure(error, self._doing)
        self._tried, self._renewal = time.monotonic(), None
