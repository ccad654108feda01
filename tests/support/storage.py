"""A stand-in for a cloud registry: it serves an OCI layout, with ranges, on connections that stay open.

The real registry cannot be made to limit, starve, cut or spoil one connection, and a relay in front of it would
take more of the machine than the pull that is measured."""

import hashlib
import http.server
import itertools
import json
import re
import select
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from urllib.parse import urlsplit

_STEP = 1 << 17


class Exchange(http.server.BaseHTTPRequestHandler):
    """One connection. A habit may change `span`, `rate` or `cut_after` before the answer is sent, or answer by itself
    with `reply` and return true."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        storage = self.server.storage
        self.number = next(storage.numbers)
        with storage.lock:
            # One that the client has closed counts no more, although its thread may not have run yet.
            storage.open = {each for each in storage.open if not each.has_hung_up()} | {self}
            storage.most_open = max(storage.most_open, len(storage.open))
        with suppress(OSError):
            super().handle()
        with storage.lock:
            storage.open.discard(self)

    def has_hung_up(self):
        (poller := select.poll()).register(self.connection, select.POLLRDHUP)
        return bool(poller.poll(0))

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))
        return True

    def do_GET(self):
        storage, name = self.server.storage, urlsplit(self.path).path.rpartition("/")[2]
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        self.file = storage.blobs / (storage.top if name == "latest" else name).removeprefix("sha256:")
        self.size = self.file.stat().st_size if name and self.file.is_file() else 0
        self.span = asked and range(int(asked[1]), min(int(asked[2] or self.size) + 1, self.size))
        self.is_layer, self.rate, self.cut_after = self.size > 1 << 20, None, None
        if self.is_layer:
            storage.asked.append(self.span)
        if storage.habit(self):
            return
        if "/manifests/" in self.path and self.size:
            kind, body = "application/vnd.oci.image.manifest.v1+json", self.file.read_bytes()
            digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
            self.reply(200, body, Content_Type=kind, Docker_Content_Digest=digest)
        elif self.size:
            self.send_blob()
        else:
            self.reply(404 if name else 200)

    do_HEAD = do_GET

    def send_blob(self):
        span = self.span or range(self.size)
        where = {"Content_Range": f"bytes {span[0]}-{span[-1]}/{self.size}"} if self.span else {}
        self.reply(206 if self.span else 200, Content_Length=len(span), Accept_Ranges="bytes", **where)
        span, began = span[: self.cut_after if self.command == "GET" else 0], time.monotonic()
        with self.file.open("rb") as file:
            for start in span[::_STEP]:
                count = min(_STEP, span.stop - start)
                if self.rate:
                    time.sleep(max(0, began + (start + count - span.start) / self.rate - time.monotonic()))
                self.connection.sendfile(file, start, count)
        self.close_connection |= self.cut_after is not None

    def log_message(self, *_):
        pass


class Storage:
    def __init__(self, layout, habit):
        self.blobs, self.habit = Path(layout, "blobs/sha256"), habit
        self.top = json.loads(Path(layout, "index.json").read_text())["manifests"][0]["digest"]
        self.numbers, self.lock = itertools.count(), threading.Lock()
        self.open, self.most_open, self.asked = set(), 0, []


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def storage(host, layout, habit=lambda exchange: False):
    """Serves on the simulated host's loopback, or with no host on ours."""
    served = Storage(layout, habit)
    with host.network() if host else nullcontext():
        server = _Server(("127.0.0.1", 0), Exchange)
        server.storage, served.address = served, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    served.image = f"{served.address}/app"
    with server:
        try:
            yield served
        finally:
            server.shutdown()
