"""`gpuexec cp`: copies files out of a task of this host or a submitted job, while it runs or afterwards."""

import argparse
import os
import sys

from executor.handles.contract import Place
from executor.handles.lookup import find
from executor.results.copying import Links, copy
from executor.results.tree import Node, Tree, content, resolve
from isolators.base import log
from isolators.errors import EXIT_USAGE, Failure, Invalid, step


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="ID:PATH",
        help="a job, JOB.INSTANCE[.ATTEMPT] or a task; a path in its sandbox, or a full one",
    )
    parser.add_argument(
        "-L", "--follow-link", action="store_true", help="make every link lead to its file, where it can"
    )
    parser.add_argument("target", metavar="DEST", help="a file or a folder, or - for standard output")


def _named(tree: Tree, place: Place) -> Node:
    """A link that is named is followed."""
    with step(f"read {place.path}"):
        if node := resolve(tree, tree.top, path := os.fsencode(place.path.lstrip("/"))):
            return node
        link = resolve(tree, tree.top, path, follows_last=False)
    if link:
        problem = f"{place.path} is a link to {os.fsdecode(link.entry.link)}, which is not there"
        raise Failure(problem, "Name what it leads to, or copy the folder that holds the link.")
    if place.is_in_sandbox:
        remedy = "A relative path starts at the task's $MESOS_SANDBOX. Give a full one for any other file."
        raise Failure(f"the sandbox has no {place.path}", remedy)
    remedy = "Check the path. An ended task keeps only what it wrote, and nothing of its image or volumes."
    raise Failure(f"the task has no {place.path}", remedy)


def _copy(tree: Tree, place: Place, target: str, links: Links, *, contents_only: bool) -> None:
    node = _named(tree, place)
    if target == "-":
        if not node.is_file:
            raise Invalid(f"{place.path} is not a file", "Copy it to a folder.", EXIT_USAGE)
        sys.stdout.buffer.writelines(content(tree, node))
        return
    with step(f"copy to {target}"):
        if target.endswith("/"):
            os.makedirs(target, exist_ok=True)
        if os.path.exists(target) and not (os.path.isfile(target) or os.path.isdir(target)):
            raise Invalid(f"{target} is not a file or a folder", "Use - for standard output.", EXIT_USAGE)
        if os.path.isdir(target):
            name = None if contents_only and node.is_folder else os.path.basename(place.path)
            missing = copy(tree, node, target, name, links=links)
        else:
            folder, name = os.path.split(os.path.realpath(target))
            if node.is_folder:
                os.makedirs(folder, exist_ok=True)
            missing = copy(tree, node, folder, name, links=links)
    if missing:
        raise Failure(
            f"missing from {target}: {missing}", "All else has been copied." if node.is_folder else ""
        )


def main(args: argparse.Namespace) -> int:
    name, colon, given = args.source.partition(":")
    if not (name and colon):
        raise Invalid(f"{args.source!r} is not ID:PATH", "To send a file to a task, use --file.", EXIT_USAGE)
    place, code = Place.of(given), 0
    links = Links.FOLLOWED if args.follow_link else Links.FILLED if place.is_in_sandbox else Links.KEPT
    for number, opened in find(name).sources(place):
        target = args.target if number is None or args.target == "-" else f"{args.target}/{number}/"
        try:
            if target != args.target and os.path.islink(target.rstrip("/")):
                raise Failure(f"{target} is a link, which is never followed", "Remove it.")
            with opened() as tree:
                _copy(
                    tree, place, target, links, contents_only=place.path in (".", "/") or given.endswith("/.")
                )
        except Failure as failure:
            if number is None:
                raise
            log.error("instance %d: %s", number, failure)
            code = failure.exit_code
    return code
