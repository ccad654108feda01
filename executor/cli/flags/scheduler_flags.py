"""The flag that names another machine's scheduler."""

import argparse

from executor.scheduler.whereabouts import Where


def add_scheduler_flag(parser: argparse.ArgumentParser) -> None:
    text = "another machine's scheduler; by default GPUEXEC_SCHEDULER, else submit.scheduler in the config"
    parser.add_argument("--scheduler", metavar="ssh://HOST|local", help=text)


def where_from(args: argparse.Namespace) -> Where:
    return Where(args.scheduler, tuple(args.config))
