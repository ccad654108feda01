"""`gpuexec volume`: creates, lists and removes the named volumes that `-v NAME:PATH` mounts."""

import argparse
from typing import Any

from executor import cleanup
from executor.cli.main import add_verb
from executor.cli.printing.tables import add_json_flag, print_json, print_table
from executor.config import state_folder
from executor.state.volumes import Volumes
from isolators.base import log, storage
from isolators.errors import EXIT_USAGE, Failure, Invalid, step


def configure(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    add_verb(verbs, "create", "make an empty one; `run` does too").add_argument(
        "name", nargs="?", metavar="NAME"
    )
    for name in ("ls", "list"):
        add_json_flag(listing := add_verb(verbs, name, "list them"))
        listing.add_argument("-q", "--quiet", action="store_true", help="only their names")
    add_verb(verbs, "inspect", "print where their files are, as JSON").add_argument(
        "names", nargs="+", metavar="NAME"
    )
    removal = add_verb(verbs, "rm", "remove them, with their files")
    removal.add_argument("names", nargs="+", metavar="NAME")
    removal.add_argument("-f", "--force", action="store_true", help="pass over one that does not exist")
    pruning = add_verb(verbs, "prune", "remove every one that no task is using")
    pruning.add_argument("-a", "--all", action="store_true", help="needed, since each has a name")
    pruning.add_argument("-f", "--force", action="store_true", help="needed, since nothing is asked")


def _entries(volumes: Volumes, names: list[str]) -> list[dict[str, Any]]:
    used = volumes.in_use()
    return [{"name": name, "path": volumes.files_of(name), "in_use": name in used} for name in names]


def _remove(volumes: Volumes, names: list[str]) -> int:
    """Removes the volumes, and returns an exit code. A failure is reported, and the rest are still
    removed."""
    code = 0
    for name in dict.fromkeys(names):
        try:
            volumes.remove(name)
            print(name)
        except Failure as failure:
            log.error("%s", failure)
            code = failure.exit_code
    return code


def _act(volumes: Volumes, args: argparse.Namespace) -> int:
    if args.verb == "rm":
        return _remove(volumes, [name for name in args.names if not args.force or name in volumes.names()])
    if args.verb == "prune":
        idle = sorted(set(volumes.names()) - volumes.in_use())
        if idle and not (args.all and args.force):
            raise Invalid(f"that would remove {', '.join(idle)} for good", "Add --all --force.", EXIT_USAGE)
        return _remove(volumes, idle)
    if args.verb == "create":
        volumes.create(name := args.name or storage.random_name())
        print(name)
    elif args.verb == "inspect":
        for name in args.names:
            volumes.check_exists(name)
        print_json(_entries(volumes, args.names))
    elif args.json:
        print_json(_entries(volumes, volumes.names()))
    elif args.quiet:
        print("".join(f"{name}\n" for name in volumes.names()), end="")
    else:
        rows = (
            (e["name"], "yes" if e["in_use"] else "no", e["path"]) for e in _entries(volumes, volumes.names())
        )
        print_table(("NAME", "IN USE", "PATH"), rows)
    return 0


def main(args: argparse.Namespace) -> int:
    cleanup.recover(state_dir := state_folder())
    with step(f"use the volumes in {state_dir}"):
        return _act(Volumes(state_dir), args)
