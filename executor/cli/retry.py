"""`gpuexec retry`: runs a submitted job's failed instances again."""

import argparse

from executor.cli.flags.follow_flags import add_follow_flags, follow_choice_from
from executor.handles.job.retrying import retry


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB[.N]", help="a submitted job's id or name, or one instance")
    parser.add_argument("--killed", action="store_true", help="those that were stopped, too")
    add_follow_flags(parser)


def main(args: argparse.Namespace) -> int:
    return retry(args.job, follow_choice_from(args), killed_too=args.killed)
