"""Follows the output of a job's tasks.

A task's files cannot be streamed, so they are polled, and less often while a task is silent. Each agent has
its own thread, so that an agent that is down delays no other.
"""

import threading
import time
from collections.abc import Callable, Mapping

from executor.handles.job.showing.display import Display, Writer
from executor.scheduler.client.files import TaskFiles
from executor.scheduler.protocol import Away
from isolators.base import log
from isolators.errors import Failure

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_QUIET_SECONDS = 5.0


class _Tail:
    """Reads what one task has added to its `stdout` and `stderr` since the last look."""

    def __init__(self, files: TaskFiles, offsets: dict[str, int], writers: Mapping[str, Writer]) -> None:
        self.files, self._offsets, self._writers = files, offsets, writers
        self.due, self._pause = 0.0, _SHORTEST_PAUSE
        self.give_up_at: float | None = None
        """When to stop trying an agent that is away. It is None until the task has ended."""
        self.afterwards: list[Callable[[], None]] = []
        self.is_needed = True
        self.problem: Failure | None = None
        self.last_read = time.monotonic()

    def _show_more(self) -> bool:
        shown = False
        for name, offset in self._offsets.items():
            if data := self.files.read(name, offset):
                self._offsets[name], shown = offset + len(data), True
                self._writers[name].write(data)
        return shown

    def poll(self) -> bool:
        """Shows any new output, and returns whether the task has ended and there is no more to read."""
        give_up_at, shown, self.problem = self.give_up_at, False, None
        try:
            shown, self.last_read = self._show_more(), time.monotonic()
        except Failure as failure:
            self.problem = failure
        self._pause = 0 if shown else min(max(self._pause * 1.5, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self.due = time.monotonic() + self._pause if give_up_at == self.give_up_at else 0
        return give_up_at is not None and not shown and not isinstance(self.problem, Away)

    @property
    def is_overdue(self) -> bool:
        return self.give_up_at is not None and time.monotonic() >= self.give_up_at

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        if self.problem and self.is_needed:
            log.warning("the output of %s may be cut short: %s", self.files.task_id, self.problem)


class Output:
    """Fetches the output of a job's tasks from their agents, and hands it to the display."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._changed = threading.Condition()
        self._by_agent: dict[str, dict[str, _Tail]] = {}
        self._offsets: dict[str, dict[str, int]] = {}
        self.is_cut_short = False

    def follow(self, files: TaskFiles, offsets: Mapping[str, int], number: int) -> None:
        """Begins to show a task's output. A task that has been followed before goes on from where it was."""
        with self._changed:
            if (address := files.agent.address) not in self._by_agent:
                self._by_agent[address] = {}
                threading.Thread(target=self._serve, args=[address], daemon=True).start()
            if tail := self._by_agent[address].get(files.task_id):
                tail.give_up_at = None
                return
            shown = self._offsets.setdefault(files.task_id, dict(offsets))
            writers = {name: self._display.writer(name, number) for name in offsets}
            self._by_agent[address][files.task_id] = _Tail(files, shown, writers)
            self._changed.notify_all()

    def finish(
        self,
        files: TaskFiles,
        patience: float = 0,
        *,
        is_needed: bool = True,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Shows the rest of an ended task's output, and calls `then` afterwards.

        An agent that is away gets `patience` seconds to come back."""
        with self._changed:
            if tail := self._by_agent.get(files.agent.address, {}).get(files.task_id):
                tail.give_up_at, tail.due, tail.is_needed = time.monotonic() + patience, 0, is_needed
                tail.afterwards.append(then)
                self._changed.notify_all()
        if not tail:
            then()

    def wait(self, seconds: float | None = None) -> bool:
        """Waits until all output has been shown, for `seconds` at most, and returns whether it has."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._by_agent, seconds)

    def _next(self, address: str) -> _Tail | None:
        with self._changed:
            while tails := self._by_agent[address]:
                tail = min(tails.values(), key=lambda each: each.due)
                if (pause := tail.due - time.monotonic()) <= 0:
                    return tail
                self._changed.wait(pause)
            del self._by_agent[address]
            self._changed.notify_all()
            return None

    def _serve(self, address: str) -> None:
        has_warned = False
        while tail := self._next(address):
            if (self._display.is_broken and tail.give_up_at is not None) or tail.poll():
                self._close(tail)
            elif problem := tail.problem:
                if not has_warned and time.monotonic() - tail.last_read > _QUIET_SECONDS:
                    has_warned = True
                    log.warning("cannot read the output on %s: %s", tail.files.agent.hostname, problem)
                # Close all of this agent's overdue tails now, or each would wait out the same silence in
                # turn.
                with self._changed:
                    overdue = [each for each in self._by_agent[address].values() if each.is_overdue]
                for each in overdue if isinstance(problem, Away) else ():
                    each.problem = problem
                    self._close(each)

    def _close(self, tail: _Tail) -> None:
        tail.close()
        self.is_cut_short |= bool(tail.problem) and tail.is_needed
        with self._changed:
            del self._by_agent[tail.files.agent.address][tail.files.task_id]
        for callback in tail.afterwards:
            callback()
