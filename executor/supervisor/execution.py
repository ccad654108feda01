"""A started container's stages.

    ACTIVE ─ CALLING ─ CLEANING ─ FINALIZING ─ ENDING
    plan     lifecycle  stop signal, final      the init is killed
             calls      grace, kill  processes

The first verdict, the plan's own or a stop's, ends ACTIVE and stands.
"""

import math
import signal
import time
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from executor.job_parts import LifecycleCall, ProcessSpec, predecessors
from executor.loop import Loop, Timer
from executor.request import Outcome, TaskRequest
from executor.runtimes.container import Container
from executor.supervisor import probes
from executor.supervisor.planner import Planner
from executor.supervisor.processes import Ending, ProcessRunner, Wiring
from executor.templates import port_number
from isolators.errors import Cause

_COMMAND = ProcessSpec(name="command", command="the job's")
_CALL_SECONDS = 1.0


class Stage(Enum):
    ACTIVE = auto()
    CALLING = auto()
    CLEANING = auto()
    FINALIZING = auto()
    ENDING = auto()


class Execution:
    def __init__(
        self,
        loop: Loop,
        container: Container,
        request: TaskRequest,
        wiring: Wiring,
        oom_kills: Callable[[], int],
        on_started: Callable[[], None],
        on_stopping: Callable[[], None],
    ) -> None:
        self._loop, self._container, self._request, self._job = loop, container, request, request.job
        self._on_stopping = on_stopping
        specs = self._job.processes or (_COMMAND,)
        before = predecessors(specs, self._job.order)

        def runner(final: bool, **limits: int) -> ProcessRunner:
            planner = Planner(
                [s for s in specs if s.final == final], before, thermos=bool(request.thermos), **limits
            )
            return ProcessRunner(loop, container, planner, wiring, oom_kills, on_started, self._on_change)

        self.main = runner(
            False, max_failures=self._job.max_failures, max_concurrency=self._job.max_concurrency
        )
        self.finals = runner(True, max_failures=0, max_concurrency=self._job.max_concurrency)
        self.stage = Stage.ACTIVE
        self.stopped_by: Outcome | None = None
        self._calls: list[LifecycleCall] = []
        self._probe: probes.Probe | None = None
        self._timer: Timer | None = None
        self._grace, self._cleaning_began = math.inf, 0.0

    def send_signal(self, number: int) -> None:
        for process in (*self.main.running.values(), *self.finals.running.values()):
            process.signal(number)

    def stop(self, grace: float, verdict: Outcome, within: float | None = None) -> None:
        """A later call can shorten the grace, never lengthen it. `within` bounds every stage together."""
        self._grace = min(self._grace, grace)
        if within is not None:
            self._loop.after(within, self.end)
        if self.stage is Stage.ACTIVE:
            self.stopped_by = verdict
            self._leave_active(Stage.CALLING)
            self._calls = list(self._job.lifecycle)
            self._call_next()
        elif self.stage is Stage.CALLING and not grace:
            self._clean()
        elif self.stage is Stage.CLEANING:
            self._set_timer(self._cleaning_began + self._grace - time.monotonic(), self._grace_is_over)

    def _leave_active(self, stage: Stage) -> None:
        self.stage = stage
        self.main.halt()
        self._on_stopping()

    def _set_timer(self, seconds: float | None, callback: Callable[[], None] = lambda: None) -> None:
        for pending in (self._timer, self._probe):
            if pending:
                pending.cancel()
        self._timer = None if seconds is None else self._loop.after(seconds, callback)

    def _on_change(self) -> None:
        if self.stage is Stage.ACTIVE and self.main.planner.succeeded is not None:
            self._leave_active(Stage.CLEANING)
            if not self._job.processes:
                # As in Docker, nothing that a single command leaves behind is waited for.
                self.end()
                return
            self._grace = self._job.finalization_wait if self._request.thermos else self._request.kill_grace
            self._clean()
        elif self.stage is Stage.CALLING and not self.main.running:
            self._clean()
        elif self.stage is Stage.CLEANING and not self.main.running:
            self._container.when_empty(self._cleaned)
        elif self.stage is Stage.FINALIZING and self.finals.planner.succeeded is not None:
            self.end()

    def _call_next(self) -> None:
        if not (self._calls and self._grace and self.main.running):
            self._clean()
            return
        call = self._calls.pop(0)

        def answered(answer: probes.Answer) -> None:
            self._set_timer(call.wait if answer.ok else 0, self._call_next)

        self._probe = probes.Probe(self._loop, self._container, _CALL_SECONDS, answered)
        self._probe.ask(partial(probes.post, port_number(call.port, self._request.ports), call.path))

    def _clean(self) -> None:
        self.stage, self._cleaning_began = Stage.CLEANING, time.monotonic()
        self._set_timer(self._grace, self._grace_is_over)
        self._container.signal_all(self._container.launched.stop_signal)
        self._on_change()

    def _grace_is_over(self) -> None:
        # Thermos's finalizers get only what the cleaning has left of one period.
        if self._request.thermos or not self.finals.planner.states:
            self.end()
            return
        self._container.signal_all(signal.SIGKILL)
        # A process may have forked meanwhile.
        self._set_timer(_CALL_SECONDS, self._grace_is_over)

    def _cleaned(self) -> None:
        if self.stage is Stage.CLEANING:
            self.stage = Stage.FINALIZING
            spent = time.monotonic() - self._cleaning_began
            self._set_timer(
                self._grace - spent if self._request.thermos else self._job.finalization_wait, self.end
            )
            self.finals.advance()

    def halt(self) -> None:
        if self.stage is Stage.ACTIVE:
            self._leave_active(Stage.ENDING)
        self.stage = Stage.ENDING
        self.finals.halt()
        self._set_timer(None)

    def end(self) -> None:
        if self.stage is not Stage.ENDING:
            self.halt()
            self._container.kill()

    def drain_output(self) -> None:
        for relay in (*self.main.relays, *self.finals.relays):
            relay.drain()
            relay.close()

    def deciding_ending(self) -> Ending | None:
        """Of the process whose end the task's is."""
        failed = self.main.planner.failed
        return (
            self.main.endings.get(failed[-1] if failed else _COMMAND.name)
            if failed or not self._job.processes
            else None
        )

    def own_outcome(self) -> Outcome | None:
        """None if the plan was cut short."""
        succeeded, ending = self.main.planner.succeeded, self.deciding_ending()
        if succeeded is None:
            return None
        if succeeded and self._job.processes:
            spared = f", but for {', '.join(map(repr, self.main.planner.failed))}" if ending else ""
            return Outcome(Cause.TASK, 0, f"the task's processes have finished{spared}")
        assert ending
        runs = self.main.planner.runs[ending.name]
        who = f"the process {ending.name!r}" if self._job.processes else "the task"
        summary = f"{who} {ending}" + (f", on run {runs}" if runs > 1 else "")
        # A daemon that Thermos's limit on runs has stopped exited with 0.
        code = ending.exit_code or int(not succeeded)
        return Outcome(Cause.TASK, code, summary, stderr_tail=ending.stderr_tail if code else "")
