"""An HTTP client for the executor's calls to its agent, which runs on the event loop.

It has only as much HTTP as an agent speaks. http.client would block the loop, and cost 5 MiB.
"""

import os
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from executor.mesos.recordio import ProtocolError
from isolators.base.loop import Loop

if TYPE_CHECKING:
    import ssl

# These errors are compared by number, so that only an executor that uses TLS imports ssl.
_SSL_WANT_READ, _SSL_WANT_WRITE = 2, 3
_MAX_HEAD_BYTES = 1 << 16
_ANSWER_SECONDS = 10.0


class ResponseParser:
    """Takes an HTTP response's bytes as they arrive, and gives back its body. No I/O."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.complete = False
        self._buffer = b""
        self._chunked = False
        self._left: int | None = None

    def _take_until(self, end: bytes) -> bytes | None:
        text, found, rest = self._buffer.partition(end)
        if len(text) > _MAX_HEAD_BYTES:
            raise ProtocolError("the response's head is too long")
        if not found:
            return None
        self._buffer = rest
        return text

    def _read_head(self, head: bytes) -> None:
        if not (status := re.match(rb"HTTP/1\.[01] ([0-9]{3})", head)):
            raise ProtocolError(f"the answer is not HTTP: {head[:40]!r}")
        self.status = int(status[1])
        self._chunked = bool(re.search(rb"(?im)^transfer-encoding: *chunked", head))
        length = re.search(rb"(?im)^content-length: *([0-9]{1,18})", head)
        self._left = 0 if self._chunked else int(length[1]) if length else None
        self.complete = self._left == 0 and not self._chunked

    def feed(self, data: bytes) -> bytes:
        self._buffer += data
        if self.status is None:
            if (head := self._take_until(b"\r\n\r\n")) is None:
                return b""
            self._read_head(head)
        body = []
        while self._buffer and not self.complete:
            if self._left == 0:
                if (line := self._take_until(b"\r\n")) is None:
                    break
                # The empty line is the end of the chunk before.
                if line:
                    if not (size := re.fullmatch(rb"([0-9a-fA-F]{1,15}) *(;.*)?", line)):
                        raise ProtocolError(f"{line[:40]!r} is not a chunk's length")
                    self._left = int(size[1], 16)
                    self.complete = self._left == 0
                continue
            body.append(self._buffer[: self._left])
            self._buffer = self._buffer[len(body[-1]) :]
            if self._left is not None:
                self._left -= len(body[-1])
                self.complete = self._left == 0 and not self._chunked
        return b"".join(body)


class Endpoint(NamedTuple):
    """How to reach the agent."""

    family: socket.AddressFamily
    address: Any
    headers: Mapping[str, str]
    tls: "ssl.SSLContext | None" = None


class Post:
    """One POST, on a connection of its own.

    `on_end` gets the status, if one came, and the answer's text or the error. If `on_stream` is given, it
    gets the body of a 200 answer as that arrives."""

    def __init__(
        self,
        loop: Loop,
        endpoint: Endpoint,
        path: str,
        body: bytes,
        on_end: Callable[[int | None, str], None],
        on_stream: Callable[[bytes], None] | None = None,
    ) -> None:
        self._loop, self._on_end, self._on_stream = loop, on_end, on_stream
        self._endpoint, self._wants_tls = endpoint, endpoint.tls
        self._parser, self._text = ResponseParser(), b""
        headers = {"Content-Type": "application/json", "Accept": "application/json", **endpoint.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._unsent = f"POST {path} HTTP/1.1\r\n{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        self._socket = socket.socket(endpoint.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.setblocking(False)
        # The time counts from when the loop can first listen.
        self._timer = loop.after(0, self._limit_the_wait)
        try:
            with suppress(BlockingIOError):
                self._socket.connect(endpoint.address)
            # On loopback the socket is connected already. Send now, since the loop may be busy for a while.
            if not endpoint.tls:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError as error:
            reason = str(error)
            self._timer.cancel()
            self._timer = loop.after(0, lambda: self._end(reason))
            return
        loop.watch(self._socket.fileno(), self._write, writing=True)

    def _limit_the_wait(self) -> None:
        self._timer = self._loop.after(_ANSWER_SECONDS, lambda: self._end("no answer came"))

    def _write(self) -> None:
        try:
            if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            if tls := self._wants_tls:
                self._wants_tls, name = None, self._endpoint.address[0]
                self._socket = tls.wrap_socket(
                    self._socket, server_hostname=name, do_handshake_on_connect=False
                )
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except OSError as error:
            self._on_error(error, self._write)
            return
        self._loop.watch(self._socket.fileno(), self._write, writing=True)
        if not self._unsent:
            self._loop.watch(self._socket.fileno(), self._read)

    def _on_error(self, error: Exception, retry: Callable[[], None]) -> None:
        wants = (
            error.errno if isinstance(error, OSError) and type(error).__name__.startswith("SSLWant") else None
        )
        if wants in (_SSL_WANT_READ, _SSL_WANT_WRITE):
            self._loop.watch(self._socket.fileno(), retry, writing=wants == _SSL_WANT_WRITE)
        elif not isinstance(error, BlockingIOError):
            self._end(str(error))

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
            body = self._parser.feed(data)
        except (OSError, ProtocolError) as error:
            self._on_error(error, self._read)
            return
        if self._on_stream and self._parser.status == 200:
            # A stream may be silent for half an hour.
            self._timer.cancel()
            self._on_stream(body)
        else:
            self._text = (self._text + body)[:_MAX_HEAD_BYTES]
        if self._parser.complete or not data:
            self._end(self._text.decode(errors="replace") or "the connection was closed")

    def _end(self, text: str) -> None:
        if self._socket.fileno() >= 0:
            self.cancel()
            self._on_end(self._parser.status, text)

    def cancel(self) -> None:
        self._timer.cancel()
        if self._socket.fileno() >= 0:
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
