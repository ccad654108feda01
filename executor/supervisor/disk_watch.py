"""Keeps a task to its disk limit by measuring what it has written, in a child, at intervals."""

from collections.abc import Callable

from isolators.base.child import Message, Send, WatchedChild
from isolators.base.loop import Loop
from isolators.base.units import Size
from isolators.errors import Failure


class _Measured(Message):
    size: int


class DiskWatch:
    """Measures a task again and again, and calls `exceeded` once the task is over its limit."""

    def __init__(
        self,
        loop: Loop,
        measure: Callable[[], int],
        limit: Size,
        interval: float,
        exceeded: Callable[[str], None],
    ) -> None:
        self._loop, self._size, self._limit = loop, measure, limit
        self._interval, self._exceeded = interval, exceeded
        self._child: WatchedChild | None = None
        self._timer = loop.after(interval, self._measure)

    def _measure(self) -> None:
        def work(send: Send) -> None:
            send(_Measured(self._size()))

        self._child = WatchedChild(
            self._loop, work, "measure the task's disk use", _Measured, on_end=self._judge
        )

    def _judge(self, result: _Measured | Failure | None) -> None:
        if isinstance(result, Failure):
            self._exceeded(result.problem)
        elif result and result.size > self._limit:
            self._exceeded(f"the task has written {Size(result.size)}, and its disk limit is {self._limit}")
        else:
            self._timer = self._loop.after(self._interval, self._measure)

    def close(self) -> None:
        self._timer.cancel()
        if self._child:
            self._child.cancel()
