"""Asks Docker for what a task wrote in its root. That is slow, and only for storage that is no overlay."""

import os
import tempfile
from collections.abc import Callable, Iterator

from executor.backends.docker.engine import Engine
from executor.images.store.unpack import unpack
from isolators.base import storage
from isolators.base.rootfs import Root

_ADDED, _DELETED = 1, 2


def _whole_parts(changes: dict[str, int]) -> Iterator[str]:
    """Yields the paths to fetch from Docker. A new folder comes with all that it holds. A changed folder is
    listed only because something in it has changed, so it is passed over."""
    parents = set(map(os.path.dirname, changes))
    for path, kind in changes.items():
        is_whole = kind == _ADDED or (kind != _DELETED and path not in parents)
        if is_whole and changes.get(os.path.dirname(path)) != _ADDED:
            yield path


def save_changes(engine: Engine, container: str, folder: str, on_progress: Callable[[], None]) -> None:
    """Copies what the task wrote in its root into `folder`, which appears only once it is whole."""
    if os.path.isdir(folder):
        return
    with engine.doing("list what the task wrote"):
        changes = {each["Path"]: each["Kind"] for each in engine.api.diff(container) or ()}
    with storage.building(folder) as staging, Root(staging) as root:
        for path in _whole_parts(changes):
            with tempfile.TemporaryFile(dir=os.path.dirname(folder)) as archive:
                with engine.doing("give what the task wrote"):
                    for chunk in engine.api.get_archive(container, path)[0]:
                        archive.write(chunk)
                        engine.made_progress()
                        on_progress()
                archive.seek(0)
                with (
                    root.locate(path, follow=False, create=True) as at,
                    open(archive.fileno(), "rb", closefd=False) as stream,
                ):
                    unpack(stream, f"/proc/self/fd/{at.folder_fd}")
