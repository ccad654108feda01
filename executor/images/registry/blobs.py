"""A registry's blob, as one stream or a range at a time."""

import re
from contextlib import suppress
from functools import partial
from typing import Protocol

from urllib3.exceptions import HTTPError

from executor.images.manifest import Descriptor
from executor.images.registry.answers import Response
from executor.images.registry.deadline import deadline
from executor.images.registry.retries import Transient, retrying
from executor.images.registry.transport import Transport, origin_of
from isolators.errors import Failure


class Get(Protocol):
    def __call__(self, headers: dict[str, str], /) -> Response:
        """Asks the registry for the blob, logging in again if need be, and follows its redirects."""


def _first_byte(response: Response) -> int | None:
    given = re.match(r"bytes (\d{1,20})-", response.headers.get("Content-Range", ""))
    return int(given[1]) if given else None


class RegistryBlob:
    """One blob of one repository. Several threads may fetch ranges of it."""

    def __init__(self, blob: Descriptor, get: Get, url: str, transport: Transport, retry_for: float) -> None:
        self.size, self.name, self.longest_step = blob.size, blob.digest[7:19], transport.longest_step
        self.get, self.retry_for, self._url, self._transport = get, retry_for, url, transport
        self._signed_url: str | None = None
        self._signed_urls_last: bool | None = None

    def stream(self, start: int = 0) -> "_Stream":
        return _Stream(self, start)

    def hang_up(self) -> None:
        self._transport.hang_up()

    def _from_storage(self, url: str, headers: dict[str, str]) -> Response | None:
        """Asks for a range at a signed URL, and returns None if that fails.

        Stores say in many ways that a signature has expired, so any failure is taken for an expiry."""
        with suppress(Failure):
            if (response := self._transport.request("GET", url, headers)).status == 206:
                self._signed_urls_last = True
                return response
            response.close()
        # If no signed URL has ever worked twice, they are for a single use or need a token too.
        self._signed_url, self._signed_urls_last = None, bool(self._signed_urls_last)
        return None

    def get_range(self, start: int, end: int) -> Response:
        """Asks for a range. After a redirect to storage, later ranges go straight there while that works."""
        headers, url = {"Range": f"bytes={start}-{end - 1}"}, self._signed_url
        if (response := self._from_storage(url, headers) if url else None) is None:
            response = self.get(headers)
            if self._signed_urls_last is not False and origin_of(response.url or "") != origin_of(self._url):
                self._signed_url = response.url
        if response.status != 206 or _first_byte(response) != start:
            response.close()
            raise Failure("the registry does not serve the range that is asked for", "")
        return response


class _Stream:
    """Reads the rest of a blob over one connection, and resumes at the same byte if that breaks."""

    def __init__(self, blob: RegistryBlob, start: int) -> None:
        self._blob, self._position, self._to_skip = blob, start, 0
        self._response: Response | None = None

    def read(self, size: int, /) -> bytes:
        # The manifest's size bounds what a hostile registry can send.
        size = min(size, self._blob.size - self._position)
        return retrying(partial(self._read, size), self._blob.retry_for) if size > 0 else b""

    def _resumed(self) -> Response | None:
        """Asks for the rest of the blob, and returns None if the download must start again.

        Some stores refuse a range, some ignore it, and some give another range."""
        try:
            response = self._blob.get({"Range": f"bytes={self._position}-"})
        except Transient:
            raise
        except Failure:
            return None
        if (start := _first_byte(response)) is None:
            start = self._position if response.status == 206 else 0
        if start > self._position:
            response.close()
            return None
        self._to_skip = self._position - start
        return response

    def _open(self) -> Response:
        self._to_skip = self._position
        return (self._resumed() if self._position else None) or self._blob.get({})

    def _next(self, response: Response, size: int) -> bytes:
        with deadline(self._blob.longest_step):
            return response.read(size)

    def _read(self, size: int) -> bytes:
        if self._response is None:
            self._response = self._open()
        try:
            while self._to_skip and (skipped := self._next(self._response, min(self._to_skip, size))):
                self._to_skip -= len(skipped)
            if data := self._next(self._response, size):
                self._position += len(data)
                return data
            reason = "the connection was closed"
        except (HTTPError, OSError) as error:
            reason = str(error)
        self._response.close()
        self._response = None
        raise Transient(f"the download of {self._blob.name} broke off at byte {self._position}: {reason}")
