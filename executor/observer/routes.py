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
from executor.handles.task import logs
from executor.handles.task.live import ask_usage, live_tasks
from executor.observer import (
    host_view,
    metrics,
    peers,
    queue_views,
    sandbox_view,
    task_views,
    usage,
)
from executor.observer.cached import Cached
from executor.observer.catalog import Catalog
from executor.observer.inventory import HostGpus, Trouble
from executor.observer.usage_view import Period
from executor.observer.watch import Watch
from executor.scheduler.protocol import Away
from executor.state.history import Summary
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Invalid, one_line

STATIC = Path(__file__).with_name("static")

T = TypeVar("T")
_CHUNK, _LONGEST_READ = 256 << 10, 1 << 20
_LONGEST_SEARCH, _MOST_GROUPS = 200, 500
# A page waits only this briefly for a fresh answer, since it soon asks again. Prometheus waits longer.
_GLANCE, _PATIENCE, _SCRAPE_PATIENCE = 0.3, 2.0, 5.0


def _plain(value: object) -> int:
    """Sends the sizes in the commands' entries as bytes."""
    if not isinstance(value, Size):
        raise NotImplementedError(f"{type(value).__name__} cannot be sent as JSON")
    return int(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def as_json(value: Mapping[str, Any], status: int = 200) -> web.Response:
    """Makes a JSON response that also has this host's time, because the browser's clock may differ."""
    body = _encode({**value, "now": time.time()})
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


def _page_number(request: web.Request) -> int:
    return _number(request, "page", 1, 1, 10**6)


def _with_its_age(cached: Cached[Any], value: object) -> dict[str, Any]:
    trouble = cached.failure and Trouble.of(cached.failure)
    return {"value": value, "at": cached.at, "is_current": cached.is_current, "trouble": trouble}


def _period(request: web.Request) -> Period:
    query, now = request.query, time.time()
    since = usage.moment(query.get("since") or "7d", now)
    until = min(usage.moment(query["until"], now), now) if query.get("until") else now
    if since >= until:
        raise Invalid("the period ends before it begins, or has not begun", "Choose other days.", EXIT_USAGE)
    usage.grouping(by := query.get("by", "user"))
    return Period(by, since, until, _number(request, "zone", 0, -1440, 1440))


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
        # By default a part of a path may hold no brace, and a task's name may.
        task, job = "/task/{task:[^/]+}", "/job/{job:[^/]+}"
        pages = "/", "/tasks", "/queue", "/usage", "/cluster", job, task, task + "/{tab:logs|files|}"
        return [
            *(web.get(path, self.page) for path in pages),
            web.get("/api/site", self.site),
            web.get("/api/host", self.host),
            web.get("/api/tasks", self.tasks),
            web.get(f"/api{task}", self.task),
            web.get(f"/api{task}/log", self.log),
            web.get(f"/api{task}/search", self.search),
            web.get(f"/api{task}/files", self.files),
            web.get("/api/queue", self.queue),
            web.get(f"/api{job}", self.job),
            web.get("/api/usage", self.usage),
            web.get("/api/cluster", self.cluster),
            web.get("/download/{task}/log", self.download_log, allow_head=False),
            web.get("/download/{task}/file", self.download_file, allow_head=False),
            web.get("/usage.csv", self.usage_csv),
            web.get(peers.PATH, self.report_to_peer),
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

    async def host(self, request: web.Request) -> web.Response:
        watch = self._watch
        await watch.tasks.get()
        found = await watch.host_gpus(_GLANCE)
        spans = {uuid: list(each) for uuid, each in watch.spans.items()}
        seconds = _number(request, "range", 300, 60, 86400)
        view = await to_thread(
            host_view.host, self.catalog, self._state_dir, found or HostGpus(), spans, seconds
        )
        findings = None
        if found:
            # Findings from before a fault would contradict the rest of the page.
            faults = [gpu["fault"] for gpu in view["gpus"]]
            await watch.doctor.get(key=(key := (found.driver, found.trouble, found.config_trouble, faults)))
            findings = watch.doctor.value if watch.doctor.tried_for == key else None
        doctor = _with_its_age(watch.doctor, findings)
        return as_json(view | {"is_pending": found is None, "read_at": watch.gpus.at, "doctor": doctor})

    async def tasks(self, request: web.Request) -> web.Response:
        words, state, *rest = (
            request.query.get(key, "") for key in ("q", "state", "since", "until", "by", "is")
        )
        search = task_views.Search(words, state, "gpus" in request.query, *rest)
        return as_json(await to_thread(task_views.tasks, self.catalog, search, _page_number(request)))

    async def task(self, request: web.Request) -> web.Response:
        watch, with_series = self._watch, "series" in request.query
        if with_series:
            await watch.tasks.get(_GLANCE)
        found = watch.gpus.value or await watch.host_gpus(0) or HostGpus()
        points = {task_id: list(each) for task_id, each in watch.points.items()}
        view = await to_thread(task_views.task, self.catalog, request.match_info["task"], points, with_series)
        return as_json(
            view | {"gpus": {gpu.uuid: {"label": gpu.label, "model": gpu.model} for gpu in found.gpus}}
        )

    async def _open(
        self, request: web.Request, stack: ExitStack, opened: Callable[[Summary], AbstractContextManager[T]]
    ) -> T:
        name = request.match_info["task"]
        return await to_thread(lambda: stack.enter_context(opened(self.catalog.summary(name))))

    async def _open_log(self, request: web.Request, stack: ExitStack) -> window.Window:
        def opened(task: Summary) -> AbstractContextManager[window.Window]:
            if (log := _log_named(task, request.query)) != EXECUTORS_LOG:
                logs.check_are_kept(task)
            return window.opened(task, log)

        return await self._open(request, stack, opened)

    async def log(self, request: web.Request) -> web.Response:
        query, length = request.query, _number(request, "length", window.WINDOW, window.WINDOW, _LONGEST_READ)

        def read(log: window.Window) -> dict[str, Any]:
            if "after" in query:
                return log.after(log.position(query["after"]), length)
            return log.before(log.position(query["before"]) if "before" in query else log.size, length)

        # This is asked before the log is opened, so that a complete log is read with its last lines.
        task = await to_thread(self.catalog.summary, request.match_info["task"])
        is_complete = await to_thread(logs.are_complete, task.id, self._state_dir)
        with ExitStack() as stack:
            piece = await to_thread(read, await self._open_log(request, stack))
        return as_json(piece | {"is_complete": is_complete})

    async def search(self, request: web.Request) -> web.Response:
        query = request.query
        if not 0 < len(words := query.get("q", "")) <= _LONGEST_SEARCH:
            raise Invalid(f"a search takes from 1 to {_LONGEST_SEARCH} characters", "Change it.", EXIT_USAGE)

        def find(log: window.Window) -> dict[str, Any]:
            end = log.position(query["before"]) if "before" in query else log.size
            return log.search(words.encode(errors="replace"), end or 0) | {
                "is_cut": end is None or log.has_older
            }

        with ExitStack() as stack:
            return as_json(await to_thread(find, await self._open_log(request, stack)))

    async def download_log(self, request: web.Request) -> web.StreamResponse:
        parts = request.match_info["task"], *(request.query.get(key) for key in ("process", "run", "stream"))
        with ExitStack() as stack:
            log = await self._open_log(request, stack)
            return await _send(request, "-".join(filter(None, parts)) + ".log", log.size, log.read)

    async def files(self, request: web.Request) -> web.Response:
        summary = await to_thread(self.catalog.summary, request.match_info["task"])
        path = sandbox_view.path_in(request.query.get("path", ""))
        return as_json(await to_thread(sandbox_view.describe, summary, path, _page_number(request)))

    async def download_file(self, request: web.Request) -> web.StreamResponse:
        path = sandbox_view.path_in(request.query.get("path", ""))
        with ExitStack() as stack:
            fd = await self._open(request, stack, partial(sandbox_view.opened, path=path))
            name, size = os.path.basename(path), os.fstat(fd).st_size
            return await _send(request, name, size, lambda start, end: os.pread(fd, end - start, start))

    async def queue(self, request: web.Request) -> web.Response:
        view = None
        if found := await self._watch.queue.get(_PATIENCE):
            view = await to_thread(
                queue_views.queue, found, request.query.get("q", ""), _page_number(request)
            )
        return as_json(_with_its_age(self._watch.queue, view))

    async def job(self, request: web.Request) -> web.Response:
        here = {row.mesos_task_id for row in await to_thread(self.catalog.rows)}
        chosen = request.match_info["job"], _page_number(request)
        return as_json(
            await to_thread(queue_views.job, self._state_dir, *chosen, here) | {"port": self._watch.port}
        )

    async def usage(self, request: web.Request) -> web.Response:
        rows = (report := await self._watch.usage(_period(request)))["rows"]
        return as_json(
            report | {"rows": rows[:_MOST_GROUPS], "groups": len(rows), "is_roots": os.geteuid() == 0}
        )

    async def usage_csv(self, request: web.Request) -> web.Response:
        report = await self._watch.usage(period := _period(request))
        if report["lacking"]:
            # A file cannot carry the page's warning.
            raise Away(report["lacking"], "")
        body = usage.as_csv(period.by, report["rows"]).encode()
        return web.Response(body=body, headers=_attachment("gpu-hours.csv"))

    async def cluster(self, request: web.Request) -> web.Response:
        watch = self._watch
        if not (watch.cluster and watch.agents_gpus):
            return as_json({"master": None})
        if cluster := await watch.cluster.get(_GLANCE if watch.cluster.is_current else _PATIENCE):
            active = [agent["id"] for agent in cluster["agents"] if agent["state"] == "active"]
            reports = await watch.agents_gpus.get(0 if watch.agents_gpus.is_current else _PATIENCE, active)
            known = reports if reports and watch.agents_gpus.is_current else {}
            agents = [
                agent | {"withheld": peers.withheld(agent, known[agent["id"]])}
                if agent["id"] in known
                else agent
                for agent in cluster["agents"]
            ]
            cluster = cluster | {"agents": agents}
        return as_json(_with_its_age(watch.cluster, cluster) | {"master": watch.master, "port": watch.port})

    async def report_to_peer(self, request: web.Request) -> web.Response:
        return web.Response(
            body=msgspec.json.encode(await self._watch.own_report()), content_type="application/json"
        )

    async def metrics(self, request: web.Request) -> web.Response:
        found = await self._watch.host_gpus(_SCRAPE_PATIENCE) or HostGpus(trouble=Trouble("no answer yet"))
        # A scheduler that is stuck must not cost the scrape its other metrics.
        queue = await self._watch.queue.get(_PATIENCE)
        rows = queue.rows if queue and self._watch.queue.is_current else None

        def render() -> bytes:
            tasks = live_tasks(self._state_dir)
            usages, _ = ask_usage([task.id for task in tasks], self._state_dir)
            return metrics.render(self._state_dir, found, rows, tasks, usages).encode()

        return web.Response(
            body=await to_thread(render), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )
