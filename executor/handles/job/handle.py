"""The Handle of a submitted job, of one of its instances, or of one attempt of an instance."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial

from executor.config import ConfigFlags, load_config, state_folder
from executor.handles.contract import Command, End, FollowChoice, LogChoice, Place, Source, Status
from executor.handles.job import logs, remote_shell, status
from executor.handles.job.following import attend, mode_of
from executor.handles.job.showing.user_interface import announce
from executor.handles.job.showing.wording import tally
from executor.handles.task.execution import execute_confined
from executor.handles.task.handle import TaskHandle
from executor.results.tree import Tree
from executor.scheduler import protocol
from executor.scheduler.client import trees
from executor.scheduler.client.connection import Scheduler, descriptor_from
from executor.scheduler.client.job import SubmittedJob
from executor.scheduler.policy.instance import FINAL, Instance, State, task_id_of
from executor.scheduler.whereabouts import TEAMS_SOCKET
from executor.state.history import History
from isolators.base import log
from isolators.errors import EXIT_USAGE, Failure, Invalid

_LOOK_SECONDS = 2.0
_QUIET_SECONDS = 5.0
_STOP_SPARE_SECONDS = 60.0


class JobHandle:
    """Does for a submitted job what `Handle` describes."""

    def __init__(
        self, scheduler: Scheduler, job_id: str, number: int | None = None, attempt: int | None = None
    ) -> None:
        self._scheduler, self.id, self._number, self._attempt = scheduler, job_id, number, attempt
        self._grace = 0.0

    @cached_property
    def _job(self) -> SubmittedJob:
        job = SubmittedJob.described(self._scheduler, self.id)
        if (self._number or 0) >= (count := job.stored.instances):
            raise Invalid(
                f"{self.id} has no instance {self._number}", f"They go from 0 to {count - 1}.", EXIT_USAGE
            )
        if self._attempt is not None and self._attempt not in job.attempts.get(self._number or 0, ()):
            raise self._no_such_attempt("does not exist")
        return job

    def _no_such_attempt(self, why: str) -> Invalid:
        problem = f"attempt {self._attempt} of {self.id}.{self._number} {why}"
        return Invalid(problem, f"`gpuexec ps {self.id}.{self._number}` lists them.", EXIT_USAGE)

    def _chosen(self) -> Sequence[Instance]:
        """Returns the chosen instances as they stand now. An earlier attempt cannot be acted on."""
        instances = self._job.progress.instances
        if self._number is None:
            return instances
        if self._attempt not in (None, instances[self._number].attempt):
            raise self._no_such_attempt("has ended")
        return [instances[self._number]]

    def _shown(self) -> Sequence[Instance]:
        """Returns the chosen instances, each at its latest attempt unless an earlier attempt was named."""
        job, number, attempt = self._job, self._number, self._attempt
        is_earlier = number is not None and attempt not in (None, job.progress.instances[number].attempt)
        return [job.attempts[number or 0][attempt or 0]] if is_earlier else self._chosen()

    @property
    def has_ended(self) -> bool:
        return self._job.progress.is_over

    @property
    def owes_results(self) -> bool:
        return self.has_ended and any(map(self._job.is_owed, self._job.progress.instances))

    def status(self) -> Status:
        return status.of_instances(self._job, self._shown(), self._number, self._attempt)

    def _running_instance(self) -> Instance:
        if self._number is None and (count := self._job.stored.instances) > 1:
            raise Invalid(f"{self.id} has {count} instances", f"Name one, as in {self.id}.0.", EXIT_USAGE)
        if (instance := self._chosen()[0]).state is not State.RUNNING:
            problem = f"{self.id}.{instance.number} is not running: it is {instance.state}"
            raise Failure(problem, "`gpuexec logs` and `cp` reach what it has left.")
        return instance

    def _execute(self, instance: Instance, command: Command, config_flags: ConfigFlags) -> int:
        job, task_id, state_dir = self._job, task_id_of(self.id, instance), state_folder()
        if address := self._scheduler.host:
            return remote_shell.through_scheduler(address, task_id, command, load_config(config_flags).submit)
        for task in History(state_dir).all():
            if task.mesos_task_id == task_id:
                return TaskHandle(state_dir, task).execute(command, config_flags)
        if job.stored.destination:
            return remote_shell.on_agent(task_id, instance, command, load_config(config_flags).submit)
        with descriptor_from(TEAMS_SOCKET, protocol.Enter(self.id, instance.number)) as connection:
            return execute_confined(connection, task_id, command)

    def execute(self, command: Command, config_flags: ConfigFlags) -> int:
        """Runs the command directly if the caller can see the task on this host, through the team's scheduler
        if that runs it here, and otherwise through ssh."""
        instance = self._running_instance()
        with self._job.held():
            return self._execute(instance, command, config_flags)

    def attach(self, choice: FollowChoice) -> int:
        """Follows the whole job."""
        self._chosen()
        (job := self._job).resume()
        with job.held():
            return attend(job, mode_of(choice), choice.wait, since=job.view.standing.seen)

    def retry(self, choice: FollowChoice, *, killed_too: bool) -> int:
        """Runs again what has failed of the job or instance, follows the job, and returns the exit code."""
        job, chosen = self._job, self._chosen()
        wanted = {State.FAILED, State.KILLED} if killed_too or self._number is not None else {State.FAILED}
        numbers = [each.number for each in chosen if each.state in wanted]
        if job.progress.is_stopping and self._number is None:
            raise Failure(f"{self.id} is still stopping", f"`gpuexec kill {self.id}` waits for that.")
        if self._number is not None and not numbers:
            remedy = "Submit it anew." if chosen[0].state in FINAL else "Wait for its end, or kill it first."
            raise Failure(f"{self.id}.{self._number} has not failed: it is {chosen[0].state}", remedy)
        if not numbers:
            hint = "; --killed runs those that were stopped" if job.progress.counts[State.KILLED] else ""
            announce("nothing of %s has failed (%s)%s", self.id, tally(job.progress), hint)
            return 0
        # A job that is not over still has its secrets. For any other, a missing one is found out first.
        secrets = job.secrets() if job.progress.is_over or job.view.lacks_secrets else None
        since = job.last_step
        self._scheduler.tell(protocol.Retry(self.id, numbers, secrets))
        job.refresh()
        return attend(job, mode_of(choice), choice.wait, since=since)

    def _await(self, is_done: Callable[[], bool], limit: float | None = None) -> None:
        """Waits until `is_done`, for `limit` seconds at most in which no instance ends."""
        job, began, has_said = self._job, time.monotonic(), False
        while not is_done():
            live = len(job.progress.live)
            job.refresh(_LOOK_SECONDS)
            began = time.monotonic() if len(job.progress.live) < live else began
            if limit is None and job.view.lacks_secrets and job.progress.waiting and not job.progress.live:
                raise Failure(f"{self.id} cannot go on: {job.view.why}", "")
            if limit and (waited := time.monotonic() - began) > _QUIET_SECONDS:
                if not has_said:
                    has_said = True
                    log.warning("waiting up to %g s for the job to stop: %s", limit, tally(job.progress))
                if waited > limit:
                    why = job.view.trouble or "an agent is away, or a process cannot be killed"
                    raise Failure(f"{self.id} has not stopped within {limit:g} s: {why}", "The stop stands.")

    def _await_results(self) -> Failure | None:
        job = self._job
        if job.is_fetched_here and (awaited := job.awaited(self._chosen())):
            job.fetch_here(awaited)
        self._await(lambda: not job.awaited(self._chosen()))
        return job.failure(self._chosen())

    def _is_final(self) -> bool:
        is_whole = self._number is None or self._job.stored.gang
        return (
            self._job.progress.is_over
            if is_whole
            else self._job.progress.instances[self._number or 0].state in FINAL
        )

    def wait(self) -> End:
        self._chosen()
        self._attempt = None
        self._await(self._is_final)
        missing = self._await_results()
        ending = (self._job.progress.deciding() if self._number is None else self._chosen()[0]).ending
        if ending and (ending.stopped_by or (not ending.at and ending.cause != "killed")):
            log.warning("%s: %s", self.id, ending.message)
        return End(ending.exit_code if ending else 0, missing)

    def ask_to_stop(self, grace: float | None) -> None:
        self._chosen()
        self._grace = grace or 0
        self._job.stop(self._number, grace)

    def await_stop(self) -> None:
        self._job.refresh()
        self._await(self._is_final, self._job.stored.stop_seconds + self._grace + _STOP_SPARE_SECONDS)
        if missing := self._await_results():
            raise missing

    def send_signal(self, number: int) -> None:
        raise Invalid(
            "the scheduler carries no other signal than a stop to a submitted job",
            "Leave out --signal, or use `gpuexec exec JOB.N kill`.",
            EXIT_USAGE,
        )

    def show_logs(self, choice: LogChoice) -> int:
        return logs.show(
            self._job, self._shown, choice, is_whole=self._number is None, is_attempt=bool(self._attempt)
        )

    def files(self, place: Place) -> Iterator[Source]:
        def opened(instance: Instance) -> "nullcontext[Tree]":
            return nullcontext(trees.opened(self._job.files(instance), is_sandbox=place.is_in_sandbox))

        if not (launched := [each for each in self._shown() if each.agent]):
            raise Failure(f"{self.id} has not been launched", "`gpuexec ps` shows its state.")
        for instance in launched:
            is_one_of_many = self._number is None and self._job.stored.instances > 1
            yield Source(instance.number if is_one_of_many else None, partial(opened, instance))

    def remove(self) -> int:
        if self._number is not None:
            raise Invalid("an instance cannot be removed without its job", f"Name {self.id}.", EXIT_USAGE)
        return self._job.remove()
