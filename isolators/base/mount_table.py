"""Reads a process's table of mounts, and finds by which path another mount namespace reaches a file."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from isolators.base.paths import is_within
from isolators.base.storage import read_text


class Mounted(NamedTuple):
    """One line of /proc/PID/mountinfo."""

    id: int
    device: str
    root: str
    """The folder of the filesystem that is mounted."""
    path: str
    is_read_only: bool
    kind: str
    options: list[str]
    """The options of the filesystem, as opposed to those of this mount."""


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), field))


def _parse(line: bytes) -> Mounted:
    fields = line.rstrip(b"\n").split(b" ")
    kind, _, options = map(os.fsdecode, fields[fields.index(b"-") + 1 :][:3])
    device, root, path = map(_unescaped, fields[2:5])
    return Mounted(int(fields[0]), device, root, path, fields[5].startswith(b"ro"), kind, options.split(","))


def read(process: int | str = "self") -> list[Mounted]:
    with open(f"/proc/{process}/mountinfo", "rb") as file:
        return list(map(_parse, file))


def of_descriptor(fd: int) -> Mounted | None:
    number = int(read_text(f"/proc/self/fdinfo/{fd}").partition("mnt_id:")[2].split()[0])
    return next((mounted for mounted in read() if mounted.id == number), None)


def _rebased(path: str, old: str, new: str) -> str:
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))


def _identity(path: str, table: Sequence[Mounted]) -> tuple[str, str] | None:
    """Returns the device that holds `path`, and the path within that device's filesystem."""
    above = [mounted for mounted in reversed(table) if is_within(path, mounted.path)]
    if not above:
        return None
    mounted = max(above, key=lambda each: len(each.path))
    return mounted.device, _rebased(path, mounted.path, mounted.root)


def _below(path: str, table: Sequence[Mounted]) -> set[str]:
    return {os.path.relpath(each.path, path) for each in table if is_within(each.path, path)} - {"."}


def translated(path: str, ours: Sequence[Mounted], theirs: Sequence[Mounted]) -> str:
    """Returns the path, in the mounts `theirs`, of the file that has this real path in the mounts `ours`.

    The path is unchanged if `theirs` shows that file at the same path, or does not show it."""
    identity = _identity(path, ours)
    if identity is None or identity == _identity(path, theirs):
        return path
    device, inside = identity
    ways = {
        _rebased(inside, mounted.root, mounted.path): mounted
        for mounted in theirs
        if mounted.device == device and is_within(inside, mounted.root)
    }
    # The best way has the same mounts below it, and does not make a writable folder read-only.
    return min(
        (way for way in ways if _identity(way, theirs) == identity),
        key=lambda way: (_below(way, theirs) != _below(path, ours), ways[way].is_read_only),
        default=path,
    )
