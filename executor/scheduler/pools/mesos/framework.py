"""One of the scheduler's frameworks: it stays subscribed, and sends its calls in order, in threads."""

import queue
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol
from urllib.parse import urlencode

from msgspec.structs import replace

from executor.mesos.wire import Labels, TaskStatus
from executor.scheduler.policy.instance import ENDING_STATES
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.subscription import Subscription
from executor.scheduler.pools.mesos.api.transport import Refused, Unreachable
from executor.scheduler.pools.mesos.api.wire import FrameworksAnswer, SchedulerEvent, TaskList
from isolators.base import log
from isolators.errors import Failure

_OWN_ENDS = "TASK_FINISHED", "TASK_FAILED"

Birth = tuple[str, int]
"""A master's id, and when that master first had the framework. If one master gives two times, the framework
was removed in between, and that master has forgotten it."""


class Listener(Protocol):
    """Is told what happens to a framework, on the scheduler's deciding thread."""

    def on_subscribed(self, framework: "Framework", birth: Birth | None) -> None: ...

    def on_event(self, framework: "Framework", event: SchedulerEvent) -> None: ...

    def on_break(self, framework: "Framework", failure: Failure, is_final: bool) -> None:
        """Is called when the subscription is lost. Unless `is_final`, it is being made again."""


class Framework:
    """A subscription, and the calls that go with it.

    A call that fails is never repeated. The framework subscribes again, which voids the call, and its pool
    then reconciles."""

    def __init__(
        self,
        master: Master,
        info: Mapping[str, Any],
        post: Callable[[Callable[[], object]], None],
        listener: Listener,
        *,
        is_patient: bool,
    ) -> None:
        assert master.framework_id
        self.id, self.master, self._post, self._listener = master.framework_id, master, post, listener
        self.is_subscribed = self.is_closed = False
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._has_failed = False
        self._sender = threading.Thread(target=self._send_calls, daemon=True)
        self._sender.start()
        self._subscription = Subscription(
            master,
            info,
            self._deliver,
            is_patient=is_patient,
            on_break=partial(self._tell_break, is_final=False),
        )

    def _tell(self, work: Callable[[], object]) -> None:
        self._post(lambda: self.is_closed or work())

    def _tell_break(self, failure: Failure, *, is_final: bool) -> None:
        def tell() -> None:
            self.is_subscribed = False
            self._listener.on_break(self, failure, is_final)

        self._tell(tell)

    def _birth(self, master_id: str) -> Birth | None:
        """Returns None if the master does not show the framework to its own principal."""
        with suppress(Failure):
            for each in self.master.ask(
                {"type": "GET_FRAMEWORKS"}, FrameworksAnswer
            ).get_frameworks.frameworks:
                if each.framework_info.id.value == self.id and each.registered_time:
                    return master_id, each.registered_time.nanoseconds
        return None

    def _best_word(self, status: TaskStatus) -> TaskStatus:
        """Returns the task's own end if the master lists one, and else `status`.

        The master calls a task lost with its agent, even if it has heard of an end that nobody has
        acknowledged. An end from its list has the labels, but no message."""
        if status.source != "SOURCE_MASTER" or status.state not in ENDING_STATES - set(_OWN_ENDS):
            return status
        query = urlencode({"framework_id": self.id, "task_id": status.task_id.value})
        with suppress(Refused):
            for task in self.master.ask(None, TaskList, f"/master/tasks?{query}").tasks:
                ends = [past for past in task.statuses if past.state in _OWN_ENDS]
                if ends or task.state in _OWN_ENDS:
                    state, labels = (ends[0].state, Labels(ends[0].labels)) if ends else (task.state, None)
                    return replace(status, state=state, labels=labels, source=None, reason=None, message=None)
        return status

    def _deliver(self, event: SchedulerEvent | Failure) -> None:
        """Takes each event on the subscription's thread, which may ask the master for more about it."""
        if isinstance(event, Failure):
            self._tell_break(event, is_final=True)
        elif event.subscribed:
            birth = self._birth(event.subscribed.master_info.id if event.subscribed.master_info else "")

            def tell() -> None:
                self.is_subscribed = True
                self._calls.put(partial(setattr, self, "_has_failed", False))
                self._listener.on_subscribed(self, birth)

            self._tell(tell)
        else:
            if event.update:
                event.update.status = self._best_word(event.update.status)
            self._tell(partial(self._listener.on_event, self, event))

    def _send(self, kind: str, body: Mapping[str, Any] | None) -> None:
        if self._has_failed:
            return
        try:
            self.master.call(kind, body)
        except Failure as failure:
            log.at(
                log.INFO if isinstance(failure, Unreachable) else log.WARNING, "%s: %s", kind, failure.problem
            )
            self._has_failed = True
            self.master.hang_up()

    def _send_calls(self) -> None:
        while send := self._calls.get():
            send()
        self._subscription.close()
        self.master.close()

    def call(self, kind: str, body: Mapping[str, Any] | None = None) -> None:
        if self.is_subscribed:
            self._calls.put(partial(self._send, kind, body))

    def close(self, *, tears_down: bool = False) -> None:
        """Ends the subscription once the calls so far are sent. A teardown kills the framework's tasks."""
        if tears_down:
            self._calls.put(self._subscription.expect_end)
            self.call("TEARDOWN")
        self.is_closed, self.is_subscribed = True, False
        self._calls.put(None)

    def wait_until_closed(self, seconds: float) -> bool:
        """Blocks until `close` has had its effect, and returns whether all calls have reached the master."""
        self._sender.join(seconds)
        return not (self._sender.is_alive() or self._has_failed)
