"""Runs one short task on each of some agents, such as a task that stores an image.

These tasks are no job: nothing is recorded or resumed. If the command dies, the master ends them a minute
later.
"""

import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from executor.mesos.wire import Id, TaskStatus
from executor.scheduler.policy import placement
from executor.scheduler.policy.instance import ENDING_STATES
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.subscription import Subscription, framework_info
from executor.scheduler.pools.mesos.api.wire import Offer, SchedulerEvent
from executor.scheduler.pools.mesos.offers import Lot
from isolators.base import storage
from isolators.base.caller import caller
from isolators.errors import Failure

_FILTERS = {"refuse_seconds": 5}
_FAILOVER_SECONDS = 60
# A master sends a heartbeat every 15 s.
_SILENCE_SECONDS = 180.0
_TICK_SECONDS = 0.2


class Done(NamedTuple):
    """How the task on one agent has ended."""

    hostname: str
    task_id: str | None
    """The task's id, or None if the agent had no room for it."""
    problem: str | None = None


class Errands:
    """A framework that lasts until each of some agents has run its task once."""

    def __init__(
        self,
        master: Master,
        kind: str,
        demand: placement.Demand,
        build: Callable[[str, Lot], list[dict[str, Any]]],
        hostnames: Mapping[str, str],
    ) -> None:
        """`build` makes the TaskInfos for a task's id and an offer. `hostnames` is by the agents' ids."""
        self._master, self._demand, self._build = master, demand, build
        self.id, self._hostnames = f"{kind}-{storage.random_name()}", hostnames
        self._waiting = dict(hostnames)
        self._why_waiting: dict[str, str] = {}
        self._launched: dict[str, str] = {}

    def _call(self, kind: str, body: dict[str, Any] | None = None) -> None:
        """Sends a call to the master. If that fails it hangs up, and the next subscription finds what was
        lost."""
        try:
            self._master.call(kind, body)
        except Failure:
            self._master.hang_up()

    def _on_offers(self, offers: Sequence[Offer]) -> None:
        for agent_id in dict.fromkeys(offer.agent_id.value for offer in offers):
            lot = Lot.of([offer for offer in offers if offer.agent_id.value == agent_id])
            answer = {"offer_ids": [offer.id for offer in lot.offers], "filters": _FILTERS}
            if why := placement.shortfall(self._demand, 1, [lot.room], "offer"):
                self._why_waiting[agent_id] = why
            if why or agent_id not in self._waiting:
                self._call("DECLINE", answer)
                continue
            task_id = f"{self.id}.{len(self._waiting)}"
            self._launched[task_id], tasks = agent_id, self._build(task_id, lot)
            del self._waiting[agent_id]
            if not self._waiting:
                self._call("SUPPRESS")
            self._call(
                "ACCEPT", answer | {"operations": [{"type": "LAUNCH", "launch": {"task_infos": tasks}}]}
            )

    def _on_status(self, status: TaskStatus) -> Iterator[Done]:
        if status.uuid:
            self._call(
                "ACKNOWLEDGE", {"task_id": status.task_id, "agent_id": status.agent_id, "uuid": status.uuid}
            )
        if status.state in ENDING_STATES and (agent := self._launched.pop(status.task_id.value, None)):
            problem = None if status.state == "TASK_FINISHED" else status.message or status.state
            yield Done(self._hostnames[agent], status.task_id.value, problem)

    def _on_event(self, event: SchedulerEvent) -> Iterator[Done]:
        if event.subscribed and self._launched:
            tasks = [{"task_id": Id(task), "agent_id": Id(agent)} for task, agent in self._launched.items()]
            self._call("RECONCILE", {"tasks": tasks})
        elif event.offers:
            self._on_offers(event.offers.offers)
        elif event.update:
            yield from self._on_status(event.update.status)
        elif event.error:
            raise Failure(
                f"the master refused the framework: {event.error.message}", "Ask the cluster's operator."
            )

    def _pass_over_the_rest(self, wait: float) -> Iterator[Done]:
        while self._waiting:
            agent_id, hostname = self._waiting.popitem()
            why = self._why_waiting.get(agent_id, "its resources are in use, or reserved for another role")
            yield Done(hostname, None, f"no offer fitted within {wait:g} s: {why}")

    def run(self, name: str, role: str, wait: float) -> Iterator[Done]:
        """Runs the tasks, and yields each agent's result as it comes.

        `wait` limits only the wait for an offer. Each task must bound its own work."""
        inbox = queue.SimpleQueue[SchedulerEvent | Failure]()
        self._master.framework_id = self.id
        info = framework_info(f"gpuexec {name} ({self.id})", role, self._master.access.principal, caller())
        subscription = Subscription(self._master, info | {"failover_timeout": _FAILOVER_SECONDS}, inbox.put)
        began = heard = time.monotonic()
        has_subscribed = False
        try:
            while self._waiting or self._launched:
                with suppress(queue.Empty):
                    if isinstance(event := inbox.get(timeout=_TICK_SECONDS), Failure):
                        raise event
                    heard, has_subscribed = time.monotonic(), True
                    yield from self._on_event(event)
                if time.monotonic() - heard > _SILENCE_SECONDS:
                    raise Failure(
                        f"the master has been away for {_SILENCE_SECONDS:g} s", "Try again when it is back."
                    )
                if has_subscribed and time.monotonic() - began > wait:
                    yield from self._pass_over_the_rest(wait)
        finally:
            subscription.expect_end()
            if has_subscribed:
                self._call("TEARDOWN")
            subscription.close()
