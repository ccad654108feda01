"""Sends a new job to a scheduler, and stays with it for as long as `submit` was asked to."""

import hashlib
import os
import signal
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.config import Config, chosen_configs
from executor.config.submit import SubmitSettings
from executor.handles.contract import Command
from executor.handles.job.following import attend
from executor.handles.job.handle import JobHandle
from executor.handles.job.remote_shell import SSH_FAILED
from executor.handles.job.showing import wording
from executor.handles.job.showing.user_interface import Mode
from executor.job import publishing, templates
from executor.job.keys.program import Code, argv_of
from executor.job.model import Job
from executor.scheduler import protocol
from executor.scheduler.client.choosing import scheduler_for
from executor.scheduler.client.job import SubmittedJob, forget_sent, note_sent
from executor.scheduler.policy.instance import Fate, State
from executor.scheduler.protocol import CHUNK, Away, Choices
from executor.scheduler.store import secrets
from executor.scheduler.store.records import StoredJob, Surroundings
from executor.scheduler.whereabouts import Where
from isolators.base import log, storage
from isolators.base.caller import callers_ids, sudo_user
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid

_SHELL = "command -v bash >/dev/null && exec bash; exec sh"
_IDLE = "trap 'exit 0' TERM; while :; do sleep 3600 & wait $! || exit; done"
_CALLERS_VARIABLES = "PATH", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_ID"
_LOST_CONNECTION = 128 + signal.SIGHUP, SSH_FAILED


def with_default_user(job: Job, settings: SubmitSettings) -> Job:
    """Gives a job that names no user the submitter's ids, if `submit.own_ids` says to."""
    uid, gid = callers_ids()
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


def follow(job: SubmittedJob, wait: float | None, *, detaches: bool) -> int:
    """Follows a new job to its end, or only until what fits has started, and returns the exit code."""
    return attend(job, Mode.DETACH if detaches else Mode.FOLLOW, wait, is_new=True)


def _end_session(job: SubmittedJob, handle: JobHandle) -> None:
    """Stops a session's job, and says so if something else had ended it first."""
    handle.ask_to_stop(None)
    handle.await_stop()
    job.refresh()
    if needy := (instance := job.progress.instances[0]).preempted_by:
        log.error("the session was preempted for %s", needy)
    elif (ending := instance.ending) and (ending.stopped_by or ending.fate is not Fate.KILLED):
        log.error("%s", ending.message)


def run_session(job: SubmittedJob, command: Command, where: Where, wait: float | None) -> int:
    """Waits for the job to start, runs the command in it, and stops the job when the command exits.

    If the terminal or ssh has lost its connection, the job is left for its user to come back to. The
    scheduler stops it once no command has held it for a while."""
    with job.held():
        code = attend(job, Mode.START, wait, is_new=True)
        if code or not job.progress.counts[State.RUNNING]:
            return code or EXIT_LAUNCH_FAILED
        handle = JobHandle(job.scheduler, job.id)
        try:
            code = handle.execute(command, where.config)
        finally:
            if code not in _LOST_CONNECTION:
                _end_session(job, handle)
    if code in _LOST_CONNECTION:
        with suppress(Failure):
            seconds = job.scheduler.begin(protocol.Hold(job.id)).answer(float)
            log.warning(
                "the job stays for %g s, in which `gpuexec exec -it %s sh` gets back in", seconds, job.id
            )
    return code


class NewJob:
    """A job that has not been submitted yet. Making one reads its secrets and finds its scheduler."""

    def __init__(self, job: Job, choices: Choices, where: Where, config: Config) -> None:
        self._job, self._choices, self._where, self._config = job, choices, where, config
        self._secrets = secrets.secrets_of(job)
        self._scheduler = scheduler_for(where, choices.master)
        self._archive: bytes | None = None

    def _pack_code(self, *, is_dry_run: bool) -> None:
        """Puts a small project in the job. A large one goes to the scheduler, unless the user's own scheduler
        would only have to pass it on to the code store."""
        if not (project := self._job.project) or not project.source:
            return
        from executor.scheduler.store import code

        config, scheduler = self._config, self._scheduler
        if self._choices.master and not scheduler.host and scheduler.welcome.is_privileged:
            self._job = code.with_code_sent(
                self._job, config.submit.code_store, config.images, is_dry_run=is_dry_run
            )
        elif len(archive := code.packed(project)[0]) <= code.MAX_CARRIED:
            self._job = replace(self._job, code=Code(base64=archive))
        else:
            self._job, self._archive = replace(self._job, code=None), archive

    def _surroundings(self) -> Surroundings:
        os.umask(umask := os.umask(0))
        if self._scheduler.host:
            return Surroundings(umask=umask)
        config = list(map(os.path.abspath, chosen_configs(self._where.config)))
        variables = {name: os.environ[name] for name in _CALLERS_VARIABLES if name in os.environ}
        return Surroundings(config=config, variables=variables, umask=umask)

    def _request(self, job_file: str | None, output: str | None) -> protocol.Submit:
        return protocol.Submit(
            id=f"job-{storage.random_name()}",
            keys=msgspec.json.encode(documents.plain(secrets.without_secrets(self._job))),
            secrets=self._secrets,
            origin=secrets.origin_of(self._job, job_file, output),
            choices=self._choices,
            surroundings=self._surroundings(),
            submitter=sudo_user(),
            remote_host=os.uname().nodename if self._scheduler.host else None,
        )

    def _send(self, request: protocol.Submit) -> StoredJob:
        if len(protocol.framed(0, request)) > protocol.LARGEST_REQUEST:
            raise Invalid("with its files, code and secrets the job is over 1 MiB", "Carry less.", EXIT_USAGE)
        stored = self._scheduler.ask(request, StoredJob, may_take_long=True)
        if stored.destination and (unkept := publishing.unkept_by_mesos(self._job.publish)):
            log.warning("%s", unkept)
        return stored

    def dry_run(self) -> str:
        """Describes what would be asked for, and submits nothing."""
        self._pack_code(is_dry_run=True)
        stored = self._send(replace(self._request(None, None), is_dry_run=True))
        return wording.describe(self._job, stored, self._scheduler.name, sends_code=self._archive is not None)

    def submit(
        self, job_file: str | None, output: str | None, *, is_session: bool, may_wait: bool
    ) -> SubmittedJob:
        """Sends the job and its code. With `may_wait` it is taken even if no agent could hold it now."""
        self._pack_code(is_dry_run=False)
        request = replace(self._request(job_file, output), is_session=is_session, may_never_fit=may_wait)
        if archive := self._archive:
            request.code_digest = hashlib.sha256(archive).hexdigest()
            for offset in range(0, len(archive), CHUNK):
                self._scheduler.tell(protocol.SendCode(offset, archive[offset : offset + CHUNK]))
        if self._scheduler.host:
            note_sent(request.id, request.origin)
        try:
            stored = self._send(request)
        except Failure as failure:
            if self._scheduler.host and not isinstance(failure, Away):
                forget_sent(request.id)
            raise
        (job := SubmittedJob(self._scheduler, stored, request.keys)).refresh()
        return job
