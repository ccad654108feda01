"""Puts a task's $GPUEXEC_OUTPUT in the folder that `--output` names, for `run` and `submit` alike."""

import os
from contextlib import ExitStack, suppress

import msgspec
from msgspec.structs import replace

from executor.job.keys.program import OUTPUT_FOLDER
from executor.results import written
from executor.results.copying import Links, Missing, copy
from executor.results.destination import OnPlacing
from executor.results.folder import FolderTree
from executor.results.tree import Node, Tree, WithRoot, made_at
from executor.state.history import History
from isolators.base import linux, storage, userns
from isolators.errors import Failure, one_line, step
from isolators.filesystem import SANDBOX_PATH

SEEN_AT = SANDBOX_PATH, "/dev/gpuexec"
"""Where a task of `gpuexec run` finds its $GPUEXEC_OUTPUT, with an image and without."""

_OUTPUT = OUTPUT_FOLDER.encode()


class ResultsMissing(Failure):
    """A task has ended, and some of its results have not reached the `--output` folder."""


class Delivery(storage.Record):
    """The progress of copying one task's results. It is complete once all are on the user's disk."""

    folder: bytes
    is_complete: bool = False
    missing: Missing = msgspec.field(default_factory=Missing)
    """The entries that the last try could not copy."""
    is_given_up: bool = False
    """The task's files were removed before all of its results had been copied."""

    @property
    def path(self) -> str:
        return os.fsdecode(self.folder)

    def fail(self, path: str, error: Exception) -> None:
        self.missing.add(path, error)
        self.is_complete = False

    @property
    def problem(self) -> str:
        return str(self.missing) or "the copy has not been finished"


def _output_of(tree: Tree) -> Node | None:
    found = made_at(tree, tree.top, _OUTPUT)
    if found is None and (link := tree.child(tree.top, _OUTPUT)):
        raise Failure(f"it is a link to {os.fsdecode(link.entry.link)}, where the task has made nothing", "")
    return found


def deliver(tree: Tree, folder: str, on_placing: OnPlacing = lambda *_: None) -> Delivery:
    """Copies the $GPUEXEC_OUTPUT of the sandbox `tree` into `folder`, and flushes it to disk.

    A file that cannot be copied raises nothing: the returned Delivery names it."""
    missing = Missing()
    try:
        if (output := _output_of(tree)) and not (output.is_folder and not any(tree.children(output))):
            os.makedirs(folder, exist_ok=True)
            name = None if output.is_folder else OUTPUT_FOLDER
            missing = copy(tree, output, folder, name, links=Links.FILLED, on_placing=on_placing)
            # A complete delivery lets the task's own files be removed, so the copy must be on disk.
            linux.sync_filesystem(folder)
    except (OSError, Failure) as error:
        missing.add(OUTPUT_FOLDER, error)
    return Delivery(os.fsencode(folder), not missing, missing)


def become_owner_of_own_files() -> None:
    """Lets a caller who is not root read files that its task has made unreadable even to their owner.

    The process enters a user namespace for good, in which a file's owner may ignore its mode."""
    if os.geteuid() != 0:
        with suppress(Failure):
            userns.enter()


class TaskOutput:
    """The `--output` of a task of this host. Its progress is recorded in history/ID/delivery.json."""

    def __init__(self, state_dir: str, task_id: str) -> None:
        self._state_dir, self._task_id = state_dir, task_id
        self._folder = History(state_dir).folder_of(task_id)
        self._path = f"{self._folder}/delivery.json"
        self.remedy = f"They are kept in {self._folder}/sandbox, and `gpuexec attach {task_id}` tries again."

    def promise(self, folder: str) -> None:
        """Records that the task's results are due in `folder`, and have not arrived yet."""
        with step(f"use the state folder {self._folder}"):
            storage.write_record(self._path, Delivery(os.fsencode(folder)))

    def delivery(self) -> Delivery | None:
        """Returns the recorded progress, or None if the task was given no `--output`."""
        return storage.read_record(self._path, Delivery)

    def give_up(self) -> None:
        """Records that an unfinished delivery can never finish, because the task's files are going."""
        if (delivery := self.delivery()) and not delivery.is_complete:
            storage.write_record(self._path, replace(delivery, is_given_up=True))

    def failure(self, delivery: Delivery) -> Failure:
        remedy = (
            "They have since been removed, to keep within history_output."
            if delivery.is_given_up
            else self.remedy
        )
        return ResultsMissing(
            f"results are missing from {one_line(delivery.path)}: {delivery.problem}", remedy
        )

    def deliver(self, folder: str) -> None:
        """Copies an ended task's results to `folder`, and raises ResultsMissing if any do not arrive.

        Call it in a process that has nothing else to do, because it blocks and may enter a user namespace."""
        if (earlier := self.delivery()) and earlier.is_given_up:
            raise self.failure(earlier)
        done = Delivery(os.fsencode(folder), is_complete=True)
        if os.path.isdir(sandbox := f"{self._folder}/sandbox"):
            become_owner_of_own_files()
            with ExitStack() as stack:
                tree: Tree = stack.enter_context(FolderTree(sandbox, SEEN_AT))
                noted = written.read(self._state_dir, self._task_id)
                root = f"{self._folder}/{written.ROOT_FOLDER}"
                if noted and os.path.isdir(root):
                    tree = WithRoot(tree, stack.enter_context(FolderTree(root, is_overlay=True)), noted.began)
                done = deliver(tree, folder)
        with suppress(OSError):
            storage.write_record(self._path, done)
        if not done.is_complete:
            raise self.failure(done)
