"""A task's presence in the state folder, from before its launch until its files are gone."""

import os
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack

from msgspec.structs import replace

from executor import cleanup
from executor.backends import choice
from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import Outcome, TaskRequest
from executor.results.room import check_room
from executor.state import records
from executor.state.history import LOG_FILE, History, Summary
from executor.state.usage import Use
from executor.supervisor.guard import Guard
from isolators.base import log, storage
from isolators.base.child import Message, Send, WatchedChild
from isolators.base.loop import Loop
from isolators.errors import LOOK_IN_DMESG, Cause, Failure


class _Release(Message):
    obstacle: str | None
    """Why a process of the task may remain, or None if the task has been released."""


class Registration:
    """A task's record and guard, which allow clean-up after a crash, and the summary that `ps` shows."""

    def __init__(self, request: TaskRequest, config: Config, at_last: ExitStack) -> None:
        """Registers the task, and adds to `at_last` the steps that remove its files and dismiss its guard."""
        self._request, self._config, self._history = request, config, History(request.state_dir)
        self.is_released = False
        state_dir, workspace, job = request.state_dir, request.workspace, request.job
        if not request.dry_run:
            check_room(
                storage.make_folder(state_dir),
                names_holders=not request.submitter,
            )
        name = choice.name_for(request, config)
        self.backend = choice.backend_named(name, rootless=os.geteuid() != 0)
        limited = job.resources(config.resources).controllers
        cgroups = self.backend.plan_cgroups(request.id, limited, confined=request.stays_in_cgroups)
        self.record = records.new_record(state_dir, request.id, request.holder, cgroups, workspace, name)
        self.lock = records.store(state_dir, self.record)
        # The guard is dismissed only after the files are gone.
        dismissal = at_last.enter_context(ExitStack())
        at_last.callback(self._discard)
        folder = storage.make_folder(self._history.folder_of(request.id))
        if workspace is None:
            log.add_file(f"{folder}/{LOG_FILE}")
        self.guard = Guard(state_dir, request.id)
        dismissal.callback(self.guard.dismiss)
        self._summary = Summary(
            id=request.id,
            name=job.name,
            mesos_task_id=request.external_id,
            owner=request.owner,
            image=job.image or request.rootfs_name,
            folder=workspace.on_host if workspace else folder,
            processes=[process.name for process in job.processes],
            ports=dict(request.ports),
            labels=dict(request.labels),
            folder_is_the_sandbox=bool(workspace and workspace.is_the_sandbox),
            is_forgotten=request.is_forgotten,
            volumes_in_sandbox=request.volumes_in_sandbox,
            sandbox_path=request.sandbox_path,
            created=self.record.created,
            stamp=storage.next_stamp(state_dir),
            output_offsets={"stdout": os.fstat(1).st_size, "stderr": os.fstat(2).st_size}
            if workspace
            else {},
        )

    def _save(self, summary: Summary) -> None:
        self._summary = summary
        if self._request.starts:
            self._history.save(summary)

    def note_start(self) -> None:
        # Imported while the launcher works, since at the task's end gpuexec may have been upgraded.
        import executor.results.retention
        import executor.state.accounts  # noqa: F401

        self._save(self._summary)

    def note_launched(self, launched: Launched) -> None:
        """Adds the container's facts to the summary. They are saved with the next change, moments later."""
        gpus, driver = [gpu.uuid for gpu in launched.gpus], launched.driver_version or None
        self._summary = replace(
            self._summary,
            started=time.time(),
            gpus=gpus,
            driver=driver,
            published=list(map(str, launched.forwards)),
        )

    def note_running(self) -> None:
        self._save(replace(self._summary, state="running"))

    def note_idle(self, since: float | None) -> None:
        self._save(replace(self._summary, idle_since=since))

    def note_health(self, health: str) -> None:
        if health != self._summary.health:
            self._save(replace(self._summary, health=health))

    def note_stopping(self) -> None:
        self._save(replace(self._summary, state="stopping"))

    def note_end(self, outcome: Outcome, usage: Use) -> None:
        from executor.state.accounts import record_end

        state = "killed" if outcome.cause is Cause.KILLED else "failed" if outcome.exit_code else "finished"
        summary = replace(
            self._summary,
            state=state,
            ended=time.time(),
            idle_since=None,
            exit_code=outcome.exit_code,
            cause=outcome.cause,
            message=outcome.message,
            usage=usage,
            signal=outcome.signal,
            failed_process=outcome.process,
        )
        if self._request.starts:
            record_end(self._request.state_dir, summary)

    def note_unkillable(self) -> None:
        cleanup.mark_unkillable(self._request.state_dir, self.record.id)

    def release_at_once(self) -> None:
        """Frees the task's GPUs if its processes can be proved gone with no wait, as is usual."""
        self.is_released = cleanup.release(self._request.state_dir, self.record, 0, is_own=True) is None

    def release(self, loop: Loop, wake: Callable[[], None]) -> Generator[None, object, None]:
        """Frees the task's GPUs if `release_at_once` could not, or else marks the task as unkillable.

        The proof may have to wait for the kernel, for Docker or for a lock, so a child gets it. Each of those
        waits has a limit of its own."""
        if self.is_released:
            return
        has_waited = self._history.is_unkillable(self.record.id)
        patience = cleanup.GLANCE if has_waited else cleanup.OWN_PATIENCE

        def work(send: Send) -> None:
            obstacle = cleanup.release(self._request.state_dir, self.record, patience, is_own=True)
            send(_Release(str(obstacle) if obstacle else None))

        result = yield from WatchedChild(loop, work, "clean up after the task", _Release).result(wake)
        if not isinstance(result, _Release):
            raise result or Failure("the task's clean-up ended with no word", LOOK_IN_DMESG)
        self.is_released = result.obstacle is None
        if result.obstacle:
            self.note_unkillable()
            log.at(log.INFO if has_waited else log.WARNING, "%s", result.obstacle)

    def _discard(self) -> None:
        from executor.results import retention

        state_dir, config = self._request.state_dir, self._config
        if not self._request.starts:
            # Such a launch has no summary, so its folder would pass for a task whose record is damaged.
            storage.remove_tree(self._history.folder_of(self.record.id))
        if self.is_released or not cleanup.release(state_dir, self.record, 0, is_own=True):
            try:
                cleanup.remove_files(state_dir, self.record)
            except Failure as failure:
                # The task's outcome has reported this failure already, and a later recovery tries again.
                log.info("%s", failure)
        retention.forget_old_tasks(state_dir, config.history)
        if config.history_output is not None:
            retention.keep_within(state_dir, config.history_output, self.record.id)
