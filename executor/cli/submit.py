"""`gpuexec submit`: puts a job in the queue, for this host or for a Mesos cluster."""

import argparse

from executor.cli.flags.follow_flags import add_wait_flag
from executor.cli.flags.master_flags import add_deployment_flags, add_master_flags, choices_from
from executor.cli.flags.project_flags import add_project_flags, make_output_folder, with_project
from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.config import load_config
from executor.handles.contract import Command
from executor.handles.job.submitting import NewJob, as_session, follow, run_session, with_default_user
from executor.job import packing
from executor.job.flags import add_job_arguments, job_from
from isolators.errors import EXIT_USAGE, Invalid


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add_project_flags(parser)
    add_wait_flag(parser)
    add_scheduler_flag(parser)
    add_master_flags(parser)
    add_deployment_flags(parser)
    add = parser.add_argument
    add("--priority", metavar="low|normal|high", help="a low job gives its GPUs up when others need them")
    add("--after", action="append", metavar="JOB", help="run only once that job has succeeded")
    add("--instances", metavar="N", help="run it this many times, as room allows")
    add("--gang", action="store_const", const=True, help="start all instances together, or none")
    add("--retries", metavar="N", help="how often a failed instance or gang runs again")
    add(
        "--constraint",
        dest="constraints",
        action="append",
        default=[],
        metavar="ATTRIBUTE=VALUE",
        help="run only where this holds; also !=, <, <=, > and >=",
    )
    add("--placement", metavar="pack|spread", help="fill one agent first, which is the default, or use many")
    add("-d", "--detach", action="store_true", help="print the job's id, and leave it to the scheduler")
    add("-i", "--interactive", action="store_true", help="pass standard input on")
    add("-t", "--tty", action="store_true", help="give the command, by default a shell, a terminal")
    add("--dry-run", action="store_true", help="show what would be asked for, and submit nothing")
    add("--taskfs", metavar="NAME", help="have the agent provide this image as the task's filesystem")


def _check_flags(args: argparse.Namespace) -> None:
    if args.detach and (args.interactive or args.tty):
        remedy = "Submit a command that waits, such as `sleep infinity`, and use `gpuexec exec -it`."
        raise Invalid("a detached job has no terminal or input", remedy, EXIT_USAGE)


def main(args: argparse.Namespace) -> int:
    _check_flags(args)
    config, where = load_config(args.config), where_from(args)
    job, session = packing.with_files_read(with_project(job_from(args), args)), None
    # Another machine's scheduler has a config of its own, and the user may have other ids there.
    if not (is_remote := where.address()):
        job = with_default_user(job, config.submit)
    if args.interactive or args.tty:
        job, argv = as_session(job)
        session = Command(argv, {}, interactive=args.interactive, tty=args.tty)
    new_job = NewJob(job, choices_from(args, None if is_remote else config.submit), where, config)
    if args.dry_run:
        print(new_job.dry_run())
        return 0
    make_output_folder(args.output)
    job_file = args.job[0] if args.job else None
    submitted = new_job.submit(
        job_file, args.output, is_session=bool(session), may_wait=args.wait is not None
    )
    if session:
        return run_session(submitted, session, where, args.wait)
    try:
        return follow(submitted, args.wait, detaches=args.detach)
    finally:
        # A job that was given up before anything of it ran leaves no record, and so has no id to print.
        if args.detach and not submitted.is_withdrawn:
            print(submitted.id)
