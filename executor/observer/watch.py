"""What the observer learns by asking: of the driver, of supervisors and of the master.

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
from typing import TypeVar

import msgspec

from executor.doctor.findings import Finding
from executor.handles.task.live import ask_usage, live_tasks
from executor.observer.cached import Cached
from executor.observer.probe import GpuReading
from executor.observer.series import Span
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.cluster_view import AgentView, read_cluster
from executor.scheduler.store.records import Destination
from executor.state.traces import Point
from isolators.errors import ASK_DOCTOR, Failure, brief

T = TypeVar("T")

_GPUS_SECONDS, _DOCTOR_SECONDS, _TASKS_SECONDS, _CLUSTER_SECONDS = 10.0, 600.0, 3.0, 4.0
_PROBE_PATIENCE = 180.0
_MOST_SPANS, _MOST_POINTS, _MOST_TASKS = 720, 360, 64


class Watch:
    """The observer's cached answers, and the samples that it has taken itself."""

    def __init__(self, state_dir: str, config_files: Sequence[str], master: Destination | None) -> None:
        self._arguments, self._state_dir = (state_dir, *config_files), state_dir
        self.gpus = Cached("list the GPUs", partial(self._probe, "gpus", GpuReading), _GPUS_SECONDS)
        self.sampled_gpus = Cached("sample the GPUs", self._sample_gpus, _GPUS_SECONDS)
        self.doctor = Cached("check the host", partial(self._probe, "doctor", list[Finding]), _DOCTOR_SECONDS)
        self.tasks = Cached("sample the tasks", self._sample_tasks, _TASKS_SECONDS)
        self.master = master.master if master else None
        self.cluster: Cached[list[AgentView]] | None = None
        if master:
            ask = partial(asyncio.to_thread, read_cluster, Master(master))
            self.cluster = Cached("ask the master", ask, _CLUSTER_SECONDS)
        self.spans: dict[str, deque[Span]] = {}
        """The use of GPUs that no task's monitor was sampling, by UUID."""
        self.points: dict[str, deque[Point]] = {}
        """The samples of tasks with no GPU, by id. Their supervisors take none."""

    async def _probe(self, question: str, kind: type[T]) -> T:
        command = sys.executable, "-Pm", "executor.observer.probe", question, *self._arguments
        child = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
        try:
            output, errors = await asyncio.wait_for(child.communicate(), _PROBE_PATIENCE)
        except TimeoutError:
            raise Failure(f"the driver did not answer in {_PROBE_PATIENCE:g} s", ASK_DOCTOR) from None
        finally:
            with suppress(ProcessLookupError):
                child.kill()
        if child.returncode:
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise Failure(
                f"cannot ask the driver: {brief(last_line) or 'the process was killed'}", ASK_DOCTOR
            )
        return msgspec.json.decode(output, type=kind)

    async def _sample_gpus(self) -> GpuReading:
        reading, now = await self._probe("samples", GpuReading), time.time()
        for sample in reading.samples:
            spans = self.spans.setdefault(sample.uuid, deque(maxlen=_MOST_SPANS))
            began = spans[-1].ended if spans and now - spans[-1].ended < 3 * _GPUS_SECONDS else now - 1
            spans.append(Span(began, now, sample.utilization, sample.memory_used))
        return reading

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
