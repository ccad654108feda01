"""Keeps a task to its disk limit by measuring what it has written, in a child, at intervals."""

import errno
import os
from collections.abc import Callable, Iterable, Sequence

from isolators.base.child import Child, Message, Send
from isolators.base.loop import Loop
from isolators.base.units import Size
from isolators.errors import Failure

_BLOCK = 512


class _Measured(Message):
    size: int


def measure(folders: Iterable[str]) -> int:
    pending, linked, total = (
        [(path, os.stat(path).st_dev) for path in folders if os.path.isdir(path)],
        set(),
        0,
    )
    while pending:
        folder, device = pending.pop()
        try:
            for entry in os.scandir(folder):
                if (found := entry.stat(follow_symlinks=False)).st_dev != device or found.st_ino in linked:
                    continue
                total += found.st_blocks * _BLOCK
                if entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, device))
                elif found.st_nlink > 1:
                    linked.add(found.st_ino)
        except OSError as error:
            # Files come and go meanwhile. But a path too long to follow could hide any amount.
            if error.errno == errno.ENAMETOOLONG:
                raise Failure(
                    "the task's folders nest too deep for its disk use to be measured", ""
                ) from error
    return total


class DiskWatch:
    """Measures a task's folders again and again, and calls `exceeded` once they are over the limit."""

    def __init__(
        self,
        loop: Loop,
        folders: Sequence[str],
        limit: Size,
        interval: float,
        exceeded: Callable[[str], None],
    ) -> None:
        self._loop, self._folders, self._limit, self._interval, self._exceeded = (
            loop,
            folders,
            limit,
            interval,
            exceeded,
        )
        self._child: Child | None = None
        self._timer = loop.after(interval, self._measure)

    def _measure(self) -> None:
        def work(send: Send) -> None:
            send(_Measured(measure(self._folders)))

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
