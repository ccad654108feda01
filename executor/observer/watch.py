"""What the observer learns by asking: of the driver, of supervisors, of schedulers and of the master.

It asks only while a page is open or metrics are scraped, so an observer that nobody looks at wakes nothing.
"""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL, PIPE
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from executor.doctor.findings import Finding
from executor.handles.task.live import ask_usage, live_tasks
from executor.observer import peers
from executor.observer.cached import Cached
from executor.observer.cluster import ClusterWatch
from executor.observer.inventory import HostGpus, Trouble
from executor.observer.queue_views import read_queue
from executor.observer.series import Span
from executor.observer.usage_view import Period
from executor.scheduler.store.records import Destination
from executor.state.traces import Point
from isolators.errors import ASK_DOCTOR, Failure, brief
from isolators.gpu.health.judgement import Sample
from isolators.leasing.quarantine import Quarantine

T = TypeVar("T")

_GPUS_SECONDS, _DOCTOR_SECONDS, _TASKS_SECONDS = 10.0, 600.0, 3.0
_QUEUE_SECONDS, _CLUSTER_SECONDS, _PEERS_SECONDS = 1.5, 4.0, 8.0
# The GPUs are asked between scrapes too, so that each scrape finds a fault that is a minute old.
_INTEREST_SECONDS = 150.0
_PROBE_PATIENCE, _REPORT_PATIENCE = 180.0, 3.0
_MOST_SPANS, _MOST_POINTS, _MOST_TASKS = 720, 360, 64


async def _probe(whom: str, kind: type[T], *arguments: str) -> T:
    command = sys.executable, "-Pm", "executor.observer.probe", *arguments
    child = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
    try:
        output, errors = await asyncio.wait_for(child.communicate(), _PROBE_PATIENCE)
    except TimeoutError:
        raise Failure(f"{whom} did not answer in {_PROBE_PATIENCE:g} s", ASK_DOCTOR) from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
    if child.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise Failure(f"cannot ask {whom}: {brief(last_line) or 'the process was killed'}", ASK_DOCTOR)
    return msgspec.json.decode(output, type=kind)


class Watch:
    """The observer's cached answers, and the samples that it has taken itself."""

    def __init__(
        self, state_dir: str, config_files: Sequence[str], master: Destination | None, key: str | None
    ) -> None:
        """`key` is what other agents' observers want of this one."""
        self._arguments, self._state_dir = (state_dir, *config_files), state_dir
        self.gpus = Cached("list the GPUs", self._read_gpus, _GPUS_SECONDS, interest=_INTEREST_SECONDS)
        examine = partial(_probe, "the driver", list[Finding], "doctor", *self._arguments)
        self.doctor = Cached("check the host", examine, _DOCTOR_SECONDS)
        self.tasks = Cached("sample the tasks", self._sample_tasks, _TASKS_SECONDS)
        ask = partial(asyncio.to_thread, read_queue, state_dir)
        self.queue = Cached("ask the scheduler", ask, _QUEUE_SECONDS)
        self.master = master.master if master else None
        self.cluster: Cached[dict[str, Any]] | None = None
        self.agents_gpus: Cached[dict[str, list[peers.GpuReport]]] | None = None
        self.port = 0
        """The port that the observer listens on. Other agents' observers are taken to have the same."""
        if master:
            watch = ClusterWatch(master)
            self.cluster = Cached("ask the master", partial(asyncio.to_thread, watch.read), _CLUSTER_SECONDS)
            ask_agents = partial(self._ask_agents, peers.Peers(watch.master.access, key, self.own_report))
            self.agents_gpus = Cached("ask the agents' observers", ask_agents, _PEERS_SECONDS)
        self.spans: dict[str, deque[Span]] = {}
        """The use of GPUs that no task's monitor was sampling, by UUID."""
        self.points: dict[str, deque[Point]] = {}
        """The samples of tasks with no GPU, by id. Their supervisors take none."""
        self._reporters = asyncio.Semaphore(2)

    async def host_gpus(self, patience: float) -> HostGpus | None:
        """Returns the GPUs, or None until the driver has first answered. It waits only for a stale list."""
        quarantines = await asyncio.to_thread(Quarantine(self._state_dir).faults)
        found = await self.gpus.get(0 if self.gpus.is_current else patience, quarantines)
        if self.gpus.failure:
            return replace(found or HostGpus(), trouble=Trouble.of(self.gpus.failure), is_current=False)
        return found and replace(found, is_current=self.gpus.is_current)

    async def usage(self, period: Period) -> dict[str, Any]:
        question = "usage", self._state_dir, msgspec.json.encode(period).decode()
        async with self._reporters:
            return await _probe("the ledger", dict[str, Any], *question)

    async def own_report(self) -> list[peers.GpuReport]:
        found = await self.host_gpus(_REPORT_PATIENCE)
        return await asyncio.to_thread(peers.report, found, self._state_dir) if found else []

    async def _ask_agents(self, others: peers.Peers) -> dict[str, list[peers.GpuReport]]:
        assert self.cluster and self.cluster.value
        return await others.ask(self.cluster.value["agents"], self.port)

    async def _read_gpus(self) -> HostGpus:
        host, samples = await _probe("the driver", tuple[HostGpus, list[Sample]], "gpus", *self._arguments)
        now = time.time()
        for sample in samples:
            spans = self.spans.setdefault(sample.uuid, deque(maxlen=_MOST_SPANS))
            began = spans[-1].ended if spans and now - spans[-1].ended < 3 * _GPUS_SECONDS else now - 1
            spans.append(Span(began, now, sample.utilization, sample.memory_used))
        return host

    async def _sample_tasks(self) -> None:
        tasks = await asyncio.to_thread(live_tasks, self._state_dir)
        ids = [task.id for task in tasks if task.state != "starting" and not task.gpus][:_MOST_TASKS]
        usages, _ = await asyncio.to_thread(ask_usage, ids, self._state_dir)
        for task_id, usage in usages.items():
            # The task moves to the end, so that the tasks that have been silent longest are dropped first.
            self.points[task_id] = points = self.points.pop(task_id, deque(maxlen=_MOST_POINTS))
            now = time.monotonic(), time.time()
            points.append(Point(*now, _TASKS_SECONDS, usage.cpu_seconds, usage.memory, None, 0, []))
        for task_id in list(self.points)[: -2 * _MOST_TASKS]:
            del self.points[task_id]
