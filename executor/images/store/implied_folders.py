"""Gives a folder that a layer implies, by holding `tmp/x` but no `tmp`, the owner and mode that it had below.

A stored layer serves many images, so it cannot take the owner and mode from the layers below as it is
unpacked. An image that needs corrections gets one more layer on top, of nothing but the corrected folders.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

from isolators.base.rootfs import Root

_OVERLAYS_OWN = ("trusted.overlay.", "user.overlay.")


class Folder(NamedTuple):
    """The owner, mode and attributes of one folder."""

    mode: int
    uid: int
    gid: int
    attributes: dict[str, bytes]
    mtime_ns: int
    is_opaque: bool

    @property
    def access(self) -> tuple[object, ...]:
        return self.mode, self.uid, self.gid, self.attributes


@contextmanager
def _reach(root: Root, path: str) -> Iterator[str]:
    with root.locate(path, follow=False) as at:
        yield f"/proc/self/fd/{at.folder_fd}/{at.name}"


def _folder(root: Root, path: str, found: os.stat_result) -> Folder:
    with _reach(root, path) as name:
        attributes = {key: os.getxattr(name, key) for key in os.listxattr(name)}
    is_opaque = any(f"{prefix}opaque" in attributes for prefix in _OVERLAYS_OWN)
    kept = {k: v for k, v in attributes.items() if not k.startswith((*_OVERLAYS_OWN, "security.selinux"))}
    return Folder(stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, kept, found.st_mtime_ns, is_opaque)


def corrections(layers: Sequence[tuple[str, Collection[str]]]) -> dict[str, Folder]:
    """Returns the folders that an overlay would show wrongly, and their parents, as they should be.

    `layers` runs from the lowest up, each with the folders that it implies."""
    with ExitStack() as stack:
        roots = [stack.enter_context(Root(folder)) for folder, _ in layers]

        @cache
        def copies(path: str) -> dict[int, Folder]:
            """Returns each layer's copy of a folder, from the top down to where a file replaced it."""
            found = {}
            for index in merged(os.path.dirname(path)):
                if entry := roots[index].find(path, follow=False):
                    if not stat.S_ISDIR(entry[1].st_mode):
                        break
                    found[index] = _folder(roots[index], path, entry[1])
            return found

        def merged(path: str) -> list[int]:
            """Returns the layers whose entries in this folder can be seen."""
            if path == "/":
                return list(reversed(range(len(layers))))
            found = copies(path)
            lowest = next((index for index, folder in found.items() if folder.is_opaque), 0)
            return [index for index in found if index >= lowest]

        def listed(path: str) -> Folder:
            found = copies(path)
            return found[next((index for index in found if path not in layers[index][1]), max(found))]

        wanted = {}
        # Nothing lies below the lowest layer.
        for path in sorted({path for _, implied in layers[1:] for path in implied}):
            if (found := copies(path)) and listed(path).access != found[max(found)].access:
                while path != "/" and path not in wanted:
                    wanted[path], path = listed(path), os.path.dirname(path)
        return wanted


def _subfolders(root: Root, path: str) -> list[str]:
    with _reach(root, path) as name, os.scandir(name) as entries:
        return [os.path.join(path, entry.name) for entry in entries if entry.is_dir(follow_symlinks=False)]


def in_doubt(layers: Sequence[tuple[str, Collection[str] | None]]) -> dict[str, list[int]]:
    """Finds the folders that might need correcting, where it is not known (None) what some layers imply.

    Such a folder looks as an implied one would, and has another owner or mode in a lower layer. Each is
    returned with the positions of the layers that would have to be read again to settle it."""
    unlisted = {index for index, (_, implied) in enumerate(layers) if implied is None}
    doubts = defaultdict[str, list[int]](list)
    with ExitStack() as stack:
        roots = [stack.enter_context(Root(folder)) for folder, _ in layers]
        pending = [("/", list(range(len(layers))))]
        while pending:
            path, holders = pending.pop()
            if unlisted.isdisjoint(holders[1:]):
                continue
            below: list[tuple[object, ...]] = []
            children = defaultdict[str, list[int]](list)
            for index in holders:
                if path != "/" and (entry := roots[index].find(path, follow=False)):
                    folder = _folder(roots[index], path, entry[1])
                    looks_implied = (folder.mode, folder.uid) == (0o755, os.geteuid())
                    if index in unlisted and looks_implied and any(folder.access != each for each in below):
                        doubts[path].append(index)
                    below.append(folder.access)
                for child in _subfolders(roots[index], path):
                    children[child].append(index)
            pending += children.items()
    return dict(doubts)


def write(folders: dict[str, Folder], target: str) -> None:
    with Root(target) as root:
        for path in sorted(folders):
            root.make_folder(path)
        # Children come first, so that none inherits a group or an ACL, or changes its parent's time.
        for path, folder in sorted(folders.items(), reverse=True):
            with _reach(root, path) as name:
                os.chown(name, folder.uid, folder.gid)
                os.chmod(name, folder.mode)
                for key, value in folder.attributes.items():
                    os.setxattr(name, key, value)
                os.utime(name, ns=(folder.mtime_ns, folder.mtime_ns))
