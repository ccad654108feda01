"""One task's life, top to bottom: launch, run, stop, clean up, report."""

import logging
import os
import signal
import time
from contextlib import ExitStack
from typing import Protocol

from msgspec.structs import replace

from executor import carried, messages, templates
from executor.config import Config
from executor.launch_messages import Launched
from executor.loop import Loop
from executor.request import Outcome, TaskRequest
from executor.runtimes.container import Container
from executor.supervisor import control, records
from executor.supervisor.execution import Execution, Stage
from executor.supervisor.gpu_watch import GpuWatch
from executor.supervisor.guard import Guard, Lifeline
from executor.supervisor.history import LOG_FILE, History, Summary
from executor.supervisor.preload import preload
from executor.supervisor.processes import Wiring
from executor.supervisor.streams import Streams
from executor.supervisor.watchers import HealthListener, Watchers, check_before_launch
from isolators import linux, storage
from isolators.child import Child, Send
from isolators.errors import EXIT_LAUNCH_FAILED, Cause, Failure, as_failure, require_root, step
from isolators.units import Size

log = logging.getLogger("gpuexec")

_GRACE_AFTER_FAULT = 3.0
_LOOK_IN_DMESG = "Something killed it; look for an out-of-memory kill in `dmesg`."


class Listener(HealthListener, Protocol):
    def task_running(self, container: Launched) -> None: ...

    def task_ended(self, outcome: Outcome) -> None:
        """Called once, when every process of the task is gone and its GPUs are free."""


