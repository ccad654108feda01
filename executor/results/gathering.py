"""Moves what an ended task wrote outside its sandbox to where it is kept, before its container is removed.

Any process may repeat the move. Nothing is removed from its old place until it has arrived in the new one."""

import errno
import os
from collections.abc import Callable

from executor.results import written
from executor.results.copying import Links, copy
from executor.results.folder import FolderTree
from executor.results.tally import Tally
from executor.results.written import ROOT_FOLDER, Written
from executor.state import records
from executor.state.history import History
from isolators.base import linux, storage
from isolators.base.rootfs import Root
from isolators.base.units import Size
from isolators.errors import Failure, step


def _written(state_dir: str, task_id: str) -> Written | None:
    """Reads the task's written.json. If a power cut has torn that, returns the folders' usual places."""
    if not os.path.exists(written.path_of(state_dir, task_id)):
        return None
    if noted := written.read(state_dir, task_id):
        return noted
    record = records.read(state_dir, task_id)
    scratch = record.scratch_on_host if record else records.folder_of(state_dir, task_id)
    return Written({"/": f"{scratch}/upper", "/volumes": f"{scratch}/{records.VOLUMES_FOLDER}"})


def _plan(state_dir: str, task_id: str) -> tuple[list[tuple[str, str]], str]:
    """Returns the folders that have yet to move, outermost first, and the folder that will hold `root/`."""
    history = History(state_dir).folder_of(task_id)
    if (noted := _written(state_dir, task_id)) is None:
        return [], history
    kept_folder = next((path for path in noted.kept_folders if os.path.isdir(f"{path}/{task_id}")), history)
    return sorted(item for item in noted.folders.items() if os.path.isdir(item[1])), kept_folder


def _rename(folder: str, parent: int, name: str) -> None:
    os.rename(folder, name, dst_dir_fd=parent)


def _move(folder: str, parent: int, name: str) -> None:
    try:
        _rename(folder, parent, name)
        return
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.ENOTEMPTY, errno.EEXIST, errno.EACCES):
            raise
    # Every later command tries the move again, so a copy that cannot fit is not even begun.
    target = f"/proc/self/fd/{parent}"
    disk, size = os.statvfs(target), Tally().add(folder).size
    free = disk.f_bavail * disk.f_frsize
    problem = f"it takes {Size(size)}, and {Size(free)} is free"
    if size <= free:
        with FolderTree(folder, is_overlay=True) as tree:
            problem = str(copy(tree, tree.top, target, name, links=Links.KEPT))
    if problem:
        raise Failure(
            f"cannot keep what the task wrote in {folder}: {problem}",
            "It stays there, where `gpuexec cp` reads it, until there is room or you `gpuexec rm` the task.",
        )
    linux.sync_filesystem(target)
    storage.remove_tree(folder)


def _move_all(state_dir: str, task_id: str, move: Callable[[str, int, str], None], patience: float) -> None:
    if not _plan(state_dir, task_id)[0]:
        return
    with storage.locked(History(state_dir).folder_of(task_id), patience=patience):
        folders, kept_folder = _plan(state_dir, task_id)
        for path, folder in folders:
            is_root = path == "/"
            top = kept_folder if is_root else storage.make_folder(f"{kept_folder}/{ROOT_FOLDER}")
            with Root(top) as root, root.locate(ROOT_FOLDER if is_root else path, create=True) as at:
                move(folder, at.folder_fd, at.name)


def gather(state_dir: str, task_id: str) -> None:
    """Moves what a task wrote into its kept `root/`. Its processes must have ended or been sent SIGKILL."""
    with step("keep what the task wrote"):
        _move_all(state_dir, task_id, _move, storage.LONG_LOCK_SECONDS)


def gather_at_once(state_dir: str, task_id: str) -> bool:
    """Does as much of `gather` as takes only renames and no wait. Returns whether that was all of it."""
    try:
        _move_all(state_dir, task_id, _rename, 0)
    except (OSError, storage.LockTimeout):
        return False
    return True
