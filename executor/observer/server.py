"""Runs the observer's web server until it is told to stop."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from executor.handles.contract import Absent
from executor.observer.gate import Gate, key_for_peers
from executor.observer.routes import STATIC, Routes, as_json
from executor.observer.watch import Watch
from executor.scheduler.protocol import Away
from executor.scheduler.store.records import Destination
from isolators.base import log
from isolators.errors import Failure, Invalid, as_failure, describe_os_error, printable

_THREADS = 8
_STATUSES = {Absent: 404, Invalid: 400, Away: 503}
_HEADERS = {
    # With this policy, a task's text could run nothing and reach nobody even if it did become markup.
    "Content-Security-Policy": "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
}


class Options(NamedTuple):
    """What `gpuexec observer` was told."""

    host: str
    port: int
    token: str | None
    allowed_hosts: Sequence[str]
    state_dir: str
    config_files: Sequence[str]
    master: Destination | None


@web.middleware
async def _as_messages(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except Exception as error:
        failure = as_failure(error, "read it")
        status = next((code for kind, code in _STATUSES.items() if isinstance(failure, kind)), 500)
        if status == 500:
            log.trace(f"serve {request.path!r}", error)
            log.warning("%r: %s", request.path, failure)
        return as_json({"problem": printable(failure.problem), "remedy": failure.remedy}, status)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if request.path.startswith("/static/") else "no-store"


async def _serve(options: Options, announce: Callable[[int], None]) -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, stopped.set)
    watch = Watch(options.state_dir, options.config_files, options.master, key_for_peers(options.token))
    routes = Routes(options.state_dir, watch)
    gate = Gate(options.token, [options.host, *options.allowed_hosts], (STATIC / "locked.html").read_bytes())
    application = web.Application(middlewares=[gate.admit, _as_messages])
    application.add_routes(routes.table())
    application.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, options.host, options.port).start()
    except OSError as error:
        problem = (
            f"cannot listen on {options.host}:{options.port}: {describe_os_error(error).rpartition(': ')[2]}"
        )
        raise Failure(problem, "Choose another address with --listen.") from error
    watch.port = runner.addresses[0][1]
    announce(watch.port)
    # The ledger is read now, so that the first page need not wait for it. That page reports any failure.
    loop.run_in_executor(None, routes.catalog.rows).add_done_callback(asyncio.Future.exception)
    await stopped.wait()
    await runner.cleanup()
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def serve(options: Options, announce: Callable[[int], None]) -> None:
    """Serves until SIGINT or SIGTERM. `announce` is called with the port once that is open."""
    # The server's own log would quote a malformed request, and that may hold the token.
    logging.getLogger("aiohttp.server").disabled = True
    # `asyncio.run` would wait at the end for any thread that is stuck on a network filesystem.
    asyncio.new_event_loop().run_until_complete(_serve(options, announce))
