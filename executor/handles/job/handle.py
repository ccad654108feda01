"""The Handle of a submitted job, of one of its instances, or of one attempt of an instance."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from executor.config import ConfigFlags, load_config, state_folder
from executor.config.submit import SubmitSettings
from executor.framework import background
from executor.framework.agent_files import AgentFiles
from executor.framework.instance import FINAL, LIVE, Instance, State, task_id_of
from executor.framework.observe import Observer
from executor.framework.progress import Progress
from executor.framework.record import Request, Target
from executor.framework.user_interface import Mode
from executor.handles.contract import Command, End, FollowChoice, LogChoice, Place, Source, Status
from executor.handles.job import agent_trees, logs, remote_shell, status
from executor.handles.job.client import attend, mode_of
from executor.handles.job.fetching import Fetched
from executor.handles.job.retention import ended_records
from executor.handles.job.targets import check_attempt, why_unattended
from executor.handles.task.handle import TaskHandle
from executor.results.tally import Tally
from executor.state.history import History
from isolators.base import log
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid

_LOOK_SECONDS = 0.5
_CLIENT_SECONDS = 20.0
_QUIET_SECONDS = 5.0


class JobHandle:
    """Does for a submitted job what `Handle` describes."""

    def __init__(self, target: Target) -> None:
        self._target, self._record, self._number = target, target.record, target.number
        self.id, self._fetched, self._grace = target.record.id, Fetched(target.record), 0.0

    @cached_property
    def _observer(self) -> Observer:
        """The job's state at its master. It is made late, as it needs credentials that `remove` does not."""
        return Observer(self._record)

    def _chosen(self, progress: Progress) -> Sequence[Instance]:
        return progress.instances if self._number is None else [progress.instances[self._number]]

    def _instances(self) -> Sequence[Instance]:
        """Returns the chosen instances, each at its latest attempt unless an earlier attempt was named."""
        instances, attempt = self._chosen(self._observer.progress()), self._target.attempt
        if self._number is None or attempt is None or attempt == instances[0].attempt:
            return instances
        return [self._record.attempts()[self._number][attempt]]

    @property
    def has_ended(self) -> bool:
        return self._record.progress().is_over and (self._record.is_closed or not self._record.framework_id)

    def status(self) -> Status:
        return status.of_instances(self._target, self._instances())

    def _running_instance(self) -> Instance:
        job = self._record.job
        if self._number is None and job.instances > 1:
            remedy = f"Name one, as in {self.id}.0."
            raise Invalid(f"{self.id} has {job.instances} instances", remedy, EXIT_USAGE)
        instance = self._observer.progress().instances[self._number or 0]
        if instance.state is not State.RUNNING:
            problem = f"{self.id}.{instance.number} is not running: it is {instance.state}"
            raise Failure(problem, "`gpuexec logs` and `cp` reach what it has left.")
        return instance

    def execute(self, command: Command, config_flags: ConfigFlags) -> int:
        """Runs the command directly if this host is the agent and the caller can see the task there.
        Otherwise it goes through ssh."""
        check_attempt(self._target, any_attempt=False)
        instance, state_dir = self._running_instance(), state_folder()
        for task in History(state_dir).all():
            if task.mesos_task_id == task_id_of(self.id, instance):
                return TaskHandle(state_dir, task).execute(command, config_flags)
        return remote_shell.execute(self.id, instance, command, load_config(config_flags).submit)

    def execute_through_ssh(self, command: Command, settings: SubmitSettings) -> int:
        """Runs the command through ssh even if this host is the agent, as `submit -it` does."""
        return remote_shell.execute(self.id, self._running_instance(), command, settings)

    def attach(self, choice: FollowChoice) -> int:
        """Follows the whole job, and takes it over if it has no client."""
        record = self._record
        if not record.attach():
            if choice.detaches:
                return 0
            if not (background.pid_of(record) or record.progress().is_over):
                problem = f"another client is attached to {self.id}"
                raise Failure(problem, "`gpuexec logs -f` works beside it.")
        return attend(record, mode_of(choice), choice.wait)

    def wait(self) -> End:
        check_attempt(self._target, any_attempt=False)
        record, progress = self._record, self._record.progress()
        while True:
            if has_client := record.has_client:
                for instance in record.news():
                    progress.adopt(instance)
                known = progress
            else:
                progress, known = record.progress(), self._observer.progress()
            chosen = self._chosen(known)
            if all(each.state in FINAL for each in chosen):
                is_closing = self._number is None and not record.is_closed
                if not has_client or not (is_closing or self._fetched.are_awaited(chosen)):
                    break
            elif not has_client and not any(each.state in LIVE for each in chosen):
                raise Failure(why_unattended(record), f"`gpuexec attach -d {record.id}` resumes it.")
            time.sleep(_LOOK_SECONDS / (5 if has_client else 1))
        ending = (known.deciding() if self._number is None else chosen[0]).ending
        code = ending.known_code if ending else 0
        return End(EXIT_LAUNCH_FAILED if code is None else code, self._fetched.failure(chosen))

    def ask_to_stop(self, grace: float | None) -> None:
        check_attempt(self._target, any_attempt=False)
        self._grace = grace or 0
        if self._number is None:
            self._record.ask_to_stop(grace)
        else:
            self._record.request(Request(stop=self._number, grace=grace))

    def _has_stopped(self, progress: Progress) -> bool:
        if self._number is not None and not progress.is_over:
            members = progress.instances if self._record.job.gang else self._chosen(progress)
            return all(each.state in FINAL for each in members)
        return progress.is_over and self._record.is_closed

    def _await_client(self, is_done: Callable[[Progress], bool], limit: float | None) -> bool:
        """Waits until the job's client has made `is_done` true, and then returns True.

        Returns False if the job has no client, and this process then holds the record's lock. Raises once
        `limit` seconds have passed."""
        record = self._record
        began, has_said, progress = time.monotonic(), False, record.progress()
        while not record.attach():
            for instance in record.news():
                progress.adopt(instance)
            if is_done(progress):
                return True
            if limit and (waited := time.monotonic() - began) > _QUIET_SECONDS:
                if not has_said:
                    has_said = True
                    log.warning(
                        "waiting up to %g s for the client that is attached to %s to stop it", limit, self.id
                    )
                if waited > limit:
                    raise Failure(
                        f"the client that is attached to {self.id} has not stopped it",
                        "It may be suspended or have no master. Resume it, or end it and try again.",
                    )
        return False

    def await_stop(self) -> None:
        """Waits for the stop and the results. If the job has no client, this process is its client
        meanwhile."""
        record, limit = self._record, self._record.stop_seconds + self._grace + _CLIENT_SECONDS
        if not (
            self._await_client(self._has_stopped, limit)
            and self._await_client(lambda known: not self._fetched.are_awaited(self._chosen(known)), None)
        ):
            try:
                if code := attend(record, Mode.STOP):
                    raise Failure(f"the wait for {self.id} was broken off", "Run this again.", exit_code=code)
            finally:
                record.detach()
        # A job that is stopped before anything of it has run leaves no record.
        if os.path.isdir(record.folder) and (
            missing := self._fetched.failure(self._chosen(record.progress()))
        ):
            raise missing

    def send_signal(self, number: int) -> None:
        raise Invalid(
            "Mesos carries no other signal than a stop to a submitted job",
            "Leave out --signal, or use `gpuexec exec JOB.N kill`.",
            EXIT_USAGE,
        )

    def show_logs(self, choice: LogChoice) -> int:
        return logs.show(self._target, self._instances, self._observer.access, choice)

    def files(self, place: Place) -> Iterator[Source]:
        record = self._record
        if not (launched := [each for each in self._instances() if each.agent]):
            raise Failure(f"{self.id} has not been launched", "`gpuexec ps` shows its state.")
        for instance in launched:
            files = AgentFiles(record, instance, self._observer.access)
            number = instance.number if self._number is None and record.job.instances > 1 else None
            yield Source(number, partial(agent_trees.opened, files, is_sandbox=place.is_in_sandbox))

    def remove(self) -> int:
        """Removes the job's record. The job's sandboxes stay on their agents, which alone can remove them."""
        record = self._record
        if self._number is not None:
            raise Invalid("an instance cannot be removed without its job", f"Name {self.id}.", EXIT_USAGE)
        if not self.has_ended:
            raise Failure(f"{self.id} has not ended", "Stop it first, or give --force.")
        deadline = time.monotonic() + _QUIET_SECONDS
        while not record.attach():
            if time.monotonic() > deadline:
                raise Failure(
                    f"a client is still at work on {self.id}", "`gpuexec wait` waits for its results."
                )
        size = Tally().add(record.folder).size
        record.remove()
        record.detach()
        return size


def ended_jobs(state_dir: str) -> Iterator[tuple[JobHandle, float]]:
    """Yields each job that is over, with the time of its end."""
    return ((JobHandle(Target(each, None, None)), each.last_step) for each in ended_records(state_dir))
