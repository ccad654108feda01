"""One task's life, from top to bottom: register, launch, supervise, release, hand over, report.

`Task._live` tells that life as one generator function: each `yield` gives the loop back, and waits for the
next thing that happens to the task. stages.py has the stages of the task's processes.
"""

import os
import signal
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.cleanup import needs_recovery, recover, unkillable
from executor.config import Config
from executor.job import packing
from executor.job.request import Outcome, TaskRequest
from executor.state.usage import Use
from executor.supervisor.launcher_child import LauncherChild
from executor.supervisor.registration import Registration
from executor.supervisor.streams import Streams
from isolators.base import linux, log, programs
from isolators.base.child import Message, WatchedChild
from isolators.base.loop import Loop
from isolators.errors import LOOK_IN_DMESG, Cause, Failure, as_failure, step

if TYPE_CHECKING:
    from executor.supervisor.handover import Handover
    from executor.supervisor.running import RunningTask

# Each process takes descriptors for two pipes, two logs and their folders, and the runtime that starts it.
_FILES_PER_PROCESS = 12


class Listener(Protocol):
    """The front end, which is told what becomes of its task."""

    def task_running(self, container: Launched) -> None: ...

    def task_health(self, healthy: bool) -> None: ...

    def task_checked(self, value: int | None) -> None:
        """Called when the result of the request's `reported_check` changes."""

    def task_stopping(self, verdict: Outcome) -> None:
        """Called when a stop begins, whoever has asked for it."""

    def waits_for_unkillable(self, problem: str) -> bool:
        """Called when a process of the task outlasts SIGKILL. Returns whether to go on waiting for it.

        If the answer is False, the task ends now, and its GPUs stay leased until a later recovery."""

    def task_released(self) -> None:
        """Called when a task has succeeded and its GPUs are free, before its files are listed or copied."""

    def task_ended(self, outcome: Outcome) -> None:
        """Called once, when the task has ended and its files are where its user will look for them.

        Every process of the task is gone and its GPUs are free, unless a process could not be killed."""


class _Stop(NamedTuple):
    grace: float
    verdict: Outcome
    within: float | None


class _Progress(Enum):
    PROCESS_STARTED = auto()
    STOPPING = auto()
    OUTLASTED_KILL = auto()
    CONTAINER_ENDED = auto()
    CHILD_GONE = auto()


# An Outcome ends the task on the spot.
_Event: TypeAlias = Launched | _Stop | _Progress | Outcome


