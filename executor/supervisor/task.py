"""One task's life, top to bottom: record, launch, supervise, clean up, report."""

import os
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.config import Config
from executor.job import packing, templates
from executor.job.request import Outcome, TaskRequest
from executor.state import records
from executor.state.history import LOG_FILE, History, Summary
from executor.supervisor.guard import Guard, Lifeline
from executor.supervisor.streams import Streams
from isolators.base import linux, log, storage
from isolators.base.child import Child, Send
from isolators.base.loop import Loop
from isolators.errors import LOOK_IN_DMESG, Cause, Failure, as_failure, step
from isolators.gpu.survey import Standby

if TYPE_CHECKING:
    from executor.supervisor.supervision import Listener, Supervision


class Task:
    def __init__(
        self, loop: Loop, request: TaskRequest, config: Config, streams: Streams, listener: "Listener"
    ) -> None:
        self._loop, self._request, self._config = loop, request, config
        self._streams, self._listener = streams, listener
        self._history = History(request.state_dir)
        self._held, self._launching = ExitStack(), ExitStack()
        self._record: records.TaskRecord | None = None
        self._summary: Summary | None = None
        self._guard: Guard | None = None
        self._launcher: Child | None = None
        self._supervision: Supervision | None = None
        self.ended = self._is_released = False

    def start(self) -> None:
        try:
            linux.become_subreaper()
            with step(f"use the state folder {self._request.state_dir}"):
                record = self._register()
                self._guard = Guard(self._request.state_dir, record.id)
                # The launcher takes longest, so the rest is done while it works.
                self._start_launcher(record)
                record.cgroups.expect_moves(self._guard.pid)
                self._prepare_to_supervise(record)
        except Exception as error:
            self.abort(error, "launch the task")

    def _register(self) -> records.TaskRecord:
        request, job, agent = self._request, self._request.job, self._request.agent
        records.sweep(request.state_dir, agent)
        controllers = job.resources(self._config.resources).controllers
        backend = request.backend or (
            self._config.runtime.backend if job.image and os.geteuid() == 0 else None
        )
        self._record = record = records.create(request.state_dir, request.holder, controllers, agent, backend)
        if request.has_templates:
            job = templates.bound(job, request.ports, agent.task_id if agent else record.id)
        self._request = replace(request, job=replace(job, env=job.env | packing.secret_variables(job)))
        folder = storage.make_folder(self._history.folder_of(record.id))
        if not agent:
            log.add_file(f"{folder}/{LOG_FILE}")
        return record

    def _start_launcher(self, record: records.TaskRecord) -> None:
        lifeline, standby = Lifeline(), Standby() if self._request.job.gpus else None
        self._held.callback(lifeline.close)

        def work(send: Send) -> None:
            from executor.launch.launcher import launch

            if standby:
                standby.use_next()
            launch(self._request, self._config, record, lifeline.far_end, send)

        kept = lifeline.far_end, records.lock_of(record.id), *(standby.launchers_ends if standby else ())
        self._launcher = self._launching.enter_context(Child(work, "launch the task", Launched, kept))
        lifeline.handed_over()
        self._loop.watch(self._launcher.fd, self._hear_launcher)
        self._launching.callback(self._loop.unwatch, self._launcher.fd)
        if standby:
            self._launching.enter_context(standby.start_child())

    def _prepare_to_supervise(self, record: records.TaskRecord) -> None:
        from executor.supervisor.supervision import Supervision

        request, job, agent = self._request, self._request.job, self._request.agent
        self._supervision = Supervision(
            self._loop, request, self._config, record, self._listener, self._note, self._finish
        )
        self._held.callback(self._supervision.close)
        if not request.dry_run:
            offsets = {"stdout": os.fstat(1).st_size, "stderr": os.fstat(2).st_size} if agent else {}
            self._summary = Summary(
                id=record.id,
                name=job.name,
                mesos_task_id=agent.task_id if agent else None,
                image=job.image,
                folder=agent.sandbox_on_host if agent else self._history.folder_of(record.id),
                processes=[process.name for process in job.processes],
                ports=dict(request.ports),
                created=record.created,
                output_offsets=offsets,
            )
            self._history.save(self._summary)

    def _hear_launcher(self) -> None:
        assert self._launcher and self._supervision
        try:
            for launched in self._launcher.read():
                self._supervision.run(launched, self._launcher.pid, self._streams)
                self._launching.close()
        except Failure as failure:
            self._finish(Outcome.of(failure))
        except EOFError:
            killed = Outcome.of(Failure("the launch ended with no word", LOOK_IN_DMESG))
            self._finish(Outcome(Cause.TASK, 0, "nothing was run") if self._request.dry_run else killed)

    def _note(self, **changes: object) -> None:
        if self._summary:
            self._summary = replace(self._summary, **changes)
            self._history.save(self._summary)

    def send_signal(self, number: int) -> bool:
        """Returns False if there is no task to receive it yet."""
        return bool(self._supervision and self._supervision.send_signal(number))

    def stop(self, grace: float, verdict: Outcome, within: float | None = None) -> None:
        if self._supervision:
            self._supervision.stop(grace, verdict, within)
        else:
            self._finish(verdict)

    def abort(self, error: Exception, doing: str = "supervise the task") -> None:
        """For an error in the supervisor itself: the task must not run on unwatched."""
        if not isinstance(error, Failure):
            log.trace(doing, error)
        self._finish(Outcome.of(as_failure(error, doing)))

    def _finish(self, outcome: Outcome) -> None:
        if self.ended:
            return
        self.ended = True
        outcome = replace(outcome, stderr_tail=packing.masked(outcome.stderr_tail, self._request.job))
        if self._supervision:
            outcome = self._supervision.with_gpu_report(outcome)
        # Each step runs, last to first, whatever becomes of the others.
        try:
            with ExitStack() as steps:
                steps.enter_context(self._held)
                steps.callback(self._release, outcome)
                if self._supervision:
                    steps.callback(self._supervision.halt)
                steps.callback(self._launching.close)
        except Exception as error:
            log.warning("%s", as_failure(error, "clean up after the task"))
        self._listener.task_ended(outcome)

    def _release(self, outcome: Outcome) -> None:
        record = self._record
        self._is_released = bool(record and records.release(self._request.state_dir, record))
        # Docker's clean-up gives its own reason.
        if record and not self._is_released and record.backend != "docker":
            log.warning("a process of the task cannot be killed; its GPUs stay leased until it ends")
        if self._supervision:
            self._supervision.drain_output()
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
            (records.remove_files if self._is_released else records.remove)(
                self._request.state_dir, self._record
            )
            self._history.prune(self._config.history, records.live_ids(self._request.state_dir))
        if self._supervision:
            self._supervision.reap()
        if self._guard:
            self._guard.dismiss()
