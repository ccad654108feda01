"""`gpuexec rm`: removes ended tasks or jobs, with all that this host keeps of them."""

import argparse

from executor.cli.each import Each


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+", metavar="ID", help="a task's or a job's id, its start, or a name")
    parser.add_argument("-f", "--force", action="store_true", help="stop one that runs, with no grace")


def main(args: argparse.Namespace) -> int:
    each = Each(args.tasks)
    if args.force:
        each.stop(0, needs_results=False)
    each.do(lambda handle: handle.remove())
    each.print_names()
    return each.exit_code
