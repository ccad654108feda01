"""`gpuexec attach`: follows a job or a task to its end, and fetches any results that are missing."""

import argparse

from executor.cli.flags.follow_flags import add_follow_flags, follow_choice_from
from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.lookup import find


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB", help="a submitted job's id or name, or that of a task of this host"
    )
    add_follow_flags(parser)
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    return find(args.job, where_from(args)).attach(follow_choice_from(args))
