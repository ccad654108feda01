"""`gpuexec wait`: waits for tasks or submitted jobs to end, and prints their exit codes."""

import argparse

from executor.handles.lookup import find
from isolators.base import log


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks", nargs="+", metavar="TASK", help="a task's or a job's id, its start, or a name"
    )


def main(args: argparse.Namespace) -> int:
    """Every name is looked up at once, so that a mistyped one is refused before any wait."""
    code = 0
    for handle in list(map(find, args.tasks)):
        if missing := (end := handle.wait()).missing:
            log.error("%s", missing)
            code = missing.exit_code
        print(end.exit_code, flush=True)
    return code
