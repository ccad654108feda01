"""The flags that say how `submit`, `attach` and `retry` stay with a job."""

import argparse

from executor.handles.contract import FollowChoice
from executor.job.flags import duration


def add_wait_flag(parser: argparse.ArgumentParser) -> None:
    text = "give up after this long with nothing running and no room"
    parser.add_argument("--wait", type=duration, metavar="DURATION", help=text)


def add_follow_flags(parser: argparse.ArgumentParser) -> None:
    add_wait_flag(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("-d", "--detach", action="store_true", help="leave the job to the scheduler, and return")
    add("--keep-running", action="store_true", help="Ctrl-C leaves the job running, and does not stop it")


def follow_choice_from(args: argparse.Namespace) -> FollowChoice:
    return FollowChoice(args.detach, args.keep_running, args.wait)
