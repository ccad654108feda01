"""`gpuexec submit`: runs a job on a Mesos cluster."""

import argparse
import os

from executor.cli.flags.follow_flags import add_wait_flag
from executor.cli.flags.master_flags import add_master_flags, deployment_from, destination_from
from executor.cli.flags.project_flags import add_project_flags, make_output_folder, with_project
from executor.config import load_config
from executor.handles.contract import Command
from executor.handles.job.submitting import NewJob, as_session, with_default_user
from executor.job import packing
from executor.job.flags import add_job_arguments, job_from
from isolators.errors import EXIT_USAGE, Invalid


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


def main(args: argparse.Namespace) -> int:
    _check_flags(args)
    config = load_config(args.config)
    job = with_default_user(packing.with_files_read(with_project(job_from(args), args)), config.submit)
    session = None
    if args.interactive or args.tty:
        job, argv = as_session(job)
        session = Command(argv, {}, interactive=args.interactive, tty=args.tty)
    new_job = NewJob(job, destination_from(args, config.submit), deployment_from(args, config.submit), config)
    if args.dry_run:
        print(new_job.dry_run())
        return 0
    make_output_folder(args.output)
    submitted = new_job.submit(args.job[0] if args.job else None, args.output)
    if session:
        return submitted.run_session(session, config.submit, args.wait)
    try:
        return submitted.run(detaches=args.detach, wait=args.wait)
    finally:
        # A job that was refused before anything of it ran leaves no record, and so has no id to print.
        if args.detach and os.path.isdir(submitted.record.folder):
            print(submitted.record.id)
