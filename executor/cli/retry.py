"""`gpuexec retry`: runs a submitted job's failed instances again."""

import argparse

from executor.cli.flags.follow_flags import add_follow_flags, follow_choice_from
from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.job.finding import find_job


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB[.N]", help="a submitted job's id or name, or one instance")
    parser.add_argument("--killed", action="store_true", help="those that were stopped, too")
    add_follow_flags(parser)
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    return find_job(args.job, where_from(args)).retry(follow_choice_from(args), killed_too=args.killed)
