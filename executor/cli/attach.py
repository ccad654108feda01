"""`gpuexec attach`: follows a submitted job, and takes it over if it has no client."""

import argparse

from executor.cli.job_client import attend
from executor.cli.jobs import find_job
from executor.cli.submit import add_wait_flag
from executor.framework import background
from executor.framework.audience import Mode
from isolators.errors import Failure


def add_follow_flags(parser: argparse.ArgumentParser) -> None:
    add_wait_flag(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("-d", "--detach", action="store_true", help="leave the job to a background client, and return")
    add("--keep-running", action="store_true", help="Ctrl-C leaves the job running, and does not stop it")


def mode_from(args: argparse.Namespace) -> Mode:
    return Mode.DETACH if args.detach else Mode.WATCH if args.keep_running else Mode.FOLLOW


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="a submitted job's id or name")
    add_follow_flags(parser)


def main(args: argparse.Namespace) -> int:
    record = find_job(args.job, takes_over=True).record
    if not record.attach():
        if args.detach:
            return 0
        if not (background.pid_of(record) or record.progress().is_over):
            raise Failure(f"another client is attached to {record.id}", "`gpuexec logs -f` works beside it.")
    return attend(record, mode_from(args), args.wait)