class Task:
    def __init__(
        self, loop: Loop, request: TaskRequest, config: Config, streams: Streams, listener: Listener
    ) -> None:
        self._loop, self._request, self._config, self._streams, self._listener = (
            loop,
            request,
            config,
            streams,
            listener,
        )
        self._history = History(request.state_dir)
        self._held = ExitStack()
        self._record: records.TaskRecord | None = None
        self._summary: Summary | None = None
        self._guard: Guard | None = None
        self._launcher: Child | None = None
        self._container: Container | None = None
        self._execution: Execution | None = None
        self._watchers: Watchers | None = None
        self._gpu_watch: GpuWatch | None = None
        self._sandbox_fd = -1
        self.ended = False

    def start(self) -> None:
        try:
            if self._request.agent:
                require_root("make a container", "Set the framework's user to root.")
            linux.become_subreaper()
            with step(f"use the state folder {self._request.state_dir}"):
                record = self._register()
            self._start_launcher(record)
        except Exception as error:
            self.abort(error, "launch the task")

    def _register(self) -> records.TaskRecord:
        request, job, agent = self._request, self._request.job, self._request.agent
        records.sweep(request.state_dir)
        controllers = job.resources(self._config.resources).controllers
        backend = request.backend or (
            self._config.runtime.backend if job.image and os.geteuid() == 0 else None
        )
        self._record = record = records.create(request.state_dir, request.holder, controllers, agent, backend)
        self._guard = Guard(request.state_dir, record.id)
        if not request.thermos:
            job = templates.bound(job, request.ports, agent.task_id if agent else record.id)
            self._request = replace(request, job=job)
        check_before_launch(self._request, self._config)
        preload(job, self._config, record)
        folder = storage.make_folder(self._history.folder_of(record.id))
        if not request.dry_run:
            self._summary = Summary(
                id=record.id,
                name=job.name,
                mesos_task_id=agent.task_id if agent else None,
                image=job.image,
                folder=agent.sandbox_on_host if agent else folder,
                processes=[process.name for process in job.processes],
                ports=dict(request.ports),
                created=record.created,
                output_offsets={"stdout": os.fstat(1).st_size, "stderr": os.fstat(2).st_size}
                if agent
                else {},
            )
            self._history.save(self._summary)
        if not agent:
            messages.add_log_file(f"{folder}/{LOG_FILE}")
        folder = records.folder_of(request.state_dir, record.id)
        server = control.ControlServer(
            self._loop, folder, self._usage, self._stop_on_request, self.send_signal, self._open_container
        )
        self._held.callback(server.close)
        return record

    def _start_launcher(self, record: records.TaskRecord) -> None:
        lifeline = Lifeline()
        self._held.callback(lifeline.close)

        def work(send: Send) -> None:
            from executor.launch import launch

            launch(self._request, self._config, record, lifeline.far_end, send)

        self._launcher = Child(
            work, "launch the task", Launched, (lifeline.far_end, records.lock_of(record.id))
        )
        lifeline.handed_over()
        self._loop.watch(self._launcher.fd, self._hear_launcher)

    def _hear_launcher(self) -> None:
        assert self._launcher
        try:
            for launched in self._launcher.read():
                self._run(launched, self._launcher.pid)
        except Failure as failure:
            self._finish(Outcome.of(failure))
        except EOFError:
            killed = Outcome.of(Failure("the launch ended with no word", _LOOK_IN_DMESG))
            self._finish(Outcome(Cause.TASK, 0, "nothing was run") if self._request.dry_run else killed)

    def _close_launcher(self) -> None:
        if launcher := self._launcher:
            self._launcher = None
            self._loop.unwatch(launcher.fd)
            launcher.close()

    def _open_folder(self, path: str) -> int:
        self._held.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        return fd

    def _run(self, launched: Launched, launcher_pid: int) -> None:
        record, request, job = self._record, self._request, self._request.job
        assert record
        self._container = container = Container(self._loop, launched, launcher_pid, record)
        self._close_launcher()
        container.when_ended(self._container_ended)
        if launched.gpus:
            self._gpu_watch = GpuWatch(
                self._loop, launched, container.cgroups, self._config.gpu, request.state_dir, self._fail
            )
            self._held.callback(self._gpu_watch.close)
        # Opened before any of the task's code runs, which could put a link in its place.
        self._sandbox_fd = self._open_folder(record.sandbox)
        logs = job.logs or self._config.logs
        wiring = Wiring(
            self._streams,
            self._sandbox_fd,
            replace(logs, destination=logs.destination or ("file" if request.agent else "both")),
            None
            if request.agent or logs.destination in ("console", "none")
            else self._open_folder(self._history.folder_of(record.id)),
            is_single_command=not job.processes,
            tty=request.tty,
        )
        self._execution = Execution(
            self._loop,
            container,
            request,
            wiring,
            container.oom_kills,
            self._on_process_started,
            self._on_stopping,
        )
        self._execution.main.advance()

    def _on_process_started(self) -> None:
        assert self._execution and self._container and self._record
        if self._watchers is None and self._execution.stage is Stage.ACTIVE:
            self._note(state="running", gpus=[gpu.uuid for gpu in self._container.launched.gpus])
            self._listener.task_running(self._container.launched)
            self._watchers = Watchers(
                self._loop,
                self._container,
                self._request,
                self._config,
                self._record,
                self._sandbox_fd,
                self._listener,
                self.stop,
            )

    def _on_stopping(self) -> None:
        if self._watchers:
            self._watchers.close()
        if self._execution and (self._execution.stopped_by or self._request.job.processes):
            self._note(state="stopping")

    def _note(self, **changes: object) -> None:
        if self._summary:
            self._summary = replace(self._summary, **changes)
            self._history.save(self._summary)

    def _open_container(self) -> Container | None:
        return self._container if self._execution and self._execution.stage is not Stage.ENDING else None

    def _usage(self) -> control.Usage:
        assert self._record
        samples = list(self._gpu_watch.health.latest.values()) if self._gpu_watch else []
        processes = self._container.processes if self._container else self._record.cgroups
        return control.Usage(processes.cpu_seconds(), processes.memory_used(), samples)

    def send_signal(self, number: int) -> bool:
        """Returns False if there is no task to receive it yet."""
        if self._execution:
            self._execution.send_signal(number)
        return self._execution is not None

    def stop(self, grace: float, verdict: Outcome, within: float | None = None) -> None:
        if self._execution is None:
            self._finish(verdict)
        else:
            thermos = self._request.thermos
            self._execution.stop(
                grace, verdict, thermos.stop_timeout if thermos and within is None else within
            )

    def _stop_on_request(self, grace: float | None) -> None:
        verdict = Outcome(Cause.KILLED, 128 + signal.SIGTERM, "the task was stopped by `gpuexec kill`")
        self.stop(self._request.kill_grace if grace is None else grace, verdict)

    def _fail(self, failure: Failure) -> None:
        self.stop(_GRACE_AFTER_FAULT, Outcome.of(failure))

    def _container_ended(self) -> None:
        assert self._execution
        self._finish(self._outcome(self._execution))

    def _outcome(self, execution: Execution) -> Outcome:
        assert self._container
        ending = execution.deciding_ending()
        if stopped := execution.stopped_by:
            keeps_code = stopped.cause is Cause.KILLED and stopped.healthy is None and ending
            return replace(stopped, exit_code=ending.exit_code) if keeps_code and ending else stopped
        outcome = execution.own_outcome()
        if outcome and not outcome.exit_code:
            return outcome
        if self._gpu_watch and (fault := self._gpu_watch.last_look()):
            return Outcome.of(fault)
        if ending.out_of_memory if outcome and ending else self._container.oom_kills():
            limit, peak = self._request.job.memory, self._container.peak_memory
            facts = f"its limit is {limit}" if limit else "it has no limit of its own"
            facts += f", and its peak was {Size(peak)}" if peak else ""
            return Outcome(
                Cause.OOM,
                128 + signal.SIGKILL,
                f"the task ran out of memory and was killed: {facts}",
                "Give it more memory.",
            )
        if self._container.was_ended_by_docker:
            return Outcome(
                Cause.HOST,
                128 + signal.SIGKILL,
                "Docker ended the task's container",
                "Someone stopped it, or restarted a daemon that has no live-restore.",
            )
        if outcome and ending and ending.error and ending.code < 0:
            return Outcome(Cause.HOST, EXIT_LAUNCH_FAILED, outcome.summary, _LOOK_IN_DMESG)
        if outcome and ending and ending.error:
            return replace(outcome, remedy="Check the command.")
        return outcome or Outcome(Cause.HOST, EXIT_LAUNCH_FAILED, "the container's init died", _LOOK_IN_DMESG)

    def abort(self, error: Exception, doing: str = "supervise the task") -> None:
        """For an error in the supervisor itself: the task must not run on unwatched."""
        if not isinstance(error, Failure):
            log.debug("cannot %s", doing, exc_info=error)
        self._finish(Outcome.of(as_failure(error, doing)))

    def _finish(self, outcome: Outcome) -> None:
        if self.ended:
            return
        self.ended = True
        outcome = replace(outcome, stderr_tail=carried.masked(outcome.stderr_tail, self._request.job))
        if watch := self._gpu_watch:
            outcome = replace(outcome, gpu_usage=list(watch.health.usage.values()), notes=watch.health.notes)
        # Each step runs, last to first, whatever becomes of the others.
        try:
            with ExitStack() as steps:
                steps.enter_context(self._held)
                steps.callback(self._release, outcome)
                for closer in (self._container, self._watchers):
                    if closer:
                        steps.callback(closer.close)
                if self._execution:
                    steps.callback(self._execution.halt)
                steps.callback(self._close_launcher)
        except Exception as error:
            log.warning("%s", as_failure(error, "clean up after the task"))
        self._listener.task_ended(outcome)

    def _release(self, outcome: Outcome) -> None:
        record = self._record
        # Docker's clean-up gives its own reason.
        if record and not records.release(self._request.state_dir, record) and record.backend != "docker":
            log.warning("a process of the task cannot be killed; its GPUs stay leased until it ends")
        if self._execution:
            self._execution.drain_output()
        state = "killed" if outcome.cause is Cause.KILLED else "failed" if outcome.exit_code else "finished"
        self._note(
            state=state,
            ended=time.time(),
            exit_code=outcome.exit_code,
            cause=outcome.cause,
            message=outcome.message,
        )

    def discard(self) -> None:
        """Removes the task's files. They can be large, so this comes after the report."""
        if self._record:
            records.remove(self._request.state_dir, self._record)
            self._history.prune(self._config.history, records.live_ids(self._request.state_dir))
        if self._guard:
            self._guard.dismiss()
