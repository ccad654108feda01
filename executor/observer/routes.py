"""The observer's addresses. Each is a GET, and none changes anything."""

import os
import re
import time
from asyncio import to_thread
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from aiohttp import web

from executor import __version__
from executor.handles.contract import Absent
from executor.handles.logs import window
from executor.handles.logs.names import EXECUTORS_LOG, STREAMS, Log, log_of
from executor.handles.task.live import ask_usage, live_tasks
from executor.observer import metrics, sandbox_view, usage, views
from executor.observer.cached import Cached
from executor.observer.catalog import Catalog
from executor.observer.inventory import HostGpus
from executor.observer.probe import GpuReading
from executor.observer.watch import Watch
from executor.state.history import Summary
from isolators.errors import EXIT_USAGE, Invalid, one_line
from isolators.leasing.quarantine import Quarantine

STATIC = Path(__file__).with_name("static")

T = TypeVar("T")
_CHUNK = 256 << 10
_LONGEST_SEARCH = 200
# A page waits only this briefly for a fresh answer, since it soon asks again. Prometheus waits longer.
_GLANCE, _SCRAPE_PATIENCE = 0.3, 5.0


def as_json(value: Mapping[str, Any], status: int = 200) -> web.Response:
    """Makes a JSON response that also has this host's time, because the browser's clock may differ."""
    body = msgspec.json.encode({**value, "now": time.time()})
    return web.Response(status=status, body=body, content_type="application/json")


def _log_named(task: Summary, query: Mapping[str, str]) -> Log:
    stream, process, run = query.get("stream", "stdout"), query.get("process"), query.get("run", "0")
    if stream == "executor":
        return EXECUTORS_LOG
    if stream not in STREAMS or (
        process and not (process in task.processes and re.fullmatch("[0-9]{1,9}", run))
    ):
        raise Absent("the task has no such log", "Choose one from its page.")
    return log_of(stream, process, int(run) if process else 0)


def _number(request: web.Request, key: str, default: int, least: int, most: int) -> int:
    text = request.query.get(key, "")
    return min(max(int(text), least), most) if re.fullmatch("-?[0-9]{1,9}", text) else default


def _with_its_age(cached: Cached[Any]) -> dict[str, Any]:
    failure = cached.failure
    return {
        "value": cached.value,
        "at": cached.at,
        "problem": failure and failure.problem,
        "remedy": failure and failure.remedy,
    }


def _gpus_in(cached: Cached[GpuReading]) -> HostGpus | None:
    if cached.failure:
        return HostGpus(problem=cached.failure.problem, remedy=cached.failure.remedy)
    return cached.value.host if cached.value else None


def _attachment(name: str) -> dict[str, str]:
    """Returns the headers that make a browser save a response, and never show it as a page."""
    disposition = f"attachment; filename*=UTF-8''{quote(one_line(name), safe='')}"
    return {"Content-Type": "application/octet-stream", "Content-Disposition": disposition}


async def _send(
    request: web.Request, name: str, size: int, read: Callable[[int, int], bytes]
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_attachment(name))
    response.content_length = size
    with suppress(ConnectionError):
        await response.prepare(request)
        sent = 0
        while sent < size and (data := await to_thread(read, sent, min(sent + _CHUNK, size))):
            await response.write(data)
            sent += len(data)
        if sent < size:
            # The file has been cut short meanwhile, and the browser must not wait for the rest.
            response.force_close()
    return response


