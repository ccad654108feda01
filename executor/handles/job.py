"""A submitted job, one of its instances, or one attempt of that."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

from executor.config import state_folder
from executor.framework import background
from executor.framework.agent_files import AgentFiles
from executor.framework.instance import FINAL, LIVE, Instance
from executor.framework.observe import Observer
from executor.framework.progress import Progress
from executor.framework.record import JobRecord, Jobs, Request, Target
from executor.framework.user_interface import Mode
from executor.handles import agent_trees
from executor.handles.contract import End, LogChoice, Place, Source
from executor.handles.fetching import Fetched
from executor.handles.job_client import attend
from executor.handles.logs import job_logs
from executor.results.tally import Tally
from isolators.base import log
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid

_LOOK_SECONDS = 0.5
_CLIENT_SECONDS = 20.0
_QUIET_SECONDS = 5.0


def _unattended(record: JobRecord) -> str:
    said = background.last_words(record)
    why = f" ({said})" if said and not said.startswith("warning: ") else ""
    return f"the client of {record.id} has ended{why}, so its queue, retries and results wait"


def warn_if_unattended(record: JobRecord) -> None:
    if not record.has_client and not record.progress().is_over:
        log.warning("%s: `gpuexec attach -d %s` resumes it", _unattended(record), record.id)


def _check_attempt(target: Target, *, any_attempt: bool) -> None:
    record, number, attempt = target
    if number is not None and attempt is not None:
        latest = record.progress().instances[number].attempt
        if not 1 <= attempt <= latest or (attempt < latest and not any_attempt):
            why = "has ended" if 1 <= attempt < latest else "does not exist"
            problem = f"attempt {attempt} of {record.id}.{number} {why}"
            raise Invalid(problem, f"`gpuexec ps {record.id}.{number}` lists them.", EXIT_USAGE)


def find_job(text: str, *, takes_over: bool = False, any_attempt: bool = False) -> Target:
    """Says so if the job has lost its client. Without `any_attempt`, only the latest one can be named."""
    record = (target := Jobs(state_folder()).target(text)).record
    _check_attempt(target, any_attempt=any_attempt)
    if not takes_over:
        warn_if_unattended(record)
    elif not record.has_client and not record.progress().is_over:
        log.warning("the client of %s has ended, so this one takes over", record.id)
    return target


def missing_results(record: JobRecord, instances: Sequence[Instance]) -> Failure | None:
    """Those that a client is still at work on are not missing."""
    owed = (fetched := Fetched(record)).owed(instances)
    return fetched.failure(filter(fetched.failed_try, owed) if owed and record.has_client else owed)


class JobHandle:
    def __init__(self, target: Target) -> None:
        self._target, self._record, self._number = target, target.record, target.number
        self.id, self._fetched, self._grace = target.record.id, Fetched(target.record), 0.0

    @cached_property
    def _observer(self) -> Observer:
        """It needs the job's credentials, which its removal does not."""
        return Observer(self._record)

    def _chosen(self, progress: Progress) -> Sequence[Instance]:
        return progress.instances if self._number is None else [progress.instances[self._number]]

    def instances(self) -> Sequence[Instance]:
        """Each at its latest attempt, unless another is named."""
        instances, attempt = self._chosen(self._observer.progress()), self._target.attempt
        if self._number is None or attempt is None or attempt == instances[0].attempt:
            return instances
        return [self._record.attempts()[self._number][attempt]]

    @property
    def has_ended(self) -> bool:
        return self._record.progress().is_over and (self._record.is_closed or not self._record.framework_id)

    def wait(self) -> End:
        _check_attempt(self._target, any_attempt=False)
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
                raise Failure(_unattended(record), f"`gpuexec attach -d {record.id}` resumes it.")
            time.sleep(_LOOK_SECONDS / (5 if has_client else 1))
        ending = (known.deciding() if self._number is None else chosen[0]).ending
        code = ending.known_code if ending else 0
        return End(EXIT_LAUNCH_FAILED if code is None else code, self._fetched.failure(chosen))

    def ask_to_stop(self, grace: float | None) -> None:
        _check_attempt(self._target, any_attempt=False)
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
        """Returns True once the job's client has done it, and False if there is none and the lock is ours."""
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
        """With no client to see it through, this process is the job's client meanwhile."""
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
        return job_logs.show(self._target, self.instances, self._observer.access, choice)

    def sources(self, place: Place) -> Iterator[Source]:
        record = self._record
        if not (launched := [each for each in self.instances() if each.agent]):
            raise Failure(f"{self.id} has not been launched", "`gpuexec ps` shows its state.")
        for instance in launched:
            files = AgentFiles(record, instance, self._observer.access)
            number = instance.number if self._number is None and record.job.instances > 1 else None
            yield Source(number, partial(agent_trees.opened, files, is_sandbox=place.is_in_sandbox))

    def remove(self) -> int:
        """Its sandboxes stay on their agents, which alone can remove them."""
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


def _ended_records(state_dir: str) -> list[JobRecord]:
    """The one that ended last comes first. One that cannot be read is left alone."""
    ended = []
    for record in Jobs(state_dir).all():
        with suppress(OSError, Failure):
            if record.progress().is_over and (record.is_closed or not record.framework_id):
                ended.append((record.last_step, record))
    return [record for _, record in sorted(ended, key=lambda pair: -pair[0])]


def ended_jobs(state_dir: str) -> Iterator[tuple[JobHandle, float]]:
    return ((JobHandle(Target(each, None, None)), each.last_step) for each in _ended_records(state_dir))


def _is_dispensable(record: JobRecord) -> bool:
    """A job's record is the only way to the logs and files on its agents."""
    fetched = Fetched(record)
    for attempt in (each for own in record.attempts().values() for each in own.values() if each.has_run):
        kept = attempt.ending and attempt.ending.kept
        if background.is_unwatched(record) or not kept or kept.has_more:
            return False
        if kept.has_output and not fetched.has_come(attempt):
            return False
    return True


def forget_old_jobs(state_dir: str, keep: int) -> None:
    """Beyond the `keep` that ended last, a job stays only if its user may still want something of it."""
    if Jobs(state_dir).count() > keep:
        for record in _ended_records(state_dir)[keep:]:
            with suppress(OSError, Failure):
                if _is_dispensable(record) and not record.has_client:
                    record.remove()
