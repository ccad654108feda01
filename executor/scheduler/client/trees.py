"""Opens the files of a submitted task, as a tree."""

import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from executor.job.request import KEPT_FOLDER, PRIVATE_FOLDER
from executor.results.list_reader import FileList, ListedTree
from executor.results.tree import Entry, Interrupted, Node, Tree, TreeLost, WithRoot
from executor.results.written import ROOT_FOLDER
from executor.scheduler.client.files import TaskFiles
from executor.scheduler.protocol import Away, NoSuchFile
from executor.state.history import LOG_FILE
from isolators.errors import Failure

T = TypeVar("T")

_PAUSE = 1.0
_TRIES = 3
_DEEPEST_LINK = 64


class _PatientFiles:
    """Reads from an agent, and waits out its restarts.

    An agent that stays away raises TreeLost. Any other error concerns only the file that was asked for."""

    def __init__(self, files: TaskFiles, patience: float) -> None:
        self._files, self._patience = files, patience

    def _await_agent(self) -> None:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                self._files.size(LOG_FILE)
                return
            except Failure as failure:
                # An agent that has just started refuses calls, or has not yet found its sandboxes.
                if time.monotonic() >= deadline:
                    raise TreeLost(failure.problem, failure.remedy) from failure
            time.sleep(_PAUSE)

    def ask(self, call: Callable[[], T]) -> T:
        for _ in range(_TRIES - 1):
            with suppress(Away):
                return call()
            self._await_agent()
        return call()

    def size(self, path: str) -> int:
        return self.ask(partial(self._files.size, path))

    def read(self, path: str, offset: int) -> bytes:
        return self.ask(partial(self._files.read, path, offset))

    def download(self, path: str) -> Iterator[bytes]:
        try:
            yield from self._files.download(path)
        except Away as error:
            self._await_agent()
            raise Interrupted(error.problem, error.remedy) from error


class _Folder(Node):
    """A folder as an agent shows it, which may be a link to one."""

    __slots__ = "is_behind_a_link", "real_depth"
    is_behind_a_link: bool
    real_depth: int


class UnlistedTree:
    """The files of a task whose executor has not listed them, as while it runs.

    On a cluster they are what the agent shows: it follows a link within the sandbox, and hides any other
    link. A path may pass only one link to a folder, so that a loop of links ends."""

    seen_at: Sequence[str] = ()

    def __init__(self, files: TaskFiles, patient: _PatientFiles, path: str) -> None:
        self._files, self._patient, self._path = files, patient, path
        self.top: Node = (top := _Folder(None, Entry(b"", stat.S_IFDIR | 0o755)))
        top.is_behind_a_link, top.real_depth = False, path.count("/") + 1

    def _is_at_depth(self, path: str, depth: int) -> bool:
        """Says whether a folder really lies that deep in the Mesos sandbox, wherever links have led.

        The agent resolves `..` as the kernel does, so only that many steps up lead to the executor's log."""
        try:
            return self._patient.size(f"{path}{'/..' * depth}/{LOG_FILE}") >= 0
        except (Away, TreeLost):
            raise
        except Failure:
            return False

    def _locate(self, folder: _Folder, parent: _Folder, path: str) -> None:
        """Works out whether the folder is a link, and refuses it if the path has passed a link already."""
        folder.is_behind_a_link, folder.real_depth = parent.is_behind_a_link, parent.real_depth + 1
        if not self._is_at_depth(path, folder.real_depth):
            depths = (depth for depth in range(1, _DEEPEST_LINK) if self._is_at_depth(path, depth))
            if parent.is_behind_a_link or (depth := next(depths, None)) is None:
                raise Failure("it is a further link, and the agent does not tell where it leads", "")
            folder.is_behind_a_link, folder.real_depth = True, depth

    def children(self, folder: Node) -> Iterator[Node]:
        path = f"{self._path}/{folder.path}"
        if isinstance(folder, _Folder) and isinstance(folder.parent, _Folder):
            self._locate(folder, folder.parent, path)
        for each in self._patient.ask(partial(self._files.entries, path)):
            entry = Entry(each.name, each.mode, each.size, each.modified, link=each.link)
            yield (_Folder if stat.S_ISDIR(each.mode) else Node)(folder, entry)

    def child(self, folder: Node, name: bytes) -> Node | None:
        return next((node for node in self.children(folder) if node.name == name), None)

    def read(self, file: Node) -> Iterator[tuple[int, bytes]]:
        path, position = f"{self._path}/{file.path}", 0
        # A download's header has the name unescaped, so a file with an odd name is read in pieces instead.
        is_plain = os.fsdecode(file.name).isprintable()
        by_offsets = iter(lambda: self._patient.read(path, position), b"")
        for data in self._patient.download(path) if is_plain else by_offsets:
            yield position, data
            position += len(data)


def _unlisted_root(files: TaskFiles) -> str:
    """Finds the folder with what a task wrote in its root, for a task whose files are not listed.

    Until the task has been cleaned up after, that is its overlay's upper folder."""
    with suppress(NoSuchFile):
        for each in files.entries(PRIVATE_FOLDER):
            folder = f"{PRIVATE_FOLDER}/{os.fsdecode(each.name)}"
            for inner in (os.fsdecode(entry.name) for entry in files.entries(folder)):
                if inner == (ROOT_FOLDER if folder == KEPT_FOLDER else "upper"):
                    return f"{folder}/{inner}"
    raise _no_root()


def _no_root() -> Failure:
    return Failure(
        "the agent has nothing of the task's root",
        "While the task runs, use `gpuexec exec`. One with no image writes to the agent's own files.",
    )


def opened(files: TaskFiles, *, is_sandbox: bool = True, patience: float = 0) -> Tree:
    """Opens the task's sandbox, or else what it wrote in its root. An absent agent gets `patience`
    seconds."""
    patient = _PatientFiles(files, patience)
    try:
        listed = FileList(patient, KEPT_FOLDER)
    except NoSuchFile:
        return UnlistedTree(files, patient, "sandbox" if is_sandbox else _unlisted_root(files))
    head = listed.head
    sandbox = ListedTree(listed, head.sandbox, "sandbox", [head.sandbox_seen_at])
    root = ListedTree(listed, head.root, f"{KEPT_FOLDER}/{ROOT_FOLDER}", ["/"]) if head.root else None
    if is_sandbox:
        return WithRoot(sandbox, root, head.began) if root else sandbox
    if root is None:
        raise _no_root()
    return root
