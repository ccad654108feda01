"""`gpuexec attach`: follows a job or a task to its end, and fetches any results that are missing.

If the job has no client, this command becomes its client.
"""

import argparse

from executor.cli.flags.follow_flags import add_follow_flags, follow_choice_from
from executor.handles.lookup import find


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB", help="a submitted job's id or name, or that of a task of this host"
    )
    add_follow_flags(parser)


def main(args: argparse.Namespace) -> int:
    return find(args.job, takes_over=True).attach(follow_choice_from(args))
