"""Checks a new job, records it, and stays with it for as long as `submit` was asked to."""

from typing import NamedTuple

from msgspec.structs import replace

from executor.config import Config, state_folder
from executor.config.submit import SubmitSettings
from executor.framework import wording
from executor.framework.access import Access, Destination
from executor.framework.record import JobRecord, Jobs, Target
from executor.framework.storing import submitters_ids, to_stored_job
from executor.framework.task_builder import Deployment, check_submittable, demand_of
from executor.framework.user_interface import Mode
from executor.handles.contract import Command
from executor.handles.job.client import attend
from executor.handles.job.handle import JobHandle
from executor.handles.job.retention import forget_old_jobs
from executor.job import packing, templates
from executor.job.keys.program import argv_of
from executor.job.model import Job
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Invalid

_SHELL = "command -v bash >/dev/null && exec bash; exec sh"
_IDLE = "trap 'exit 0' TERM; while :; do sleep 3600 & wait $! || exit; done"


def with_default_user(job: Job, settings: SubmitSettings) -> Job:
    """Gives a job that names no user the submitter's ids, if `submit.own_ids` says to."""
    uid, gid = submitters_ids()
    return replace(job, user=f"{uid}:{gid}") if settings.own_ids and job.user is None else job


def as_session(job: Job) -> tuple[Job, list[str]]:
    """Splits a job for `submit -it` into a job that only idles, and the command to run inside it."""
    if job.instances > 1 or job.processes or job.retries:
        remedy = "Submit it with --detach, and use `gpuexec exec -it JOB.N`."
        raise Invalid(
            "-i and -t are for one instance of a single command, with no retries", remedy, EXIT_USAGE
        )
    filled = templates.with_params(job)
    entrypoint = [job.entrypoint] if isinstance(job.entrypoint, str) else job.entrypoint or ()
    argv = [*(word for word in entrypoint if word), *(argv_of(filled.command) if filled.command else ())]
    return replace(job, command=_IDLE, entrypoint=""), argv or argv_of(_SHELL)


class SubmittedJob(NamedTuple):
    """A job that has just been recorded. This process holds the record's lock, and so is its client."""

    record: JobRecord
    with_secrets: Job

    def run(self, *, detaches: bool, wait: float | None) -> int:
        """Follows the job to its end or leaves it to a background client, and returns the exit code."""
        return attend(self.record, Mode.DETACH if detaches else Mode.FOLLOW, wait, self.with_secrets)

    def run_session(self, command: Command, settings: SubmitSettings, wait: float | None) -> int:
        """Starts the job, runs the command in it through ssh, and stops the job when the command exits."""
        record = self.record
        code = attend(record, Mode.START, wait, self.with_secrets)
        if not record.has_client or record.lock is not None:
            return code or EXIT_LAUNCH_FAILED
        handle = JobHandle(Target(record, None, None))
        try:
            return code or handle.execute_through_ssh(command, settings)
        finally:
            # The background client carries out the stop even if the terminal has gone.
            handle.ask_to_stop(None)
            handle.await_stop()


class NewJob:
    """A job that has not been submitted yet. Making one checks it, before anything is sent or recorded."""

    def __init__(self, job: Job, destination: Destination, deployment: Deployment, config: Config) -> None:
        self._job, self._destination, self._deployment, self._config = job, destination, deployment, config
        self._with_secrets = packing.with_secrets_read(job)
        check_submittable(self._with_secrets, deployment)
        job.warning()
        self._principal = Access(destination).principal

    def _send_code(self, *, is_dry_run: bool) -> None:
        if not self._job.code:
            return
        from executor.framework.code_store import with_code_sent

        config = self._config
        self._job = with_code_sent(self._job, config.submit.code_store, config.images, is_dry_run=is_dry_run)
        self._with_secrets = replace(self._with_secrets, code=self._job.code)
        check_submittable(self._with_secrets, self._deployment)

    def dry_run(self) -> str:
        """Describes what would be asked of the cluster, and sends nothing."""
        self._send_code(is_dry_run=True)
        job = self._job
        return wording.describe(job, demand_of(job), self._destination, self._principal, self._deployment)

    def submit(self, job_file: str | None, output: str | None) -> SubmittedJob:
        """Sends the job's code and records the job. The master hears of it only once it is run."""
        self._send_code(is_dry_run=False)
        forget_old_jobs(state_dir := state_folder(), self._config.history)
        stored = to_stored_job(self._job, job_file, self._destination, self._deployment, output)
        return SubmittedJob(Jobs(state_dir).create(stored), self._with_secrets)
