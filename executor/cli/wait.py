"""`gpuexec wait`: waits for tasks or submitted jobs to end, and prints their exit codes."""

import argparse

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.lookup import find
from isolators.base import log


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks", nargs="+", metavar="TASK", help="a task's or a job's id, its start, or a name"
    )
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    # Every name is looked up first, so that a mistyped name is refused before any wait.
    handles, code = [find(name, where_from(args)) for name in args.tasks], 0
    for handle in handles:
        end = handle.wait()
        if end.missing:
            log.error("%s", end.missing)
            code = end.missing.exit_code
        print(end.exit_code, flush=True)
    return code
