"""`gpuexec logs`: shows what a task or a submitted job has printed."""

import argparse
import re

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.contract import LogChoice
from executor.handles.lookup import find
from executor.job.flags import argument_type


def _lines(text: str) -> int | None:
    if not re.fullmatch(r"all|-?[0-9]{1,18}", text):
        raise ValueError(f"{text!r} is not a number of lines, or all")
    return None if text == "all" or int(text) < 0 else int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "task", metavar="ID", help="a task of this host, a submitted job, or JOB.INSTANCE[.ATTEMPT]"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    parser.add_argument(
        "-n", "--tail", type=argument_type(_lines), metavar="N", help="only the last N lines of each stream"
    )
    parser.add_argument("-p", "--process", metavar="NAME", help="only this process's")
    parser.add_argument("--executor", action="store_true", help="show gpuexec's own log instead")
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    return find(args.task, where_from(args)).show_logs(
        LogChoice(args.follow, args.tail, args.process, args.executor)
    )
