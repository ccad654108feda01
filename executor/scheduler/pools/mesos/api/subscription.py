"""Keeps a framework subscribed, in a thread of its own."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import tenacity

from executor.mesos.owner import SUBMITTER
from executor.mesos.wire import Label, Labels
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.transport import Refused, Unreachable
from executor.scheduler.pools.mesos.api.wire import SchedulerEvent
from isolators.base import log
from isolators.errors import Failure, as_failure

FAILOVER_DAYS = 28
_ELECTION_SECONDS = 30.0
_STARTING_SECONDS = 2.0
_CAPABILITIES = (
    *("GPU_RESOURCES", "TASK_KILLING_STATE", "PARTITION_AWARE", "MULTI_ROLE", "RESERVATION_REFINEMENT"),
)


def framework_info(name: str, role: str, principal: str | None, submitter: str | None) -> dict[str, Any]:
    return {
        "user": "root",
        "name": name,
        "roles": [role],
        "checkpoint": True,
        "failover_timeout": FAILOVER_DAYS * 86400,
        "capabilities": [{"type": capability} for capability in _CAPABILITIES],
        **({"principal": principal} if principal else {}),
        **({"labels": Labels((Label(SUBMITTER, submitter),))} if submitter else {}),
    }


def _warn(failure: Failure) -> None:
    log.warning("%s; trying again", failure.problem)


class Subscription:
    """Delivers the master's events, and subscribes again whenever the stream breaks.

    It delivers a Failure if it has to give up. After a first subscription, a missing master never makes it
    give up."""

    def __init__(
        self,
        master: Master,
        info: Mapping[str, Any],
        deliver: Callable[[SchedulerEvent | Failure], None],
        *,
        is_patient: bool = False,
        on_break: Callable[[Failure], None] = _warn,
    ) -> None:
        """With `is_patient`, even the first subscription waits for a master that is away. `on_break` is told
        once each time that the master is lost."""
        self._is_patient, self._on_break = is_patient, on_break
        self._master, self._info, self._deliver = master, info, deliver
        self._began = time.monotonic()
        self._has_subscribed = self._has_warned = self._is_closed = False
        threading.Thread(target=self._run, daemon=True).start()

    def expect_end(self) -> None:
        """Takes the next break for the end, as the master closes the stream at a teardown."""
        self._is_closed = True

    def close(self) -> None:
        self.expect_end()
        self._master.hang_up()

    def _listen(self) -> None:
        if self._is_closed:
            return
        for event in self._master.events(self._info):
            self._has_subscribed, self._has_warned = True, False
            self._deliver(event)
            if event.error:
                return

    def _is_worth_retrying(self, error: BaseException) -> bool:
        if isinstance(error, Refused) and error.status == 404:
            # A master that is starting has no routes yet. A server that still lacks them later is no master.
            return self._is_patient or time.monotonic() - self._began < _STARTING_SECONDS
        if not isinstance(error, Unreachable) or self._is_closed:
            return False
        is_early = time.monotonic() - self._began < _ELECTION_SECONDS
        if not (self._has_subscribed or self._is_patient or (error.is_electing and is_early)):
            return False
        if not self._has_warned:
            self._has_warned = True
            self._on_break(error)
        return True

    def _run(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_worth_retrying), wait=tenacity.wait_random(0.2, 2)
        )
        try:
            retrying(self._listen)
        except Exception as error:
            self._deliver(as_failure(error, "follow the master"))
