"""`gpuexec attach`: follows a job or a task to its end, and fetches any results that are missing.

It takes a job over that has no client.
"""

import argparse

from executor.cli.submit import add_wait_flag
from executor.config import state_folder
from executor.framework import background
from executor.framework.record import Jobs
from executor.framework.user_interface import Mode
from executor.handles.job import find_job
from executor.handles.job_client import attend
from executor.handles.lookup import find_task
from executor.job.references import is_job_reference
from isolators.errors import EXIT_USAGE, Failure, Invalid


def add_follow_flags(parser: argparse.ArgumentParser) -> None:
    add_wait_flag(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("-d", "--detach", action="store_true", help="leave the job to a background client, and return")
    add("--keep-running", action="store_true", help="Ctrl-C leaves the job running, and does not stop it")


def mode_from(args: argparse.Namespace) -> Mode:
    return Mode.DETACH if args.detach else Mode.WATCH if args.keep_running else Mode.FOLLOW


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB", help="a submitted job's id or name, or that of a task of this host"
    )
    add_follow_flags(parser)


def main(args: argparse.Namespace) -> int:
    if not (is_job_reference(args.job) or Jobs(state_folder()).candidates(args.job)):
        if args.detach:
            raise Invalid("--detach is for a submitted job", "Leave it out.", EXIT_USAGE)
        return find_task(args.job).attach()
    record = find_job(args.job, takes_over=True).record
    if not record.attach():
        if args.detach:
            return 0
        if not (background.pid_of(record) or record.progress().is_over):
            raise Failure(f"another client is attached to {record.id}", "`gpuexec logs -f` works beside it.")
    return attend(record, mode_from(args), args.wait)
