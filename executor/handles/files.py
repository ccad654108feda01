"""Finds a file in a task's tree, and copies it out, wherever that tree is kept."""

import os
import sys

from executor.handles.contract import Absent, Handle, Place
from executor.results.copying import Links, copy
from executor.results.tree import Node, Tree, content, resolve
from isolators.base import log
from isolators.errors import EXIT_USAGE, Failure, Invalid, step


def find_file(tree: Tree, place: Place) -> Node:
    """Returns what the task would find at `place`. Links are followed, but never out of the tree."""
    with step(f"read {place.path}"):
        if node := resolve(tree, tree.top, path := os.fsencode(place.path.lstrip("/"))):
            return node
        link = resolve(tree, tree.top, path, follows_last=False)
    if link:
        problem = f"{place.path} is a link to {os.fsdecode(link.entry.link)}, which is not there"
        raise Absent(problem, "Name what it leads to, or copy the folder that holds the link.")
    if place.is_in_sandbox:
        remedy = "A relative path starts at the task's $MESOS_SANDBOX. Give a full one for any other file."
        raise Absent(f"the sandbox has no {place.path}", remedy)
    remedy = "Check the path. An ended task keeps only what it wrote, and nothing of its image or volumes."
    raise Absent(f"the task has no {place.path}", remedy)


def _copy(tree: Tree, place: Place, target: str, links: Links, *, contents_only: bool) -> None:
    node = find_file(tree, place)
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


def copy_out(handle: Handle, path: str, target: str, *, follows_links: bool) -> int:
    """Copies `path` from a task to `target`, or to standard output if that is `-`. Returns an exit code.

    Each instance of a job that has several gets a folder in `target`, and one that fails stops no other."""
    place, code = Place.of(path), 0
    links = Links.FOLLOWED if follows_links else Links.FILLED if place.is_in_sandbox else Links.KEPT
    contents_only = place.path in (".", "/") or path.endswith("/.")
    for number, opened in handle.files(place):
        own_target = target if number is None or target == "-" else f"{target}/{number}/"
        try:
            if own_target != target and os.path.islink(own_target.rstrip("/")):
                raise Failure(f"{own_target} is a link, which is never followed", "Remove it.")
            with opened() as tree:
                _copy(tree, place, own_target, links, contents_only=contents_only)
        except Failure as failure:
            if number is None:
                raise
            log.error("instance %d: %s", number, failure)
            code = failure.exit_code
    return code
