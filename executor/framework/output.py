"""Follows a task's stdout and stderr through its agent's file API, which offers no stream."""

import logging
import os
import select

from executor.framework.client import operator_call
from executor.framework.wire import ReadFileResponse
from executor.mesos.wire import TaskStatus
from isolators.errors import Failure

log = logging.getLogger("gpuexec")

_STREAMS = {"stdout": 1, "stderr": 2}
_CHUNK = 1 << 20


class SandboxOutput:
    def __init__(self, agent: str, framework_id: str, executor_id: str) -> None:
        self._agent = agent
        self._folder = f"/frameworks/{framework_id}/executors/{executor_id}/runs/latest"
        self.broken = False
        self._offsets: dict[str, int] = {}

    @property
    def started(self) -> bool:
        return bool(self._offsets)

    def start_at(self, status: TaskStatus) -> None:
        if not self._offsets:
            self._offsets = {name: int(status.label(f"{name}_offset") or 0) for name in _STREAMS}

    def read(self, name: str, offset: int) -> bytes:
        request = {"path": f"{self._folder}/{name}", "offset": offset, "length": _CHUNK}
        return operator_call(
            self._agent, {"type": "READ_FILE", "read_file": request}, ReadFileResponse
        ).read_file.data

    def show_more(self) -> bool:
        """Returns whether there was any."""
        shown = False
        for name, offset in self._offsets.items():
            data = self.read(name, offset)
            self._offsets[name] += len(data)
            shown |= bool(data)
            self._write(_STREAMS[name], data)
        return shown

    def _write(self, fd: int, data: bytes) -> None:
        while data and not self.broken:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except OSError as error:
                self.broken = True
                if not isinstance(error, BrokenPipeError):
                    log.error("cannot write the task's output, so it is stopped: %s", error.strerror)

    def show_rest(self) -> None:
        try:
            while not self.broken and self.show_more():
                pass
        except Failure as failure:
            log.warning("the task's output may be cut short: %s", failure.problem)

    def last_error_line(self) -> str:
        """For an executor that never started."""
        try:
            return "".join(self.read("stderr", 0).decode(errors="replace").strip().splitlines()[-1:])
        except Failure:
            return ""
