"""`gpuexec cp`: copies files out of a task of this host or a submitted job, while it runs or afterwards."""

import argparse

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.files import copy_out
from executor.handles.lookup import find
from isolators.errors import EXIT_USAGE, Invalid


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="ID:PATH",
        help="a job, JOB.INSTANCE[.ATTEMPT] or a task; a path in its sandbox, or a full one",
    )
    parser.add_argument(
        "-L", "--follow-link", action="store_true", help="make every link lead to its file, where it can"
    )
    parser.add_argument("target", metavar="DEST", help="a file or a folder, or - for standard output")
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    name, colon, given = args.source.partition(":")
    if not (name and colon):
        raise Invalid(f"{args.source!r} is not ID:PATH", "To send a file to a task, use --file.", EXIT_USAGE)
    return copy_out(find(name, where_from(args)), given, args.target, follows_links=args.follow_link)
