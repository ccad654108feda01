"""One task's life, top to bottom: launch, run, stop, clean up, report."""

import logging
import os
import signal
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from executor.config import Config
from executor.launch_messages import Created, Started
from executor.loop import Loop, Timer
from executor.request import Outcome, TaskRequest
from executor.supervisor import records
from executor.supervisor.disk_watch import DiskWatch
from executor.supervisor.gpu_watch import GpuWatch
from executor.supervisor.guard import Guard
from executor.supervisor.stdio import Stdio
from isolators import linux
from isolators.child import Child, Send, wait_readable
from isolators.errors import Cause, Failure, as_failure, require_root, step
from isolators.units import Size

log = logging.getLogger("gpuexec")

_GRACE_AFTER_FAULT = 3.0


class Listener(Protocol):
    def task_running(self, container: Created) -> None: ...

    def task_ended(self, outcome: Outcome) -> None:
        """Called once, when every process of the task is gone and its GPUs are free."""


def describe_exit(code: int) -> str:
    """The init reports a signal as a shell does."""
    if code - 128 in signal.Signals.__members__.values():
        return f"exited with status {code} ({signal.Signals(code - 128).name})"
    return f"exited with status {code}"


class Task:
    def __init__(self, loop: Loop, request: TaskRequest, config: Config, listener: Listener) -> None:
        self._loop, self._request, self._config, self._listener = loop, request, config, listener
        self._resources = request.job.resources(config.resources)
        self._disk_watch: DiskWatch | None = None
        self._record: records.TaskRecord | None = None
        self._guard: Guard | None = None
        self._stdio: Stdio | None = None
        self._launcher: Child | None = None
        self._container: Created | None = None
        self._gpu_watch: GpuWatch | None = None
        self._on_start: list[Callable[[], object]] = []
        self._verdict: Outcome | None = None
        self._stop_began = 0.0
        self._kill_timer: Timer | None = None
        self.running = self.ended = False

    def start(self) -> None:
        try:
            agent, state_dir = self._request.agent, self._request.state_dir
            require_root("make a container", "Set the framework's user to root." if agent else "Use sudo.")
            linux.become_subreaper()
            with step(f"use the state folder {self._request.state_dir}"):
                records.sweep(self._request.state_dir)
                self._record = record = records.create(
                    state_dir, self._request.holder, self._resources.controllers, agent
                )
            self._guard = Guard(self._request.state_dir, record.id)
            self._stdio = stdio = Stdio(self._loop)

            def work(send: Send) -> None:
                from executor.launch import launch

                launch(self._request, self._config, record, stdio.for_task, send)

            keep = (*stdio.for_task, records.lock_of(record.id))
            self._launcher = Child(work, "launch the task", Created | Started, keep)
            stdio.handed_over()
            self._loop.watch(self._launcher.fd, self._hear_launcher)
        except (Failure, OSError) as error:
            self._finish(Outcome.of(as_failure(error, "launch the task")))

    def _hear_launcher(self) -> None:
        assert self._launcher
        try:
            for message in self._launcher.read():
                if isinstance(message, Created):
                    self._created(message)
                else:
                    self._started()
        except Failure as failure:
            self._finish(Outcome.of(failure))
        except EOFError:
            if self._request.dry_run:
                self._finish(Outcome(Cause.TASK, 0, "nothing was run"))
            else:
                remedy = "Something killed it; look for an out-of-memory kill in `dmesg`."
                self._finish(Outcome.of(Failure("the launch ended with no word", remedy)))

    def _created(self, container: Created) -> None:
        assert self._record
        self._container = container
        if container.gpus:
            self._gpu_watch = GpuWatch(
                self._loop,
                container,
                self._record.cgroups,
                self._config.gpu,
                self._request.state_dir,
                self._fail,
            )

    def _started(self) -> None:
        assert self._container
        self._close_launcher()
        self.running = True
        self._loop.on_exit(self._container.pid, self._exited)
        if self._record and (limit := self._resources.disk):
            folders, interval = (
                (f"{self._record.scratch}/upper", self._record.sandbox),
                self._config.resources.disk_interval,
            )
            self._disk_watch = DiskWatch(self._loop, folders, limit, interval, self._out_of_disk)
        self._listener.task_running(self._container)
        for action in self._on_start:
            action()

    def _close_launcher(self) -> None:
        if launcher := self._launcher:
            self._launcher = None
            self._loop.unwatch(launcher.fd)
            launcher.close()

    def _has_container(self) -> bool:
        # The task may be running already, with the news of it still in the pipe.
        while self._launcher and wait_readable(self._launcher.fd, 0):
            self._hear_launcher()
        return self._container is not None

    def send_signal(self, number: int) -> bool:
        """Returns False if there is no task to receive it yet."""
        if not self._has_container() or self.ended:
            return False
        if self.running and self._container:
            # The init is our unreaped child, so its number is still its own.
            os.kill(self._container.pid, number)
        else:
            self._on_start.append(lambda: self.send_signal(number))
        return True

    def stop(self, grace: float, verdict: Outcome) -> None:
        """The first verdict stands. A later call can shorten the grace, counted from the first."""
        has_container = self._has_container()
        if self.ended:
            return
        if not has_container:
            self._finish(verdict)
            return
        assert self._container
        if self._verdict is None:
            self._verdict, self._stop_began = verdict, time.monotonic()
            self.send_signal(self._container.stop_signal)
        if self._kill_timer is None or self._stop_began + grace < self._kill_timer.when:
            left = self._stop_began + grace - time.monotonic()
            self._kill_timer = self._loop.after(left, self._kill)

    def _kill(self) -> None:
        # When a PID namespace's init dies, the kernel kills the rest, and only then reports the exit.
        self.send_signal(signal.SIGKILL)

    def _fail(self, failure: Failure) -> None:
        self.stop(_GRACE_AFTER_FAULT, Outcome.of(failure))

    def _out_of_disk(self, problem: str) -> None:
        self.stop(
            0,
            Outcome(
                Cause.TASK,
                137,
                problem,
                "Write less, or raise `disk`.",
                reason="REASON_CONTAINER_LIMITATION_DISK",
            ),
        )

    def _exited(self, status: int) -> None:
        assert self._record
        self.running = False
        code = status if status >= 0 else 128 - status
        outcome = Outcome(Cause.TASK, code, f"the task {describe_exit(code)}")
        if self._verdict:
            keeps_code = self._verdict.cause is Cause.KILLED
            outcome = replace(self._verdict, exit_code=code) if keeps_code else self._verdict
        elif code and self._gpu_watch and (fault := self._gpu_watch.last_look()):
            outcome = Outcome.of(fault)
        elif code and self._record.cgroups.was_oom_killed():
            outcome = Outcome(Cause.OOM, code, self._describe_oom(), "Give it more memory.")
        self._finish(outcome)

    def _describe_oom(self) -> str:
        assert self._record
        limit, peak = self._request.job.memory, self._record.cgroups.peak_memory()
        facts = f"its limit is {limit}" if limit else "it has no limit of its own"
        facts += f", and its peak was {Size(peak)}" if peak else ""
        return f"the task ran out of memory and was killed: {facts}"

    def abort(self, error: Exception) -> None:
        """For an error in the supervisor itself: the task must not run on unwatched."""
        log.debug("the supervisor failed", exc_info=error)
        self._finish(Outcome.of(as_failure(error, "supervise the task")))

    def _finish(self, outcome: Outcome) -> None:
        if self.ended:
            return
        self.ended, self.running = True, False
        self._close_launcher()
        if self._disk_watch:
            self._disk_watch.close()
        if watch := self._gpu_watch:
            watch.close()
            outcome = replace(outcome, gpu_usage=list(watch.health.usage.values()), notes=watch.health.notes)
        if self._record and not records.release(self._request.state_dir, self._record):
            log.warning("a process of the task cannot be killed; its GPUs stay leased until it ends")
        if self._stdio:
            self._stdio.close()
        self._listener.task_ended(outcome)

    def discard(self) -> None:
        """Removes the task's files. They can be large, so this comes after the report."""
        if self._record:
            records.remove(self._request.state_dir, self._record)
        if self._guard:
            self._guard.dismiss()
