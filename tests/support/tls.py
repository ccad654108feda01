"""The test Mesos has no TLS, so a proxy stands in front of it."""

import asyncio
import ssl
import threading
from contextlib import suppress
from functools import partial

from support.services import openssl


async def _pump(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


async def _relay(target, reader, writer):
    far_reader, far_writer = await asyncio.open_connection(*target.split(":"))
    await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))


class TlsFront:
    def __init__(self, host, folder, ip, targets):
        """Listens at `ip`, on each port of `targets`."""
        names = f"-subj /CN=test -addext subjectAltName=IP:{ip}"
        openssl(folder, f"req -x509 -newkey rsa:2048 -nodes {names} -keyout front.key -out front.pem")
        self.authority, self._ready, self._done = folder / "front.pem", threading.Event(), asyncio.Event()
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(
            self.authority, folder / "front.key"
        )
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(ip, targets, context)])
        with host.network():
            self._thread.start()

    async def _serve(self, ip, targets, context):
        servers = [
            await asyncio.start_server(partial(_relay, to), ip, port, ssl=context)
            for port, to in targets.items()
        ]
        self._loop = asyncio.get_running_loop()
        self._ready.set()
        await self._done.wait()
        for server in servers:
            server.close()

    def __enter__(self):
        assert self._ready.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._done.set)
        self._thread.join()
