"""A bare Mesos framework that launches the TaskInfos it is given, and records what it hears of them."""

import json
import queue
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from executor.mesos.wire import TERMINAL_STATES, TaskStatus
from executor.scheduler.policy.amounts import capacity
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.wire import Offer
from executor.scheduler.pools.mesos.resources import OfferedResources
from executor.scheduler.store.records import Destination
from executor.simulator.mesos.daemons import MASTER
from executor.testing.host import GpuHost
from executor.testing.waiting import eventually
from isolators.errors import Failure

Json = Mapping[str, Any]

_AT_ONCE = {"refuse_seconds": 0}


class RecordedTask:
    """A task that was launched, and each of its status updates so far."""

    def __init__(self, framework: "RecordingFramework", task_id: str, executor_id: str) -> None:
        self._framework, self.id, self.executor_id = framework, task_id, executor_id
        self.updates: list[TaskStatus] = []
        self.accepted = self.heard = time.perf_counter()
        """When the task was launched, and when its last update came, by `time.perf_counter`."""

    @property
    def states(self) -> list[str]:
        return [update.state for update in self.updates]

    def until(self, *states: str, seconds: float = 60) -> TaskStatus:
        """Waits for the first update in one of these states, and returns it.

        The test fails if the task ends in another state. With no state named, the wait is for the task's
        end."""
        wanted = {*states, *TERMINAL_STATES}
        try:
            found = eventually(
                lambda: next((u for u in self.updates if u.state in wanted), None), "", seconds
            )
        except AssertionError:
            raise AssertionError(f"after {seconds:g} s, {self.id} has been only {self.states}") from None
        if states and found.state not in states:
            raise AssertionError(f"{found.state}: {found.message}\n{self.read('stderr')}")
        return found

    @property
    def sandbox(self) -> Path:
        """The sandbox of the task's executor. Until the agent has made it, this path does not exist."""
        runs = self._framework.host.folder.glob(f"agent/slaves/*/frameworks/{self._framework.id}/executors/*")
        found = next((run for run in runs if run.name == self.executor_id), Path("/nonexistent"))
        return (found / "runs/latest").resolve()

    def read(self, name: str) -> str:
        """Returns the text of a file in the sandbox, such as `stdout`, or "" if there is none yet."""
        return path.read_text(errors="replace") if (path := self.sandbox / name).exists() else ""

    def wait_for_output(self, text: str) -> None:
        eventually(lambda: text in self.read("stdout"), f"{text!r} on stdout")

    def kill(self, grace: float | None = None) -> None:
        """Asks Mesos to kill the task, with `grace` seconds between the stop signal and SIGKILL if given."""
        policy = {} if grace is None else {"kill_policy": {"grace_period": {"nanoseconds": int(grace * 1e9)}}}
        self._framework.call("KILL", {"task_id": {"value": self.id}, **policy})


class RecordingFramework:
    """A Mesos framework for tests, which records and acknowledges every status update.

    Offers and TaskInfos are dicts, as in the JSON of the Mesos v1 API."""

    def __init__(self, host: GpuHost, **info: object) -> None:
        self.host, self._master = host, Master(Destination(master=MASTER))
        capabilities = [{"type": "GPU_RESOURCES"}, {"type": "TASK_KILLING_STATE"}]
        self._info = {
            "user": "root",
            "name": "test",
            "checkpoint": True,
            "capabilities": capabilities,
            **info,
        }
        self._tasks: dict[str, RecordedTask] = {}
        self._rescinded: set[str] = set()
        self._is_closed = False
        self.subscribe()

    @property
    def id(self) -> str:
        return self._master.framework_id or ""

    def subscribe(self) -> None:
        """Subscribes to the master. A new framework has done so; call this after the master restarts."""
        if self._is_closed:
            return
        self._offers: queue.Queue[Offer] = queue.Queue()
        answers: queue.Queue[object] = queue.Queue()
        with self.host.network():
            threading.Thread(target=self._listen, args=[answers], daemon=True).start()
        if refusal := answers.get(timeout=60):
            raise AssertionError(f"the framework cannot subscribe: {refusal}")

    def _listen(self, answers: "queue.Queue[object]") -> None:
        try:
            for event in self._master.events(self._info):
                if event.subscribed or event.error:
                    answers.put(event.error and event.error.message)
                for offer in event.offers.offers if event.offers else ():
                    self._offers.put(offer)
                if event.rescind:
                    self._rescinded.add(event.rescind.offer_id.value)
                if event.update:
                    self._hear(event.update.status)
        except Failure as failure:
            answers.put(failure)

    def _hear(self, status: TaskStatus) -> None:
        if task := self._tasks.get(status.task_id.value):
            task.heard = time.perf_counter()
            if not status.uuid or all(status.uuid != earlier.uuid for earlier in task.updates):
                task.updates.append(status)
        if status.uuid:
            ids = {"agent_id": status.agent_id, "task_id": status.task_id, "uuid": status.uuid}
            self._master.call("ACKNOWLEDGE", ids)

    def call(self, kind: str, body: Json | None = None) -> None:
        """Makes any call of the scheduler API, such as RECONCILE."""
        with self.host.network():
            self._master.call(kind, body)

    def close(self) -> None:
        """Tears the framework down, which kills its tasks."""
        self._is_closed = True
        with suppress(Failure):
            self.call("TEARDOWN")

    def offer(self, seconds: float = 60, **needs: float) -> dict[str, Any]:
        """Waits for an offer with at least these resources, as in `offer(gpus=1)`, and declines others."""
        deadline, best = time.monotonic() + seconds, "there was none"
        with suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                offer = self._offers.get(timeout=left)
                free = OfferedResources(offer.resources).free
                if offer.id.value not in self._rescinded and capacity(free, needs):
                    return dict(json.loads(msgspec.json.encode(offer)))
                best = f"the last had {dict(free)}"
                self.call("DECLINE", {"offer_ids": [offer.id], "filters": _AT_ONCE})
        raise AssertionError(f"in {seconds:g} s no offer had {needs}; {best}")

    def record(self, task_id: str, executor_id: str | None = None) -> RecordedTask:
        """Starts recording the updates of a task that you are about to launch through `accept`."""
        task = self._tasks[task_id] = RecordedTask(self, task_id, executor_id or task_id)
        return task

    def accept(self, offer: Json, *operations: Json) -> None:
        self.call("ACCEPT", {"offer_ids": [offer["id"]], "operations": operations, "filters": _AT_ONCE})

    def launch(self, offer: Json, task_info: Json) -> RecordedTask:
        """Launches one TaskInfo on the offer, and returns the task, whose updates are recorded."""
        executor_id = task_info.get("executor", {}).get("executor_id", {}).get("value")
        task = self.record(task_info["task_id"]["value"], executor_id)
        self.accept(offer, {"type": "LAUNCH", "launch": {"task_infos": [task_info]}})
        return task
