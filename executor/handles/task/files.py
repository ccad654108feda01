"""Opens the files of a task of this host, for `cp` and the observer."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from executor.handles.contract import Absent
from executor.job.request import KEPT_FOLDER
from executor.results import written
from executor.results.delivery import SEEN_AT
from executor.results.folder import FolderTree
from executor.results.tree import Tree, WithRoot
from executor.results.written import ROOT_FOLDER
from executor.state import records
from executor.state.history import History, Summary
from executor.supervisor import control
from executor.supervisor.logs import open_beneath


@contextmanager
def folder_beneath(task: Summary, names: tuple[str, ...]) -> Iterator[int]:
    """Yields a descriptor of a folder beneath the task's own, which is reached through no link."""
    try:
        top = os.open(task.folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        remedy = "The agent's --gc_delay says how long it keeps one."
        raise Absent(f"the task's sandbox {task.folder} is gone", remedy) from None
    try:
        folder = open_beneath(top, names)
    finally:
        os.close(top)
    try:
        yield folder
    finally:
        os.close(folder)


def sandbox_of(task: Summary) -> FolderTree:
    """Opens the sandbox that the task itself could see. The Mesos sandbox around it may hold credentials."""
    try:
        with folder_beneath(task, () if task.folder_is_the_sandbox else ("sandbox",)) as folder:
            seen_at = task.sandbox_path or task.folder, *SEEN_AT
            return FolderTree(f"/proc/self/fd/{folder}", seen_at, volumes=task.volumes_in_sandbox)
    except (FileNotFoundError, NotADirectoryError):
        why = (
            "It went with the task, because of --rm."
            if task.is_forgotten
            else "It has not started, or never did."
        )
        raise Absent("the task has no sandbox", why) from None


def root_of(state_dir: str, task: Summary) -> FolderTree:
    """Opens all the files of a running task, or what an ended task wrote in its root."""
    if task.ended is None:
        root, _ = control.open_files(records.folder_of(state_dir, task.id))
        with root, root.locate("/") as at:
            (tree := FolderTree(f"/proc/self/fd/{at.folder_fd}", ["/"])).keep_out_of_the_kernel()
        return tree
    # If the history had no room for the root, the root is still where the task had it.
    unmoved = (
        [noted.folders["/"]] if (noted := written.read(state_dir, task.id)) and "/" in noted.folders else []
    )
    in_workspace = [] if task.folder_is_the_sandbox else [f"{task.folder}/{KEPT_FOLDER}"]
    kept = (f"{folder}/{ROOT_FOLDER}" for folder in (History(state_dir).folder_of(task.id), *in_workspace))
    for folder in (*unmoved, *kept):
        with suppress(FileNotFoundError):
            return FolderTree(folder, ["/"], is_overlay=True)
    raise Absent(
        "nothing is kept of the task's root",
        "That is so after --rm, for another framework's own task, and for one with no image.",
    )


@contextmanager
def sandbox_with_root(state_dir: str, task: Summary) -> Iterator[Tree]:
    """Opens the sandbox. Once the task has ended, its links may also lead to what it wrote in its root."""
    with ExitStack() as stack:
        tree: Tree = stack.enter_context(sandbox_of(task))
        if task.ended is not None and (noted := written.read(state_dir, task.id)):
            with suppress(Absent):
                tree = WithRoot(tree, stack.enter_context(root_of(state_dir, task)), noted.began)
        yield tree
