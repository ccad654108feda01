"""`gpuexec completion`: prints a script that has a shell complete gpuexec's commands and flags."""

import argparse
import re

from executor.cli.main import every_parser

SHELLS = ("bash", "zsh", "fish")

_NAMES_A_PATH = re.compile(r"FILE|FOLDER|DIR|PATH|DEST|JOB|REF|IMAGE|^[AB]$")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=SHELLS)


def script_for(shell: str) -> str:
    import shtab

    parsers = every_parser()
    for action in (action for parser in parsers for action in parser._actions):
        if _NAMES_A_PATH.search(str(action.metavar)):
            action.complete = shtab.FILE  # type: ignore[attr-defined]
        # zsh takes what follows a colon in a metavar for a command to run.
        if isinstance(action.metavar, str):
            action.metavar = re.split(r"\[?:", action.metavar)[0]
    return shtab.complete(parsers[0], shell)


def main(args: argparse.Namespace) -> int:
    print(script_for(args.shell))
    return 0
