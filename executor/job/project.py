"""A project folder, as `--code` sends it: which of its files go, and the archive that holds them."""

import gzip
import os
import stat
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from pathspec import GitIgnoreSpec

from isolators.base import log
from isolators.base.paths import is_within
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Invalid, describe_os_error

MAX_BYTES = Size(1 << 30)
MAX_ENTRIES = 100_000
_MAX_DEPTH = 64
_MAX_RULE_BYTES = 1 << 20
_LEAVE_OUT = "List what the task does not need in .gitignore, and give it data as a volume."


class Entry(NamedTuple):
    """A file, folder or link of the project."""

    path: str
    """Relative to the project's folder."""
    mode: int
    size: int


class _Rules(NamedTuple):
    folder: str
    patterns: GitIgnoreSpec


def _rules_in(file: str, folder: str) -> list[_Rules]:
    if not os.path.isfile(file):
        return []
    with open(file, "rb") as source:
        lines = os.fsdecode(source.read(_MAX_RULE_BYTES).removeprefix(b"\xef\xbb\xbf")).splitlines()
    return [_Rules(folder.rstrip("/"), GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    """Git passes over a line that it cannot read."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _inherited_rules(top: str) -> list[_Rules]:
    """Those of the repository that holds the folder, the weakest first."""
    above, folder = list[str](), top
    while not os.path.lexists(f"{folder}/.git"):
        if folder == "/":
            return []
        above.insert(0, folder := os.path.dirname(folder))
    rules = _rules_in(f"{folder}/.git/info/exclude", folder)
    rules += (each for outer in above for each in _rules_in(f"{outer}/.gitignore", outer))
    # Whoever names a folder that its repository ignores, such as dist/, wants what is in it.
    return [] if above and _is_ignored(top, True, rules) else rules


def _is_ignored(path: str, is_folder: bool, rules: Sequence[_Rules]) -> bool:
    for folder, patterns in reversed(rules):
        verdict = patterns.check_file(path[len(folder) + 1 :] + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _walk(top: str, inside: str, rules: Sequence[_Rules] | None, without: str | None) -> Iterator[Entry]:
    folder = os.path.join(top, inside).rstrip("/")
    if inside.count("/") >= _MAX_DEPTH:
        raise Invalid(f"{top} nests more than {_MAX_DEPTH} folders deep", _LEAVE_OUT, EXIT_USAGE)
    if rules is not None:
        rules = [*rules, *_rules_in(f"{folder}/.gitignore", folder)]
    for name in sorted(os.listdir(folder or "/")):
        mode, size = (found := os.lstat(full := f"{folder}/{name}")).st_mode, found.st_size
        path, is_folder = os.path.join(inside, name), stat.S_ISDIR(mode)
        if rules is not None and (name == ".git" or full == without or _is_ignored(full, is_folder, rules)):
            continue
        if is_folder:
            yield Entry(path, stat.S_IFDIR | 0o755, 0)
            yield from _walk(top, path, rules, without)
        elif stat.S_ISLNK(mode):
            yield Entry(path, stat.S_IFLNK | 0o777, 0)
        elif stat.S_ISREG(mode):
            yield Entry(path, stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644), size)


def largest(entries: Sequence[Entry]) -> str:
    sizes = Counter[str]()
    for entry in entries:
        sizes[entry.path.partition("/")[0]] += entry.size
    return ", ".join(f"{name} ({Size(size)})" for name, size in sizes.most_common(3) if size)


def _within_limits(folder: str, walk: Iterator[Entry]) -> list[Entry]:
    entries, size = list[Entry](), 0
    for entry in walk:
        entries.append(entry)
        if (size := size + entry.size) > MAX_BYTES:
            problem = f"the code in {folder} is over the limit of {MAX_BYTES}, with {largest(entries)}"
            raise Invalid(problem, _LEAVE_OUT, EXIT_USAGE)
        if len(entries) > MAX_ENTRIES:
            raise Invalid(f"{folder} has over {MAX_ENTRIES} files and folders", _LEAVE_OUT, EXIT_USAGE)
    return entries


def all_entries(folder: str) -> list[Entry]:
    """Of a project that has arrived. A folder comes before what is in it, and no link is followed."""
    return _within_limits("the job's archive", _walk(folder, "", None, None))


def chosen_entries(folder: str, without: str | None = None) -> list[Entry]:
    """What Git would not ignore, less `.git` and the folder `without`."""
    top = os.path.realpath(folder)
    try:
        walk = _walk(top, "", _inherited_rules(top), without and os.path.realpath(without))
        entries = _within_limits(folder, walk)
    except OSError as error:
        remedy = "Name a folder that you can read; one file goes with --file."
        raise Invalid(f"cannot send the code: {describe_os_error(error)}", remedy, EXIT_USAGE) from error
    links = (entry.path for entry in entries if stat.S_ISLNK(entry.mode))
    if outward := [path for path in links if not is_within(os.path.realpath(f"{top}/{path}"), top)]:
        log.warning("links that lead out of %s are sent only as links: %s", folder, ", ".join(outward[:3]))
    return entries


def write_archive(folder: str, entries: Sequence[Entry], target: IO[bytes]) -> None:
    """A tar.gz with no times or owners, so that the same files always give the same digest."""
    with (
        gzip.GzipFile("", "wb", 3, target, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for entry in entries:
            header, path = tarfile.TarInfo(entry.path), f"{folder}/{entry.path}"
            header.mode = stat.S_IMODE(entry.mode)
            if stat.S_ISREG(entry.mode):
                with open(path, "rb") as file:
                    header.size = os.fstat(file.fileno()).st_size
                    tar.addfile(header, file)
                continue
            header.type = tarfile.DIRTYPE if stat.S_ISDIR(entry.mode) else tarfile.SYMTYPE
            header.linkname = os.readlink(path) if header.issym() else ""
            tar.addfile(header)
