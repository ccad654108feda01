"""One job's dealings with the master: it takes events, writes the journal, and then sends calls."""

import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from executor.framework import accept_calls, locality
from executor.framework.instance import ENDING_STATES, Ending, Fate, Instance, ending_of, task_id_of
from executor.framework.master_api import Master
from executor.framework.observe import listed_statuses
from executor.framework.offers import OfferBook
from executor.framework.progress import Progress
from executor.framework.record import JobRecord, Step
from executor.framework.resending import Kills, Reconciliation
from executor.framework.subscription import FAILOVER_DAYS
from executor.framework.task_builder import TaskBuilder, demand_of
from executor.framework.transport import Refused, Unreachable
from executor.framework.wire import SchedulerEvent
from executor.mesos.wire import Id, TaskStatus
from isolators.base import log, storage
from isolators.errors import EXIT_LAUNCH_FAILED, Failure

# Each client picks a random time in this range. So of two gangs with half of the offers each, one outlasts
# the other.
_HOLD_SECONDS = 1.0, 2.0
_MISFIRE_PAUSE = 1.0
_OWN_ENDS = "TASK_FINISHED", "TASK_FAILED"


class Submission:
    """The scheduler of one job: takes the master's events, and launches, kills and acknowledges."""

    def __init__(
        self,
        record: JobRecord,
        progress: Progress,
        master: Master,
        builder: TaskBuilder,
        on_change: Callable[[Instance], None],
    ) -> None:
        self._record, self._progress, self._master, self._builder = record, progress, master, builder
        self._on_change = on_change
        self.offers = OfferBook(demand_of(record.job), random.uniform(*_HOLD_SECONDS))
        self._reconciliation, self._kills = Reconciliation(), Kills()
        self._owed: list[tuple[str, dict[str, Any]]] = []
        self._is_suppressed = False
        self._paused_until = 0.0
        self._last_news = max((each.ending.at for each in progress.instances if each.ending), default=0.0)
        self._grace: float | None = None
        self.is_subscribed = False
        self.may_launch = True

    def _call(self, kind: str, body: dict[str, Any] | None = None) -> bool:
        """Sends a call to the master, and returns whether the client is still subscribed.

        A call that fails is never repeated. The client subscribes again, which voids the call, and then
        reconciles."""
        if self.is_subscribed:
            try:
                self._master.call(kind, body)
            except Failure as failure:
                level = log.WARNING if isinstance(failure, Refused) else log.INFO
                log.at(level, "%s failed: %s", kind, failure.problem)
                self._start_over()
        return self.is_subscribed

    def _start_over(self) -> None:
        self.is_subscribed = False
        self._master.hang_up()

    def on_event(self, event: SchedulerEvent) -> None:
        if event.subscribed:
            self._on_subscribed(event.subscribed.framework_id.value)
        elif event.offers:
            self.offers.add(event.offers.offers)
        elif event.rescind:
            self.offers.rescind(event.rescind.offer_id.value)
        elif event.update:
            self._on_update(event.update.status)
        elif event.failure and event.failure.agent_id and not event.failure.executor_id:
            self.offers.forget_agent(event.failure.agent_id.value)
        elif event.error:
            self._on_error(event.error.message)

    def _on_subscribed(self, framework_id: str) -> None:
        if not self._record.framework_id:
            self._record.commit(Step(framework_id=framework_id))
        self.is_subscribed, self._is_suppressed = True, False
        self.offers.clear()
        if self._progress.waiting:
            self.offers.with_image |= locality.agents_with_image(self._master, self._record.job)
        self._reconciliation.restart()
        self._kills.restart()

    def _on_error(self, message: str) -> None:
        self.is_subscribed = False
        if "has been removed" not in message and "Framework removed" not in message:
            raise Failure(f"the master refused the framework: {message}", "Ask the cluster's operator.")
        why = f"it was torn down, or had no client for {FAILOVER_DAYS} days"
        self._progress.abandon(
            Ending(Fate.LOST, EXIT_LAUNCH_FAILED, f"the master has removed the job: {why}", time.time())
        )
        self._save(Step(is_closed=True))

    def _on_update(self, status: TaskStatus) -> None:
        said = f"{status.state}: {status.message}" if status.message else status.state
        log.info("%s: %s", status.task_id.value, said)
        reference = {"task_id": status.task_id, **({"agent_id": status.agent_id} if status.agent_id else {})}
        is_accepted = self._reconciliation.accepts(status, time.monotonic())
        if self._progress.current(status) is None:
            # An attempt that was given up for lost has come back after its successor was launched.
            if status.state not in ENDING_STATES and self._kills.is_due(
                status.task_id.value, time.monotonic()
            ):
                self._owed.append(("KILL", reference))
        elif is_accepted and (believed := self._best_word(status)):
            self._apply(believed)
        if status.uuid:
            self._owed.append(("ACKNOWLEDGE", {**reference, "uuid": status.uuid}))

    def _best_word(self, status: TaskStatus) -> TaskStatus | None:
        """Returns the status to act on: the task's own end if the master lists one, and else `status`.

        The master calls a task lost with its agent, even if it has heard of an end that no client has
        acknowledged. Returns None if the master cannot be asked, which leaves the task to the next
        subscription."""
        if status.source != "SOURCE_MASTER" or status.state not in ENDING_STATES - set(_OWN_ENDS):
            return status
        try:
            listed = listed_statuses(
                self._master, self._record.current_framework, task_id=status.task_id.value
            )
            return next((each for each in listed if each.state in _OWN_ENDS), status)
        except Unreachable:
            self._start_over()
            return None
        except Failure:
            return status

    def _apply(self, status: TaskStatus) -> None:
        instance, now = self._progress.current(status), time.monotonic()
        if instance is None or instance.agent is None:
            return
        # The first failure decides a gang's, so ends must stay in order if the clock is set back.
        self._last_news = storage.later_than(self._last_news)
        ending = ending_of(status, instance, self._last_news)
        if status.state not in ENDING_STATES:
            if status.label("unkillable"):
                log.warning("%s: %s", status.task_id.value, status.message)
            self._progress.on_status(status, time.time())
            self.offers.with_image |= {instance.agent.id} if instance.has_run else set()
        else:
            if ending.fate in (Fate.GPU_FAULT, Fate.HOST):
                why = f"on {instance.agent.hostname}, {ending.message}"
                self.offers.shun(instance.agent.id, why, now, is_absolute=ending.fate is Fate.GPU_FAULT)
            elif ending.fate is Fate.MISFIRE:
                self._paused_until = now + _MISFIRE_PAUSE
            self._progress.end(instance, ending, self.offers.has_choice(now))

    def _save(self, step: Step | None = None) -> None:
        changed = self._progress.take_changes()
        if changed or step:
            self._record.commit(replace(step or Step(), instances=changed))
        for instance in changed:
            self._on_change(instance)

    def use_grace(self, seconds: float) -> None:
        """Sets the grace for the job's stop, in place of the job's own. Tasks get a new KILL at once."""
        if seconds != self._grace:
            self._grace = seconds
            self._kills.restart()

    def _kill_policy(self, instance: Instance) -> dict[str, Any]:
        graces = [grace for grace in (self._grace, instance.grace) if grace is not None]
        return {"kill_policy": {"grace_period": {"nanoseconds": int(min(graces) * 1e9)}}} if graces else {}

    def obey_requests(self) -> None:
        """Applies what other commands have asked for, unless the job is over.

        By then its framework may be gone, so a retry is left to the command that has asked for it."""
        if not self._progress.is_over and (step := self._record.apply_requests(self._progress)):
            self._save(step)
            self._kills.restart()

    def act(self) -> None:
        """Does whatever the events so far, and the time, call for."""
        now = time.monotonic()
        for status in self._reconciliation.overdue(now):
            self._apply(status)
        self._save()
        owed, self._owed = self._owed, []
        for kind, body in owed:
            self._call(kind, body)
        if self.is_subscribed and not self._progress.is_over:
            self._reconcile(now)
            for instance in self._progress.to_kill:
                if self._kills.is_due(task_id_of(self._record.id, instance), now):
                    self._call("KILL", self._reference(instance) | self._kill_policy(instance))
        if self.is_subscribed and not self._progress.is_over and now >= self._paused_until:
            self._use_offers(now)

    def _reference(self, instance: Instance) -> dict[str, Any]:
        assert instance.agent
        return {"task_id": Id(task_id_of(self._record.id, instance)), "agent_id": Id(instance.agent.id)}

    def _reconcile(self, now: float) -> None:
        live, begins = self._progress.live.values(), self._reconciliation.begins_round(now)
        due = self._reconciliation.due((task_id_of(self._record.id, instance) for instance in live), now)
        if due and (tasks := [self._reference(i) for i in live if task_id_of(self._record.id, i) in due]):
            self._call("RECONCILE", {"tasks": tasks})
        if begins:
            self._call("RECONCILE", {"tasks": []})

    def _use_offers(self, now: float) -> None:
        progress = self._progress
        wanted = progress.waiting if self.may_launch else 0
        occupants = Counter(
            instance.agent.id for instance in progress.live.values() if wanted and instance.agent
        )
        plan = self.offers.plan(wanted, occupants, now, time.time())
        accepts = accept_calls.accepts(
            plan.lots, self._builder, progress, bool(self._master.access.tls), time.time()
        )
        self._save()
        wanted -= len(plan.lots)
        # SUPPRESS goes first, so that what the launches leave over is not offered back.
        if not wanted and not self._is_suppressed:
            self._call("SUPPRESS")
        for accept in accepts:
            self._call("ACCEPT", accept)
        if plan.declined:
            self._call(
                "DECLINE", {"offer_ids": [o.id for o in plan.declined], "filters": accept_calls.FILTERS}
            )
        if wanted and (self._is_suppressed or plan.wants_more):
            self._call("REVIVE")
        self._is_suppressed = not wanted

    def tear_down(self) -> bool:
        """Removes the job's framework from the master, and returns whether it is gone.

        That kills its running tasks, so call this only when the job is over, and never on an error."""
        self._save()
        if not self._record.is_closed and self._call("TEARDOWN"):
            self._save(Step(is_closed=True))
        return self._record.is_closed
