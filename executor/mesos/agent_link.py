"""The executor's connection to its agent: subscribes, delivers updates in order, and rides out restarts."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from executor.mesos.environment import AgentEnvironment
from executor.mesos.http import Post
from executor.mesos.outbox import Outbox
from executor.mesos.recordio import RecordReader
from executor.mesos.wire import ExecutorEvent, Id, TaskStatus
from isolators.base import log
from isolators.base.loop import Loop, Timer

_PATH = "/api/v1/executor"
_UPDATE_RETRY_SECONDS = 0.25
# An agent that is restarting gives these statuses, or none. Any other refusal would only be repeated.
_PASSING = (None, 200, 404, 500, 503)


class AgentLink:
    """Carries events from the agent and status updates to it, and reconnects when the agent restarts."""

    def __init__(self, loop: Loop, env: AgentEnvironment) -> None:
        self._loop, self._env = loop, env
        self.outbox = Outbox()
        self.lost = False
        self._subscribed_at: float | None = None
        self._stream: Post | None = None
        self._call: Post | None = None
        self._retry: Timer | None = None
        self._recovery: Timer | None = None

    def report_to(self, on_event: Callable[[ExecutorEvent], None], on_lost: Callable[[str], None]) -> None:
        """Sets who is told of the agent's events, and of its loss. Call this before the loop runs."""
        self._on_event, self._on_lost = on_event, on_lost

    def _encode(self, kind: str, body: dict[str, Any]) -> bytes:
        ids = {
            "framework_id": {"value": self._env.framework_id},
            "executor_id": {"value": self._env.executor_id},
        }
        return msgspec.json.encode({**ids, "type": kind, kind.lower(): body})

    def subscribe(self) -> None:
        call = self._encode("SUBSCRIBE", self.outbox.resubscription())
        on_stream = partial(self._hear, RecordReader())
        self._stream = Post(self._loop, self._env.endpoint, _PATH, call, self._disconnected, on_stream)

    def _hear(self, reader: RecordReader, data: bytes) -> None:
        try:
            records = reader.feed(data)
            events = [msgspec.json.decode(record, type=ExecutorEvent, strict=False) for record in records]
        except ValueError as error:
            self._disconnected(None, f"its stream is malformed: {error}")
            return
        for event in events:
            if event.type == "SUBSCRIBED":
                log.info("subscribed to the agent")
                self._subscribed_at = time.monotonic()
                if self._recovery:
                    self._recovery.cancel()
                    self._recovery = None
                self._send_next()
            elif event.acknowledged:
                self.outbox.acknowledge(event.acknowledged)
            self._on_event(event)

    def connected_for(self) -> float:
        return time.monotonic() - self._subscribed_at if self._subscribed_at else 0.0

    def _drop_connections(self) -> None:
        self._subscribed_at = None
        for pending in (self._stream, self._call, self._retry):
            if pending:
                pending.cancel()
        self._stream = self._call = self._retry = None

    def _disconnected(self, status: int | None, text: str) -> None:
        self._drop_connections()
        reason = text if status in (None, 200) else f"it answered {status}: {text}"
        log.info("no connection to the agent: %s", reason)
        if not self._env.checkpoint or status not in _PASSING:
            self._give_up(reason)
            return
        if self._recovery is None:
            late = f"it did not come back within {self._env.recovery_timeout:g} s"
            self._recovery = self._loop.after(self._env.recovery_timeout, lambda: self._give_up(late))
        # The delay never grows: a restarted agent waits only backoff_max before it destroys the container.
        share = 0.05 + 0.2 * os.urandom(1)[0] / 255
        self._retry = self._loop.after(self._env.backoff_max * share, self.subscribe)

    def _give_up(self, reason: str) -> None:
        self._drop_connections()
        self.lost = True
        self._on_lost(reason)

    def send(self, status: TaskStatus) -> None:
        log.info("%s: %s", status.state, status.message or status.task_id.value)
        self.outbox.add_update(replace(status, executor_id=Id(value=self._env.executor_id)))
        self._send_next()

    def _send_next(self) -> None:
        if self._subscribed_at and not self._call and (status := self.outbox.next_to_send()):
            call = self._encode("UPDATE", {"status": status})
            self._call = Post(self._loop, self._env.endpoint, _PATH, call, partial(self._sent, status))

    def _sent(self, status: TaskStatus, code: int | None, text: str) -> None:
        if code == 202:
            self.outbox.delivered(status)
            self._resume()
        else:
            log.info("the agent did not take %s (%s: %s)", status.state, code, text)
            self._retry = self._loop.after(_UPDATE_RETRY_SECONDS, self._resume)

    def _resume(self) -> None:
        self._call = None
        self._send_next()
