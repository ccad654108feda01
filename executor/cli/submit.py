"""`gpuexec submit`: a job on a Mesos cluster."""

import argparse
import os

from msgspec.structs import replace

from executor.cli import remote_shell
from executor.cli.cluster import destination_from
from executor.cli.flags.master_flags import add_master_flags
from executor.cli.flags.project_flags import add_project_flags, make_output_folder, with_project
from executor.config import load_config, state_folder
from executor.config.submit import SubmitSettings
from executor.framework import wording
from executor.framework.access import Access
from executor.framework.record import JobRecord, Jobs, Target
from executor.framework.storing import submitters_ids, to_stored_job
from executor.framework.task_builder import Deployment, check_submittable, demand_of
from executor.framework.user_interface import Mode
from executor.handles.job import JobHandle, forget_old_jobs
from executor.handles.job_client import attend
from executor.job import packing
from executor.job.flags import add_job_arguments, duration, job_from
from executor.job.model import Job
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Invalid


def add_wait_flag(parser: argparse.ArgumentParser) -> None:
    text = "give up after this long with nothing running and no offer that fits"
    parser.add_argument("--wait", type=duration, metavar="DURATION", help=text)


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add_project_flags(parser)
    add_wait_flag(parser)
    add_master_flags(parser)
    add = parser.add_argument
    add("--role", help="the role to ask for offers in; by default *")
    add("--instances", metavar="N", help="run it this many times, as room allows")
    add("--gang", action="store_const", const=True, help="start all instances together, or none")
    add("--retries", metavar="N", help="how often a failed instance or gang runs again")
    add("--constraint", dest="constraints", action="append", default=[], metavar="ATTRIBUTE=VALUE")
    add("--placement", metavar="pack|spread")
    add("-d", "--detach", action="store_true", help="print the job's id, and leave it to a background client")
    add("-i", "--interactive", action="store_true", help="pass standard input on, through your ssh")
    add(
        "-t",
        "--tty",
        action="store_true",
        help="give the command, by default a shell, a terminal through your ssh",
    )
    add("--dry-run", action="store_true", help="show what would be asked for, and submit nothing")
    add("--taskfs", metavar="NAME", help="have the agent provide this image as the task's filesystem")
    add(
        "--executor-image", metavar="NAME", help="run the executor in this image, from `gpuexec bundle image`"
    )
    add("--executor-command", metavar="SHELL", help="what the agent runs; by default gpuexec-executor")


def _check_flags(args: argparse.Namespace) -> None:
    if args.detach and (args.interactive or args.tty):
        remedy = "Submit a command that waits, such as `sleep infinity`, and use `gpuexec exec -it`."
        raise Invalid("a detached job has no terminal or input", remedy, EXIT_USAGE)


def _with_default_user(job: Job, settings: SubmitSettings) -> Job:
    uid, gid = submitters_ids()
    return replace(job, user=f"{uid}:{gid}") if settings.own_ids and job.user is None else job


def _session(
    record: JobRecord, job: Job, argv: list[str], args: argparse.Namespace, settings: SubmitSettings
) -> int:
    """The job lasts for as long as the command does."""
    code = attend(record, Mode.START, args.wait, job)
    if not record.has_client or record.lock is not None:
        return code or EXIT_LAUNCH_FAILED
    try:
        flags = ["--interactive"] * args.interactive + ["--tty"] * args.tty
        return code or remote_shell.execute(
            record, remote_shell.running_instance(record, 0), flags, argv, settings
        )
    finally:
        # The background client sees to it even if the terminal has gone.
        (handle := JobHandle(Target(record, None, None))).ask_to_stop(None)
        handle.await_stop()


def main(args: argparse.Namespace) -> int:
    _check_flags(args)
    config = load_config(args.config)
    job = _with_default_user(packing.with_files_read(with_project(job_from(args), args)), config.submit)
    job, argv = remote_shell.as_session(job) if args.interactive or args.tty else (job, [])
    destination = destination_from(args, config.submit)
    deployment = Deployment(
        executor_image=args.executor_image or config.submit.executor_image,
        executor_command=args.executor_command or config.submit.executor_command,
        taskfs=args.taskfs,
    )
    # Whatever can be refused is, before anything is sent or recorded.
    check_submittable(with_secrets := packing.with_secrets_read(job), deployment)
    job.warning()
    principal = Access(destination).principal
    make_output_folder(None if args.dry_run else args.output)
    if job.code:
        from executor.framework.code_store import with_code_sent

        job = with_code_sent(job, config.submit.code_store, config.images, is_dry_run=args.dry_run)
        check_submittable(with_secrets := replace(with_secrets, code=job.code), deployment)
    if args.dry_run:
        print(wording.describe(job, demand_of(job), destination, principal, deployment))
        return 0
    forget_old_jobs(state_folder(), config.history)
    record = Jobs(state_folder()).create(
        to_stored_job(job, args.job[0] if args.job else None, destination, deployment, args.output)
    )
    if argv:
        return _session(record, with_secrets, argv, args, config.submit)
    try:
        return attend(record, Mode.DETACH if args.detach else Mode.FOLLOW, args.wait, with_secrets)
    finally:
        if args.detach and os.path.isdir(record.folder):
            print(record.id)