class Task:
    """One task, from its registration to its report.

    A front end calls `start`, runs the loop until its listener gets `task_ended`, and then calls `discard`.
    """

    def __init__(
        self, loop: Loop, request: TaskRequest, config: Config, streams: Streams, listener: Listener
    ) -> None:
        job = replace(request.job, env=request.job.env | packing.secret_variables(request.job))
        self._loop, self._request, self._config = loop, replace(request, job=job), config
        self._streams, self._listener = streams, listener
        self._running: RunningTask | None = None
        self._handover: Handover | None = None
        # The launcher must be gone before the lease is released, and the announcer before the supervisor is.
        self._awaited_children: list[WatchedChild] = []
        self._after_report = ExitStack()
        self._events = deque[_Event]()
        self._life = self._live()
        # Events are queued until `start` is called.
        self._is_busy, self.ended = True, False

    def _live(self) -> Generator[None, _Event, None]:
        # Once the task is decided, `processes` ends all that runs. `connections` closes only after the end
        # has been recorded, because whoever asked for the stop waits for that.
        processes, connections, registration = ExitStack(), ExitStack(), None
        try:
            linux.become_subreaper()
            programs.allow_more_files(_FILES_PER_PROCESS * len(self._request.job.processes))
            with step(doing := f"use the state folder {self._request.state_dir}"):
                outcome = yield from self._recover_others(doing)
            if outcome is None:
                with step(doing):
                    registration = Registration(self._request, self._config, self._after_report)
                outcome = yield from self._launch_and_supervise(registration, processes, connections)
        except Exception as error:
            outcome = _outcome_of(error, "supervise the task" if self._running else "launch the task")
        task, self._running, usage = self._running, None, Use()
        if task:
            if task.gpu_watch:
                outcome = task.gpu_watch.annotated(outcome)
            outcome = replace(outcome, wait_status=task.wait_status())
            with _cleaning_up():
                usage = task.use()
            outcome = replace(outcome, cpu_seconds=usage.cpu_seconds)
        with _cleaning_up():
            processes.close()
        for child in self._awaited_children:
            yield from child.result(self._wake)
        if registration:
            with _cleaning_up():
                registration.release_at_once()
        if task and self._handover:
            outcome = yield from self._handover.keep_root(outcome)
        if registration:
            with _cleaning_up():
                yield from registration.release(self._loop, self._wake)
                if task:
                    task.execution.drain_output()
                if registration.is_released and outcome.cause is Cause.TASK and not outcome.exit_code:
                    self._listener.task_released()
                registration.note_end(outcome, usage)
        if self._handover:
            outcome = yield from self._handover.hand_over(outcome, has_run=task is not None)
        self.ended = True
        with _cleaning_up():
            connections.close()
        self._listener.task_ended(outcome)

    def _recover_others(self, doing: str) -> Generator[None, _Event, Outcome | None]:
        """Cleans up after crashed tasks, so that their GPUs are free for this one. Returns an outcome only if
        this task is stopped meanwhile. Recovery waits for locks and for the kernel, so a child does it."""
        state_dir, workspace = self._request.state_dir, self._request.workspace
        if not needs_recovery(state_dir):
            return None
        sees_host = not (workspace and workspace.is_in_own_rootfs)

        def ended(failure: Failure | None) -> None:
            self._tell(Outcome.of(failure) if failure else _Progress.CHILD_GONE)

        child = WatchedChild(
            self._loop, lambda _: recover(state_dir, sees_host=sees_host), doing, Message, on_end=ended
        )
        event = yield
        child.cancel()
        return None if event is _Progress.CHILD_GONE else _early_end(event)

    def _launch_and_supervise(
        self, registration: Registration, processes: ExitStack, connections: ExitStack
    ) -> Generator[None, _Event, Outcome]:
        loop, request, config, record = self._loop, self._request, self._config, registration.record

        # Launch. The launcher takes longest, so it goes first, and the rest is imported meanwhile.
        launcher = LauncherChild(loop, request, config, registration, self._streams, self._tell)
        connections.callback(launcher.close_sockets)
        processes.callback(launcher.child.cancel)
        self._awaited_children.append(launcher.child)
        from executor.backends.process_tree import needing_init
        from executor.supervisor import control, handover, quick_moves, running, watchers

        if request.job.gpus:
            import executor.supervisor.gpu_watch
        if request.job.gpu_memory:
            import executor.supervisor.gpu_share  # noqa: F401
        make_announcer = watchers.prepare(request, config)
        server = control.ControlServer(
            loop, record, lambda: self._running, self._stop_on_request, self.send_signal
        )
        connections.callback(server.close)
        registration.note_start()
        self._handover = handover.Handover(loop, request, record, self._wake)
        moves = quick_moves.QuickMoves(loop, record.cgroups, registration.guard.pid)
        processes.callback(moves.stop)
        moves.expect()
        launched = yield
        if not isinstance(launched, Launched):
            return _early_end(launched)

        # Start the job's processes. From here on nothing is imported, so an upgrade cannot hurt.
        registration.note_launched(launched)
        with needing_init(launched.pid):
            container = registration.backend.attach(loop, launched, launcher.child.pid, record)
        processes.callback(container.close)
        container.when_ended(
            lambda: self._tell(_Progress.CONTAINER_ENDED), lambda: self._tell(_Progress.OUTLASTED_KILL)
        )
        self._running = task = running.RunningTask(
            loop,
            request,
            config,
            record,
            container,
            self._streams,
            launcher.first_streams,
            on_started=lambda: self._tell(_Progress.PROCESS_STARTED),
            on_stopping=lambda: self._tell(_Progress.STOPPING),
            on_idle=registration.note_idle,
            stop=self.stop,
        )
        moves.expect()
        # The root's last unmount flushes its filesystem, which must not hold up the GPUs or the report.
        self._after_report.callback(os.close, os.open(f"/proc/{launcher.child.pid}/ns/mnt", os.O_RDONLY))
        processes.callback(task.halt)
        connections.callback(task.close_folders)
        self._after_report.callback(task.meter.cgroups.close)
        if task.gpu_watch:
            self._after_report.callback(task.gpu_watch.close)
        # The init and the router become this process's children only when the launcher has exited, and the
        # loop cannot reap them before that. The launcher is idle by now, so this wait is brief.
        launcher.child.close()
        container.when_cut_off(lambda router: self.stop(request.kill_grace, Outcome.of(_cut_off(router))))

        # Supervise, until the container has ended.
        watching, is_watched = processes.enter_context(ExitStack()), False
        while (event := (yield)) is not _Progress.CONTAINER_ENDED:
            if isinstance(event, Outcome):
                return event
            if isinstance(event, _Stop):
                within = request.rules.stop_limit if event.within is None else event.within
                task.execution.stop(event.grace, event.verdict, within)
            elif event is _Progress.OUTLASTED_KILL:
                registration.note_unkillable()
                if not self._listener.waits_for_unkillable(str(stuck := unkillable())):
                    verdict = yield from task.verdict(self._wake)
                    return replace(
                        verdict, summary=f"{verdict.summary}, but {stuck.problem}", remedy=stuck.remedy
                    )
            elif event is _Progress.STOPPING:
                watching.close()
                if task.execution.stopped_by:
                    self._listener.task_stopping(task.execution.stopped_by)
                if task.execution.stopped_by or request.job.processes:
                    registration.note_stopping()
            elif event is _Progress.PROCESS_STARTED and task.is_active and not is_watched:
                is_watched = True
                moves.stop()
                registration.note_running()
                self._listener.task_running(launched)
                watch = watchers.Watchers(
                    loop,
                    task,
                    request,
                    config,
                    self._listener,
                    self.stop,
                    make_announcer,
                    registration.note_health,
                )
                watching.enter_context(closing(watch))
                if watch.announcer:
                    self._awaited_children.append(watch.announcer.child)
        watching.close()
        return (yield from task.verdict(self._wake))

    def start(self) -> None:
        if self._events:
            # The task was stopped before it began, as when an earlier task of its group has failed.
            self.ended = True
            self._listener.task_ended(_early_end(self._events[0]))
            return
        with suppress(StopIteration):
            next(self._life)
        self._is_busy = False
        self._deliver_events()

    def _tell(self, event: _Event) -> None:
        self._events.append(event)
        self._deliver_events()

    def _wake(self) -> None:
        self._tell(_Progress.CHILD_GONE)

    def _deliver_events(self) -> None:
        """Resumes `_live` with each queued event in turn. Handling an event can queue another."""
        while self._events and not self._is_busy and not self.ended:
            self._is_busy = True
            with suppress(StopIteration):
                self._life.send(self._events.popleft())
            self._is_busy = False

    def note_own_signal(self, number: int) -> None:
        """Notes that the supervisor has had a signal, which its sender may be giving to the task too."""
        if self._running:
            self._running.container.keeper.expect(number)

    def send_signal(self, number: int) -> bool:
        """Passes a signal on to the task's processes. Returns False if the container is not up."""
        if self._running:
            self._running.execution.pass_on(number)
        return self._running is not None

    def stop(self, grace: float, verdict: Outcome, within: float | None = None) -> None:
        """Asks the task to stop, with `verdict` as the reason. A later call can shorten the grace.

        `within` bounds the whole stop, with the final processes and the handover of the task's files."""
        if within is not None and self._handover:
            self._handover.hurry(within)
        self._tell(_Stop(grace, verdict, within))

    def _stop_on_request(self, grace: float | None) -> None:
        verdict = Outcome(Cause.KILLED, 128 + signal.SIGTERM, "the task was stopped by `gpuexec kill`")
        self.stop(self._request.kill_grace if grace is None else grace, verdict)

    def abort(self, error: Exception) -> None:
        """Ends the task at once after an error in the supervisor, so that it does not run on unwatched."""
        self._tell(_outcome_of(error, "supervise the task"))

    def discard(self) -> None:
        """Removes the task's files that are not kept. That can take long, so call this after the report."""
        self._after_report.close()


def _early_end(event: _Event) -> Outcome:
    """Returns the outcome of a task that is stopped, or fails, before its container is up."""
    assert isinstance(event, _Stop | Outcome)
    return event.verdict if isinstance(event, _Stop) else event


def _cut_off(router: str) -> Failure:
    return Failure(f"the task lost its network, because {router} ended", LOOK_IN_DMESG)


def _outcome_of(error: Exception, doing: str) -> Outcome:
    if not isinstance(error, Failure):
        log.trace(doing, error)
    return Outcome.of(as_failure(error, doing))


@contextmanager
def _cleaning_up() -> Iterator[None]:
    """Turns an error in one step of clean-up into a warning, so the later steps and the report follow."""
    try:
        yield
    except Exception as error:
        log.warning("%s", as_failure(error, "clean up after the task"))
