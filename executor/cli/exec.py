"""`gpuexec exec`: runs a command inside a running task, with the task's user, limits and GPUs."""

import argparse

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.documents import env_file
from executor.handles.contract import Command
from executor.handles.lookup import find
from executor.job.flags import variables
from isolators.errors import EXIT_USAGE, Invalid


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] TASK [--] COMMAND..."
    parser.add_argument("-i", "--interactive", action="store_true", help="pass standard input on")
    parser.add_argument("-t", "--tty", action="store_true", help="give it a terminal")
    parser.add_argument("-e", "--env", action="append", default=[], metavar="K=V")
    parser.add_argument("--env-file", action="append", default=[], metavar="FILE")
    parser.add_argument(
        "--env-json", metavar="FILE", help="variables as a JSON object, for values of any text"
    )
    parser.add_argument("-u", "--user", metavar="USER[:GROUP]", help="by default the task's")
    parser.add_argument("-w", "--workdir", metavar="FOLDER", help="by default the task's")
    parser.add_argument("task", metavar="TASK", help="a task of this host, or JOB.INSTANCE")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    add_scheduler_flag(parser)


def _variables(args: argparse.Namespace) -> dict[str, str]:
    entries = [*(entry for path in args.env_file for entry in env_file.entries(path)), *args.env]
    return (env_file.from_json(args.env_json) if args.env_json else {}) | variables(entries)


def main(args: argparse.Namespace) -> int:
    # The words were split at the first --, which is the command's own if the command began before it.
    argv = [*args.words, "--", *args.command] if args.words and args.command else args.words or args.command
    if not argv:
        raise Invalid("there is no command to run", "Give one after the task's id.", EXIT_USAGE)
    handle = find(args.task, where_from(args))
    command = Command(argv, _variables(args), args.user, args.workdir, args.interactive, args.tty)
    return handle.execute(command, args.config)
