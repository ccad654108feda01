"""Takes a started container through its stages: reports each event to the table in stages.py, and carries
out the action that the table answers with."""

import math
import signal
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from executor.backends.container import KILL_SECONDS, Container
from executor.backends.keeper import LOOK_AGAIN_SECONDS
from executor.job.keys.supervision import ProcessSpec, predecessors, restart_limit
from executor.job.request import Outcome, TaskRequest
from executor.job.templates import port_number
from executor.supervisor import probes, stages
from executor.supervisor.planner import Planner
from executor.supervisor.processes import ProcessEnding, ProcessRunner, Wiring
from executor.supervisor.stages import Action, Event, Stage
from executor.supervisor.stop_signal import StopSignal
from isolators.base.loop import Loop, Timer
from isolators.base.units import Duration
from isolators.errors import Cause

_COMMAND = ProcessSpec(name="command", command="the job's", min_duration=Duration(1))
_CALL_SECONDS = 1.0


class Execution:
    """The job's processes in their container, from the first one's start to the container's end."""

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
        failures, is_daemon = restart_limit(self._job.restart)
        specs = self._job.processes or (replace(_COMMAND, max_failures=failures, daemon=is_daemon),)
        before = predecessors(specs, self._job.order)

        def runner(final: bool, on_change: Callable[[], None], **limits: int) -> ProcessRunner:
            planner = Planner([s for s in specs if s.final == final], before, rules=request.rules, **limits)
            wired = wiring._replace(waits_for_reader=not final)
            return ProcessRunner(loop, container, planner, wired, oom_kills, on_started, on_change)

        self.main = runner(
            False,
            self._on_main_change,
            max_failures=self._job.max_failures,
            max_concurrency=self._job.max_concurrency,
        )
        self.finals = runner(
            True, self._on_finals_change, max_failures=0, max_concurrency=self._job.max_concurrency
        )
        self.stage = Stage.ACTIVE
        self.stopped_by: Outcome | None = None
        self._calls = list(self._job.lifecycle)
        self._stop_signal = StopSignal(loop, container, self._job.stop_all, partial(self._on, Event.ALL_GONE))
        self._probe: probes.Probe | None = None
        self._timer: Timer | None = None
        self._grace, self._cleaning_began, self._kills = math.inf, 0.0, 0
        self._actions: dict[Action, Callable[[], None]] = {
            Action.MAKE_CALLS: self._call_next,
            Action.SEND_STOP_SIGNAL: self._send_stop_signal,
            Action.SHORTEN_GRACE: self._time_the_grace,
            Action.LOOK_FOR_ORPHANS: self._stop_signal.look,
            Action.KILL_PROCESSES: self._kill_processes,
            Action.RUN_FINALS: self._run_finals,
            Action.KILL_CONTAINER: self._kill_container,
        }

    def _on(self, event: Event) -> None:
        if move := stages.move(self.stage, event):
            self._enter(move.stage)
            self._actions[move.action]()

    def _enter(self, stage: Stage) -> None:
        was_active, self.stage = self.stage is Stage.ACTIVE, stage
        if was_active:
            self.main.halt()
            self._on_stopping()

    def send_signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            self._container.signal_all(number)
        elif (have_had := self._container.keeper.have_all_had(number)) is None:
            self._loop.after(LOOK_AGAIN_SECONDS, partial(self.send_signal, number))
        elif not have_had:
            for process in (*self.main.running.values(), *self.finals.running.values()):
                process.signal(number)

    def pass_on(self, number: int) -> None:
        """Sends a user's signal. As in Docker, SIGKILL and the stop signal also end the restarts."""
        self.send_signal(number)
        if self.stage is Stage.ACTIVE and number in (signal.SIGKILL, self._container.launched.stop_signal):
            self.main.planner.end_restarts(time.monotonic())
            self.main.advance()

    def stop(self, grace: float, verdict: Outcome, within: float | None = None) -> None:
        """Begins a stop. A later call can only shorten the grace. `within` bounds all stages together."""
        self._grace = min(self._grace, grace)
        if within is not None:
            self._loop.after(within, partial(self._on, Event.TIME_UP))
        if self.stage is Stage.ACTIVE:
            self.stopped_by = verdict
        self._on(Event.STOP if grace else Event.STOP_AT_ONCE)

    def _on_main_change(self) -> None:
        self._on(Event.PROCESS_EXITED)
        if not self.main.running:
            self._on(Event.CALLS_OVER)
        if self.main.planner.succeeded is not None:
            self._on(Event.PLAN_DECIDED if self._job.processes else Event.COMMAND_EXITED)

    def _on_finals_change(self) -> None:
        if self.finals.planner.succeeded is not None:
            self._on(Event.FINALS_DECIDED)

    def _set_timer(self, seconds: float | None, callback: Callable[[], None] = lambda: None) -> None:
        for pending in (self._timer, self._probe):
            if pending:
                pending.cancel()
        self._timer = None if seconds is None else self._loop.after(seconds, callback)

    def _call_next(self) -> None:
        if not (self._calls and self.main.running):
            self._on(Event.CALLS_OVER)
            return
        call = self._calls.pop(0)

        def answered(answer: probes.Answer) -> None:
            self._set_timer(call.wait if answer.ok else 0, self._call_next)

        post = partial(probes.post, port_number(call.port, self._request.inner_ports), call.path)
        self._probe = probes.ask(self._loop, self._container, post, _CALL_SECONDS, answered)

    def _send_stop_signal(self) -> None:
        if self.stopped_by is None:
            self._grace = (
                self._job.finalization_wait
                if self._request.rules.finals_share_grace
                else self._request.kill_grace
            )
        self._cleaning_began = time.monotonic()
        self._time_the_grace()
        self._stop_signal.send(self.main.running.values(), self._grace)

    def _grace_left(self) -> float:
        return self._cleaning_began + self._grace - time.monotonic()

    def _time_the_grace(self) -> None:
        # Thermos's finalizers get only what the cleaning has left of one period.
        has_more_to_run = self.finals.planner.states and not self._request.rules.finals_share_grace
        event = Event.GRACE_OVER if has_more_to_run else Event.TIME_UP
        self._set_timer(self._grace_left(), partial(self._on, event))

    def _kill_processes(self) -> None:
        self._container.signal_all(signal.SIGKILL)
        self._kills += 1
        # A process may have forked meanwhile. One that cannot be killed costs the task its final processes.
        event = Event.GRACE_OVER if self._kills * _CALL_SECONDS < KILL_SECONDS else Event.TIME_UP
        self._set_timer(_CALL_SECONDS, partial(self._on, event))

    def _run_finals(self) -> None:
        seconds = (
            self._grace_left() if self._request.rules.finals_share_grace else self._job.finalization_wait
        )
        self._set_timer(seconds, partial(self._on, Event.TIME_UP))
        self.finals.advance()

    def _kill_container(self) -> None:
        self.halt()
        self._container.kill()

    def halt(self) -> None:
        """Starts nothing more and waits for nothing more, whatever the stage."""
        self._enter(Stage.ENDING)
        self.finals.halt()
        self._stop_signal.close()
        self._set_timer(None)

    def drain_output(self) -> None:
        for relay in (*self.main.relays, *self.finals.relays):
            relay.drain()
            relay.close()

    def deciding_ending(self) -> ProcessEnding | None:
        """Returns how the process that decides the task's outcome ended.

        That is the last process to fail, or else the job's single command."""
        failed = self.main.planner.failed
        return (
            self.main.endings.get(failed[-1] if failed else _COMMAND.name)
            if failed or not self._job.processes
            else None
        )

    def own_outcome(self) -> Outcome | None:
        """Returns the outcome that the job's processes have led to, or None if they were cut short."""
        succeeded, ending = self.main.planner.succeeded, self.deciding_ending()
        if succeeded is None:
            return None
        if succeeded and self._job.processes:
            spared = f", but for {', '.join(map(repr, self.main.planner.failed))}" if ending else ""
            return Outcome(Cause.TASK, 0, f"the task's processes have finished{spared}")
        assert ending
        runs = self.main.planner.runs[ending.name]
        who = f"the process {ending.name!r}" if self._job.processes else "the task"
        summary = f"{who} {ending}, on run {runs}" if runs > 1 else f"{who} {ending}"
        # A daemon that has reached Thermos's limit on runs has failed, although it exited with 0.
        code = ending.exit_code or int(not succeeded)
        tail, process = (ending.stderr_tail, ending.name) if code else ("", None)
        return Outcome(Cause.TASK, code, summary, stderr_tail=tail, signal=ending.signal, process=process)
