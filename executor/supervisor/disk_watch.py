"""Keeps a task to its disk limit by measuring what it has written, in a child, at intervals."""

from collections.abc import Callable

from isolators.base.child import Child, Message, Send
from isolators.base.loop import Loop
from isolators.base.units import Size
from isolators.errors import Failure


class _Measured(Message):
    size: int


class DiskWatch:
    """Measures a task again and again, and calls `exceeded` once it is over the limit."""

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
        self._child: Child | None = None
        self._timer = loop.after(interval, self._measure)

    def _measure(self) -> None:
        def work(send: Send) -> None:
            send(_Measured(self._size()))

        self._child = Child(work, "measure the task's disk use", _Measured)
        self._loop.watch(self._child.fd, self._hear)

    def _hear(self) -> None:
        assert self._child
        problem = None
        try:
            for measured in self._child.read():
                if measured.size > self._limit:
                    problem = (
                        f"the task has written {Size(measured.size)}, and its disk limit is {self._limit}"
                    )
        except Failure as failure:
            problem = failure.problem
        except EOFError:
            pass
        self.close()
        if problem:
            self._exceeded(problem)
        else:
            self._timer = self._loop.after(self._interval, self._measure)

    def close(self) -> None:
        self._timer.cancel()
        if child := self._child:
            self._child = None
            self._loop.unwatch(child.fd)
            child.close()