class Routes:
    """The handler of each of the observer's addresses."""

    def __init__(self, state_dir: str, watch: Watch) -> None:
        self._state_dir, self._watch, self.catalog = state_dir, watch, Catalog(state_dir)
        self._page = (STATIC / "index.html").read_bytes()

    def table(self) -> list[web.AbstractRouteDef]:
        pages = "/", "/tasks", "/usage", "/cluster", "/task/{task}", "/task/{task}/{tab:logs|files|}"
        return [
            *(web.get(path, self.page) for path in pages),
            web.get("/api/site", self.site),
            web.get("/api/host", self.host),
            web.get("/api/tasks", self.tasks),
            web.get("/api/task/{task}", self.task),
            web.get("/api/task/{task}/log", self.log),
            web.get("/api/task/{task}/search", self.search),
            web.get("/api/task/{task}/files", self.files),
            web.get("/api/usage", self.usage),
            web.get("/api/cluster", self.cluster),
            web.get("/download/{task}/log", self.download_log, allow_head=False),
            web.get("/download/{task}/file", self.download_file, allow_head=False),
            web.get("/usage.csv", self.usage_csv),
            web.get("/metrics", self.metrics),
            web.static("/static", STATIC),
        ]

    async def page(self, request: web.Request) -> web.Response:
        status = 200
        if name := request.match_info.get("task"):
            try:
                await to_thread(self.catalog.find, name)
            except Absent:
                status = 404
        return web.Response(status=status, body=self._page, content_type="text/html")

    async def site(self, request: web.Request) -> web.Response:
        return as_json({"host": one_line(os.uname().nodename), "version": __version__})

    async def _quarantines(self) -> object:
        return await to_thread(Quarantine(self._state_dir).faults)

    async def host(self, request: web.Request) -> web.Response:
        watch, quarantines = self._watch, await self._quarantines()
        await watch.tasks.get()
        await watch.sampled_gpus.get(_GLANCE if watch.sampled_gpus.value is None else 0, quarantines)
        if found := _gpus_in(watch.sampled_gpus):
            await watch.doctor.get(key=(found.driver, found.problem, [gpu.fault for gpu in found.gpus]))
        spans = {uuid: list(each) for uuid, each in watch.spans.items()}
        seconds = _number(request, "range", 300, 60, 86400)
        view = await to_thread(views.host, self.catalog, self._state_dir, found or HostGpus(), spans, seconds)
        return as_json(view | {"is_pending": found is None, "doctor": _with_its_age(watch.doctor)})

    async def tasks(self, request: web.Request) -> web.Response:
        query, page = request.query, _number(request, "page", 1, 1, 10**6)
        chosen = query.get("q", ""), query.get("state", "all"), "gpus" in query
        return as_json(await to_thread(views.tasks, self.catalog, *chosen, page))

    async def task(self, request: web.Request) -> web.Response:
        watch, with_series = self._watch, "series" in request.query
        if with_series:
            await watch.tasks.get(_GLANCE)
        reading = watch.sampled_gpus.value or watch.gpus.value or await watch.gpus.get()
        points = {task_id: list(each) for task_id, each in watch.points.items()}
        view = await to_thread(views.task, self.catalog, request.match_info["task"], points, with_series)
        gpus = {
            gpu.uuid: {"label": gpu.label, "model": gpu.model}
            for gpu in (reading.host.gpus if reading else ())
        }
        return as_json(view | {"gpus": gpus})

    async def _open(
        self, request: web.Request, stack: ExitStack, opened: Callable[[Summary], AbstractContextManager[T]]
    ) -> T:
        name = request.match_info["task"]
        return await to_thread(lambda: stack.enter_context(opened(self.catalog.summary(name))))

    async def _open_log(self, request: web.Request, stack: ExitStack) -> window.Window:
        return await self._open(
            request, stack, lambda task: window.opened(task, _log_named(task, request.query))
        )

    async def log(self, request: web.Request) -> web.Response:
        with ExitStack() as stack:
            log, query = await self._open_log(request, stack), request.query
            if "after" in query:
                return as_json(await to_thread(log.after, log.position(query["after"])))
            return as_json(
                await to_thread(log.before, log.position(query["before"]) if "before" in query else log.size)
            )

    async def search(self, request: web.Request) -> web.Response:
        if not 0 < len(words := request.query.get("q", "")) <= _LONGEST_SEARCH:
            raise Invalid(f"a search takes from 1 to {_LONGEST_SEARCH} characters", "Change it.", EXIT_USAGE)
        with ExitStack() as stack:
            log, query = await self._open_log(request, stack), request.query
            end = log.position(query["before"]) if "before" in query else log.size
            return as_json(await to_thread(log.search, words.encode(errors="replace"), end))

    async def download_log(self, request: web.Request) -> web.StreamResponse:
        parts = request.match_info["task"], *(request.query.get(key) for key in ("process", "run", "stream"))
        with ExitStack() as stack:
            log = await self._open_log(request, stack)
            return await _send(request, "-".join(filter(None, parts)) + ".log", log.size, log.read)

    async def files(self, request: web.Request) -> web.Response:
        summary = await to_thread(self.catalog.summary, request.match_info["task"])
        path = sandbox_view.path_in(request.query.get("path", ""))
        return as_json(await to_thread(sandbox_view.describe, summary, path))

    async def download_file(self, request: web.Request) -> web.StreamResponse:
        path = sandbox_view.path_in(request.query.get("path", ""))
        with ExitStack() as stack:
            fd = await self._open(request, stack, partial(sandbox_view.opened, path=path))
            name, size = os.path.basename(path), os.fstat(fd).st_size
            return await _send(request, name, size, lambda start, end: os.pread(fd, end - start, start))

    def _period(self, request: web.Request) -> tuple[str, str, str, str, int]:
        query, zone = request.query, _number(request, "zone", 0, -1440, 1440)
        return (
            self._state_dir,
            query.get("by", "user"),
            query.get("since", "7d"),
            query.get("until", ""),
            zone,
        )

    async def usage(self, request: web.Request) -> web.Response:
        return as_json(await to_thread(views.usage_report, *self._period(request)))

    async def usage_csv(self, request: web.Request) -> web.Response:
        report, _, _ = await to_thread(views.hours, *self._period(request))
        return web.Response(
            body=usage.as_csv(report.by, report.rows()).encode(), headers=_attachment("gpu-hours.csv")
        )

    async def cluster(self, request: web.Request) -> web.Response:
        if not (cluster := self._watch.cluster):
            return as_json({"master": None})
        await cluster.get(_GLANCE)
        port = request.transport.get_extra_info("sockname")[1] if request.transport else None
        return as_json(_with_its_age(cluster) | {"master": self._watch.master, "port": port})

    async def metrics(self, request: web.Request) -> web.Response:
        await self._watch.gpus.get(_SCRAPE_PATIENCE, await self._quarantines())
        found = _gpus_in(self._watch.gpus) or HostGpus(problem="the driver has not answered")

        def render() -> bytes:
            tasks = live_tasks(self._state_dir)
            usages, _ = ask_usage([task.id for task in tasks], self._state_dir)
            return metrics.render(self._state_dir, found, tasks, usages).encode()

        return web.Response(
            body=await to_thread(render), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )
