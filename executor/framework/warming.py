"""Has agents store an image ahead of its jobs, with one short task on each that holds no GPU.

This is no job: nothing is recorded or resumed. If the client dies, the master ends the tasks a minute later,
and the layers that they have finished stay stored."""

import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from executor.backends.oci.spec import INIT_PATH
from executor.framework import attributes, launcher, placement
from executor.framework.client import Master
from executor.framework.cluster_view import AgentView, read_cluster
from executor.framework.instance import ENDING_STATES
from executor.framework.locality import image_labels
from executor.framework.offers import Lot
from executor.framework.orders import submitter_name
from executor.framework.subscription import Subscription, framework_info
from executor.framework.task_builder import Deployment, Member, TaskBuilder, demand_of
from executor.framework.wire import Offer, SchedulerEvent
from executor.job.model import Job
from executor.mesos.wire import Id, TaskStatus
from isolators.base import storage
from isolators.errors import Failure

COMMAND = INIT_PATH, "--version"
"""Every container has the init, so this ends at once in any image."""

_FAILOVER_SECONDS = 60
# A master sends a heartbeat every 15 s.
_SILENCE_SECONDS = 180.0
_TICK_SECONDS = 0.2


class Warmed(NamedTuple):
    hostname: str
    problem: str | None = None


def fitting_agents(master: Master, job: Job, gpus: int) -> list[AgentView]:
    """Those that could run the job with that many GPUs, however busy they are now."""
    constraints = attributes.constraints_of(job)
    found = [
        agent
        for agent in read_cluster(master)
        if agent.state == "active"
        and agent.gpus >= gpus
        and all(c.holds(agent.attributes) for c in constraints)
    ]
    if not found:
        wanted = ", ".join([*map(str, constraints), *[f"{gpus} GPUs"] * bool(gpus)])
        raise Failure(
            f"there is no active agent{f' with {wanted}' * bool(wanted)}",
            "Check the cluster, or ask for less.",
        )
    return found


class Warming:
    """A framework that lasts until each of some agents has run the job once."""

    def __init__(self, master: Master, job: Job, deployment: Deployment, agents: Sequence[AgentView]) -> None:
        self._master, self._demand = master, demand_of(job)
        self._builder = TaskBuilder(job, deployment, can_relaunch=False, labels=image_labels(job))
        self._id = f"pull-{storage.random_name()}"
        self._waiting = {agent.id: agent for agent in agents}
        self._why_waiting: dict[str, str] = {}
        self._launched: dict[str, AgentView] = {}

    def _call(self, kind: str, body: dict[str, Any] | None = None) -> None:
        """What is lost is found out by subscribing again."""
        try:
            self._master.call(kind, body)
        except Failure:
            self._master.hang_up()

    def _on_offers(self, offers: Sequence[Offer]) -> None:
        for agent_id in dict.fromkeys(offer.agent_id.value for offer in offers):
            lot = Lot.of([offer for offer in offers if offer.agent_id.value == agent_id])
            answer = {"offer_ids": [offer.id for offer in lot.offers], "filters": launcher.FILTERS}
            if why := placement.shortfall(self._demand, 1, [lot.room], "offer"):
                self._why_waiting[agent_id] = why
            if why or agent_id not in self._waiting:
                self._call("DECLINE", answer)
                continue
            task_id = f"{self._id}.{len(self._waiting)}"
            self._launched[task_id], first = self._waiting.pop(agent_id), lot.offers[0]
            tasks = self._builder.build([Member(task_id, 0, first, lot.pool, launcher.local_executor(first))])
            if not self._waiting:
                self._call("SUPPRESS")
            self._call(
                "ACCEPT", answer | {"operations": [{"type": "LAUNCH", "launch": {"task_infos": tasks}}]}
            )

    def _on_status(self, status: TaskStatus) -> Iterator[Warmed]:
        if status.uuid:
            self._call(
                "ACKNOWLEDGE", {"task_id": status.task_id, "agent_id": status.agent_id, "uuid": status.uuid}
            )
        if status.state in ENDING_STATES and (agent := self._launched.pop(status.task_id.value, None)):
            yield Warmed(
                agent.hostname, None if status.state == "TASK_FINISHED" else status.message or status.state
            )

    def _on_event(self, event: SchedulerEvent) -> Iterator[Warmed]:
        if event.subscribed and self._launched:
            tasks = [
                {"task_id": Id(task), "agent_id": Id(agent.id)} for task, agent in self._launched.items()
            ]
            self._call("RECONCILE", {"tasks": tasks})
        elif event.offers:
            self._on_offers(event.offers.offers)
        elif event.update:
            yield from self._on_status(event.update.status)
        elif event.error:
            raise Failure(
                f"the master refused the framework: {event.error.message}", "Ask the cluster's operator."
            )

    def _pass_over_the_rest(self, wait: float) -> Iterator[Warmed]:
        while self._waiting:
            agent_id, agent = self._waiting.popitem()
            why = self._why_waiting.get(agent_id, "its resources are in use, or reserved for another role")
            yield Warmed(agent.hostname, f"no offer fitted within {wait:g} s: {why}")

    def run(self, role: str, wait: float) -> Iterator[Warmed]:
        """Yields each agent as it is done. `wait` is for an offer; a pull has its own bounds on the agent."""
        inbox = queue.SimpleQueue[SchedulerEvent | Failure]()
        self._master.framework_id = self._id
        info = framework_info(
            f"gpuexec image pull ({self._id})", role, self._master.access.principal, submitter_name()
        )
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
            subscription.is_quiet = True
            if has_subscribed:
                self._call("TEARDOWN")
            subscription.close()
