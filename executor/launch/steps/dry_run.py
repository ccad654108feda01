"""Shows what a launch would mount, allow and set, and which isolator asks for it."""

import os
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import msgspec

from executor.backends.launched import Process
from executor.launch.steps import Launch
from isolators.edits import Edits
from isolators.errors import one_line

UNDONE_BY = ()


def _lines(edits: Edits) -> Iterator[str]:
    for mount in edits.mounts:
        options = ",".join(["ro" if mount.read_only else "rw", *mount.options])
        yield f"mount   {mount.container_path} <- {mount.host_path or 'tmpfs'} ({options})"
    yield from (f"device  {device.path} ({device.major}:{device.minor})" for device in edits.devices)
    yield from (f"file    {path} ({len(content)} bytes)" for path, content in edits.files.items())
    folders = Counter(map(os.path.dirname, edits.links))
    yield from (f"links   {folder} ({count})" for folder, count in folders.items())
    yield from (f"env     {name}={value}" for name, value in edits.env.items())
    yield from (f"env     {name}={':'.join(first)}:${name}" for name, first in edits.search_paths.items())
    if edits.read_only_root:
        yield "root    read-only"
    if edits.host_ipc:
        yield "ipc     host"
    if edits.no_network:
        yield f"network {'none' if edits.forwards is None else 'private'}"
    yield from (f"port    {forward}" for forward in edits.forwards or ())
    if edits.hostname:
        yield f"name    {edits.hostname}"
    for kind, table in (("limit ", edits.limits), ("secure", edits.privileges)):
        for name, value in msgspec.structs.asdict(table).items() if table else ():
            if value not in (None, (), {}):
                yield f"{kind}  {name} = {' '.join(map(str, value)) if isinstance(value, tuple) else value}"


def _describe(process: Process, by_isolator: Mapping[str, Edits], job_variables: Collection[str]) -> str:
    """Returns the text of a dry run. The job's variables show by name alone, because people put tokens in
    them."""
    rows = [
        ("task", f"command {shlex.join(process.argv)}"),
        ("task", f"user    {process.user.uid}:{process.user.gid}"),
        ("task", f"workdir {process.cwd}"),
        *(("task", f"env     {name}") for name in job_variables),
        *((name, line) for name, edits in by_isolator.items() for line in _lines(edits)),
    ]
    return "".join(f"{name:<11} {one_line(line)}\n" for name, line in rows)


def run(launch: Launch) -> None:
    os.write(1, _describe(launch.process, launch.by_isolator, launch.job.env).encode())
