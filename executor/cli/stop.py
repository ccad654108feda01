"""`gpuexec stop`: `kill` as Docker spells it. A task that has ended already is no error."""

import argparse

from executor import cleanup
from executor.cli import kill
from executor.cli.references import names_a_job
from executor.config import state_folder
from executor.job.flags import argument_type
from executor.state.history import History
from isolators.base.units import LONGEST_SECONDS, Duration
from isolators.errors import one_line


def _grace(text: str) -> Duration:
    return Duration(LONGEST_SECONDS) if text == "-1" else Duration.parse(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+", metavar="ID", help="as for `kill`")
    parser.add_argument(
        *("-t", "--timeout", "--time"),
        dest="grace",
        type=argument_type(_grace),
        metavar="SECONDS",
        help="until SIGKILL; by default the task's own grace, and -1 for no limit",
    )
    parser.set_defaults(signal=None)


def main(args: argparse.Namespace) -> int:
    cleanup.sweep(state_dir := state_folder())
    names = args.tasks
    args.tasks = [name for name in names if names_a_job(name) or not History(state_dir).find(name).ended]
    if code := kill.main(args):
        return code
    print(*map(one_line, names), sep="\n")
    return 0
