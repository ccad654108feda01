"""Makes the launcher folder, for an agent's --launcher_dir.

The folder has links to Mesos's own programs, and a script that starts gpuexec as `mesos-executor`."""

import os
import shlex
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress

from isolators.base import programs, storage
from isolators.errors import EXIT_USAGE, Invalid, step

EXECUTOR = "mesos-executor"

_NEEDED = "mesos-containerizer"
_RECORD = ".gpuexec.json"
_IMPORT_SECONDS = 60.0
# The script sets no variable before it starts Mesos's executor, which passes its environment on to the task.
# For gpuexec it only puts the loader's variables aside.
_SCRIPT = """#!/bin/sh
# gpuexec runs a task that has a GPU, and Mesos's own executor any other.
# `gpuexec bundle launcher-dir` wrote this file.

# The agent's devices cgroup answers the test, and no GPU is opened for it.
may_open_one() {{
  while [ $# -gt 0 ]; do
    [ -r "$1" ] && return
    shift
  done
  return 1
}}

if [ -x {own} ] && ! {{ may_open_one /dev/nvidia[0-9]* && [ -x {python} ] && [ -r {package} ]; }}; then
  exec {own} "$@"
fi
[ -z "${{LD_PRELOAD+set}}" ] || export GPUEXEC_ORIGINAL_LD_PRELOAD="$LD_PRELOAD"
[ -z "${{LD_LIBRARY_PATH+set}}" ] || export GPUEXEC_ORIGINAL_LD_LIBRARY_PATH="$LD_LIBRARY_PATH"
unset LD_PRELOAD LD_LIBRARY_PATH
exec {python} -I -X utf8 -m executor.mesos.command {own} "$@"
"""


class _Origin(storage.Record):
    """What a launcher folder was made from. The record is kept in that folder."""

    source: str
    python: str
    package: str
    programs: dict[str, tuple[int, int]]
    """The size and the modification time of each of Mesos's files, by name."""


class _Location(storage.Record):
    """Where a launcher folder was made. The record is in the state folder, so that `doctor` finds it."""

    path: str


def _programs_in(source: str) -> dict[str, tuple[int, int]]:
    paths = {name: f"{source}/{name}" for name in storage.list_folder(source)}
    found = {name: os.stat(path) for name, path in paths.items() if os.path.exists(path)}
    return {name: (each.st_size, each.st_mtime_ns) for name, each in found.items()}


def _package() -> str:
    """Returns the file that the script's Python will import, which ignores PYTHONPATH and the user's site."""
    words = [sys.executable, "-I", "-c", "import executor.mesos.command as c; print(c.__file__)"]
    if (found := programs.run(words, _IMPORT_SECONDS)).status != 0:
        remedy = "Install it in a virtual environment, or from its package."
        raise Invalid(f"gpuexec is not installed in {sys.executable}", remedy, EXIT_USAGE)
    return found.output.strip()


def _check(source: str, folder: str) -> _Origin | None:
    """Refuses a source that is not Mesos's, or a folder that is someone else's.

    Returns the folder's record if it is a launcher folder already."""
    if os.path.exists(f"{source}/{_RECORD}") or not os.path.isfile(f"{source}/{_NEEDED}"):
        remedy = f"Name the one that has Mesos's own {_NEEDED}, which is usually /usr/libexec/mesos."
        raise Invalid(f"{source} is not the folder of Mesos's programs", remedy, EXIT_USAGE)
    has_record = os.path.exists(f"{folder}/{_RECORD}")
    if os.path.lexists(folder) and not (os.path.isdir(folder) and (has_record or not os.listdir(folder))):
        raise Invalid(
            f"{folder} exists, and gpuexec did not make it", "Name a new or empty folder.", EXIT_USAGE
        )
    return storage.read_record(f"{folder}/{_RECORD}", _Origin)


def _put(path: str, content: bytes, mode: int) -> None:
    """Writes a file that gets its mode before its name, because an agent may start it at any moment."""
    new = f"{os.path.dirname(path)}/.new"
    storage.write_atomically(new, content)
    os.chmod(new, mode)
    os.rename(new, path)


def write(source: str, folder: str, state_dir: str) -> bool:
    """Makes a launcher folder from Mesos's programs in `source`, or renews one that an agent is using.

    Returns whether `source` has Mesos's own executor."""
    source, folder = os.path.abspath(source), os.path.abspath(folder)
    with step(f"write {folder}"):
        earlier = _check(source, folder)
        origin = _Origin(source, sys.executable, _package(), _programs_in(source))
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, 0o755)
        if earlier is None:
            # An empty record marks the folder as gpuexec's, so that a run that is cut short can be repeated.
            _put(f"{folder}/{_RECORD}", b"", 0o644)
        for name in origin.programs.keys() - {EXECUTOR}:
            new = f"{folder}/.new"
            storage.remove_file(new)
            os.symlink(f"{source}/{name}", new)
            os.rename(new, f"{folder}/{name}")
        paths = {"own": f"{source}/{EXECUTOR}", "python": origin.python, "package": origin.package}
        script = _SCRIPT.format(**{key: shlex.quote(path) for key, path in paths.items()})
        _put(f"{folder}/{EXECUTOR}", os.fsencode(script), 0o755)
        for name in (earlier.programs.keys() if earlier else set()) - {EXECUTOR, *origin.programs}:
            storage.remove_file(f"{folder}/{name}")
        storage.write_record(f"{folder}/{_RECORD}", origin)
        os.chmod(f"{folder}/{_RECORD}", 0o644)
        notes = storage.make_folder(f"{state_dir}/launchers")
        storage.write_record(f"{notes}/{zlib.crc32(os.fsencode(folder)):08x}.json", _Location(folder))
    return EXECUTOR in origin.programs


def known_folders(state_dir: str) -> Iterator[str]:
    """Yields the launcher folders that were made on this host, and still exist."""
    notes = f"{state_dir}/launchers"
    for name in storage.list_folder(notes):
        if (note := storage.read_record(f"{notes}/{name}", _Location)) and os.path.isdir(note.path):
            yield note.path


def closed_folder(folder: str) -> str | None:
    """Returns a folder on the way to the launcher folder's gpuexec that other users cannot enter, if any."""
    origin = storage.read_record(f"{folder}/{_RECORD}", _Origin)
    for path in map(os.path.realpath, (origin.python, origin.package) if origin else ()):
        while (path := os.path.dirname(path)) != "/":
            if not os.stat(path).st_mode & stat.S_IXOTH:
                return path
    return None


def staleness(folder: str) -> tuple[str, str] | None:
    """Returns why a launcher folder must be made again and the command to do so, or None if it need not."""
    origin = storage.read_record(f"{folder}/{_RECORD}", _Origin)
    source = origin.source if origin else "MESOS_DIR"
    command = shlex.join(["gpuexec", "bundle", "launcher-dir", "--from", source, "-o", folder])
    if origin is None:
        return "its record is damaged", command
    if not (os.path.exists(origin.python) and os.path.exists(origin.package)):
        return f"the gpuexec that it starts, in {origin.python}, is gone", command
    now = {}
    with suppress(OSError):
        now = _programs_in(origin.source)
    changed = sorted(name for name in {*now, *origin.programs} if now.get(name) != origin.programs.get(name))
    if changed:
        return f"Mesos has changed beneath it, in {origin.source}: {', '.join(changed[:5])}", command
    if lacking := [name for name in sorted({EXECUTOR, *now}) if not os.path.exists(f"{folder}/{name}")]:
        return f"it lacks {lacking[0]}", command
    return None
