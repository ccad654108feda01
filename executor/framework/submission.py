"""Runs one job as a framework: takes a fitting offer, shows the task's output, and returns its exit code."""

import logging
import os
import queue
import re
import signal
import socket
import sysconfig
import threading
import time
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from executor.framework import placement, wire
from executor.framework.client import Master, Unreachable, operator_call
from executor.framework.output import SandboxOutput
from executor.framework.task_builder import Deployment, build_task, total_needs
from executor.job import Job
from executor.mesos.wire import TERMINAL_STATES, TaskStatus
from isolators import storage
from isolators.errors import EXIT_LAUNCH_FAILED, Cause, Failure

log = logging.getLogger("gpuexec")

_FAILOVER_SECONDS = 7 * 86400
_TICK_SECONDS = 0.2
# Agents take a moment to register with a new master, and a first offer to be made.
_SETTLE_SECONDS = 2.0
_DECLINE_SECONDS = 1.0
_RESUBSCRIBE_SECONDS = 1.0
_LAUNCH_RETRIES = 30


def _is_this_machine(offer: wire.Offer) -> bool:
    return offer.url.address.ip.startswith("127.") or offer.hostname == socket.gethostname()


class Submission:
    def __init__(self, master: Master, job: Job, deployment: Deployment, wait: float | None) -> None:
        self._master, self._job, self._deployment, self._wait = master, job, deployment, wait
        self._needs = total_needs(job)
        self._inbox: queue.SimpleQueue[wire.SchedulerEvent | Failure | int] = queue.SimpleQueue()
        self._last_offered: dict[str, list[placement.Resource]] = {}
        self._task: dict[str, Any] = {}
        self._output: SandboxOutput | None = None
        self._began = time.monotonic()
        self._explained = False
        self._launch_retries = _LAUNCH_RETRIES
        self._stop_signal: int | None = None
        self._exit_code: int | None = None

    def _listen(self) -> None:
        framework = {
            "user": "root",
            "name": f"gpuexec {self._job.name or ''}".strip(),
            "checkpoint": True,
            "failover_timeout": _FAILOVER_SECONDS,
            "capabilities": [{"type": "GPU_RESOURCES"}, {"type": "TASK_KILLING_STATE"}],
        }
        warned = False
        while True:
            try:
                for event in self._master.events(framework):
                    warned = False
                    self._inbox.put(event)
            except Failure as failure:
                if self._master.framework_id is None or not isinstance(failure, Unreachable):
                    self._inbox.put(failure)
                    return
                if not warned and self._exit_code is None:
                    log.warning("%s; trying again", failure.problem)
                    warned = True
            time.sleep(_RESUBSCRIBE_SECONDS)

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, lambda received, _: self._inbox.put(received))
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            busy = False
            while self._exit_code is None:
                with suppress(queue.Empty):
                    self._handle(self._inbox.get(timeout=0 if busy else _TICK_SECONDS))
                busy = self._tick()
            return self._exit_code
        finally:
            self._exit_code = self._exit_code or 0
            # A teardown kills the task, and a fault in this client is no reason to.
            if self._task:
                log.warning("the task may still be running, under framework %s", self._master.framework_id)
            elif self._master.framework_id:
                self._call("TEARDOWN")

    def _call(self, kind: str, body: dict[str, Any] | None = None) -> None:
        try:
            self._master.call(kind, body)
        except Failure as failure:
            # The stream is down as well, and the next subscription reconciles.
            log.info("%s failed: %s", kind, failure.problem)

    def _handle(self, item: wire.SchedulerEvent | Failure | int) -> None:
        if isinstance(item, Failure):
            raise item
        if isinstance(item, int):
            self._on_signal(item)
        elif item.error:
            raise Failure(
                f"the master refused the framework: {item.error.message}", "Ask the cluster's operator."
            )
        elif item.subscribed:
            if self._task:
                self._call("RECONCILE", {"tasks": [self._task_reference()]})
            if self._task and self._stop_signal:
                self._call("KILL", self._task_reference())
        elif item.offers:
            self._on_offers(item.offers.offers)
        elif item.update:
            self._on_update(item.update.status)

    def _task_reference(self) -> dict[str, Any]:
        return {key: self._task[key] for key in ("task_id", "agent_id")}

    def _on_signal(self, number: int) -> None:
        if self._task and self._stop_signal is None:
            self._stop_signal = number
            self._call("KILL", self._task_reference())
        else:
            self._task, self._exit_code = {}, 128 + number

    def _on_offers(self, offers: tuple[wire.Offer, ...]) -> None:
        self._last_offered |= {offer.agent_id.value: list(offer.resources) for offer in offers}
        fitting = [] if self._task else [o for o in offers if placement.fits(o.resources, self._needs)]
        # The tightest fit leaves whole agents for larger tasks.
        chosen = min(fitting, key=lambda offer: placement.amount(offer.resources, "gpus"), default=None)
        if chosen:
            self._launch(chosen)
        if others := [offer.id for offer in offers if offer is not chosen]:
            self._call("DECLINE", {"offer_ids": others, "filters": {"refuse_seconds": _DECLINE_SECONDS}})

    def _launch(self, offer: wire.Offer) -> None:
        task_id, address = f"gpuexec-{storage.random_name()}", offer.url.address
        beside_us = os.path.join(sysconfig.get_path("scripts"), "gpuexec-executor")
        self._task = build_task(
            self._job,
            self._deployment,
            task_id=task_id,
            agent_id=offer.agent_id.value,
            offered=offer.resources,
            local_executor=beside_us if _is_this_machine(offer) else None,
        )
        agent = f"{address.ip or address.hostname}:{address.port}"
        self._output = SandboxOutput(agent, self._master.framework_id or "", task_id)
        log.info("launching %s on %s", task_id, offer.hostname)
        launch = {"type": "LAUNCH", "launch": {"task_infos": [self._task]}}
        self._call("SUPPRESS")
        try:
            # Once only: a repeat's refusal would look like a launch that never happened.
            self._master.call_once(
                "ACCEPT", {"offer_ids": [offer.id], "operations": [launch], "filters": {"refuse_seconds": 0}}
            )
        except Unreachable:
            self._call("RECONCILE", {"tasks": [self._task_reference()]})
        except Failure:
            self._task = {}
            raise

    def _on_update(self, status: TaskStatus) -> None:
        log.info("%s%s", status.state, f": {status.message}" if status.message else "")
        if self._output and self._task and status.task_id.value == self._task["task_id"]["value"]:
            if status.source == "SOURCE_EXECUTOR":
                self._output.start_at(status)
            if status.state in TERMINAL_STATES:
                self._output.show_rest()
                self._on_end(status, self._output)
        if status.uuid:
            self._call(
                "ACKNOWLEDGE", {"agent_id": status.agent_id, "task_id": status.task_id, "uuid": status.uuid}
            )

    def _on_end(self, status: TaskStatus, output: SandboxOutput) -> None:
        self._task, message, cause = {}, status.message or "", status.label("cause")
        if self._stop_signal and status.state == "TASK_KILLED":
            self._exit_code = 128 + self._stop_signal
        elif cause or status.state == "TASK_FINISHED":
            self._exit_code = int(status.label("exit_code") or 0)
            if cause == Cause.KILLED or output.broken:
                self._exit_code = self._exit_code or 128 + (
                    signal.SIGPIPE if output.broken else signal.SIGTERM
                )
            if (
                cause not in (Cause.TASK, None)
                or status.reason
                or (self._job.processes and self._exit_code)
                or status.healthy is False
                or "the driver reported" in message
            ):
                log.error("%s", message)
        elif not self._stop_signal and self._can_relaunch(status):
            self._call("REVIVE")
        else:
            said = "" if output.started else output.last_error_line()
            raise Failure(
                f"the task ended as {status.state}: {message}{f' ({said})' if said else ''}",
                "Check the job's paths on the agent, and that gpuexec is installed there or "
                "--executor-image is given; the agent's log has more.",
                exit_code=EXIT_LAUNCH_FAILED,
            )

    def _can_relaunch(self, status: TaskStatus) -> bool:
        """Only where the task certainly never ran."""
        folders = self._deployment.host_folders
        absent = [folder for folder in folders if f"'{folder}'" in (status.message or "")]
        if absent and self._deployment.executor_image and status.reason == "REASON_CONTAINER_LAUNCH_FAILED":
            log.info("the agent has no %s, so the executor runs without it", absent[0])
            self._deployment = replace(
                self._deployment, host_folders=tuple(f for f in folders if f not in absent)
            )
            return True
        if re.search(r"Requested \d+ gpus but only \d+ available", status.message or ""):
            # After a teardown the master offers GPUs again before the agent has them back.
            self._launch_retries -= 1
            time.sleep(_DECLINE_SECONDS)
            return self._launch_retries > 0
        return status.reason == "REASON_INVALID_OFFERS"

    def _tick(self) -> bool:
        """Returns whether output is flowing."""
        if self._exit_code is not None or not self._inbox.empty():
            return False
        if self._task and self._output:
            if self._output.broken and self._stop_signal is None:
                self._on_signal(signal.SIGPIPE)
            try:
                return self._output.show_more()
            except Failure as failure:
                log.info("cannot read the task's output: %s", failure.problem)
        elif self._master.framework_id:
            self._check_wait(time.monotonic() - self._began)
        return False

    def _check_wait(self, waited: float) -> None:
        why = placement.shortfall(list(self._last_offered.values()), self._needs, "offer")
        if self._wait is not None and waited > max(self._wait, _SETTLE_SECONDS):
            raise Failure(f"no offer fitted within {self._wait:g} s: {why}", "Ask for less, or wait longer.")
        if waited > _SETTLE_SECONDS and not self._explained:
            self._explained = True
            if self._wait is None:
                self._refuse_the_impossible()
            log.warning("waiting: %s", why)

    def _refuse_the_impossible(self) -> None:
        try:
            agents = operator_call(
                self._master.leader, {"type": "GET_AGENTS"}, wire.AgentsResponse
            ).get_agents.agents
        except Failure:
            return
        totals = [agent.total_resources for agent in agents]
        if not any(placement.fits(resources, self._needs) for resources in totals):
            raise Failure(
                placement.shortfall(totals, self._needs, "agent"),
                "Ask for less, or use --wait DURATION if an agent is about to join.",
            )
