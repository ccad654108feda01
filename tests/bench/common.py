import json
import re
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from support.host import Host


class Figure(NamedTuple):
    name: str
    unit: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    most_ratio: float | None = None
    most: float | None = None

    @property
    def share_of_target(self):
        if self.most_ratio:
            return self.ours / self.theirs / self.most_ratio
        return self.ours / self.most if self.most else None

    def __str__(self):
        peer = f"; {self.peer} {self.theirs:.4g}" if self.peer else ""
        ratio = f", ratio {self.ours / self.theirs:.2f}" if self.most_ratio else ""
        share = self.share_of_target
        target = (
            f" [target {self.most_ratio or self.most:g}: {'met' if share <= 1 else 'MISSED'}]"
            if share
            else ""
        )
        return f"{self.name}: {self.ours:.4g} {self.unit}{peer}{ratio}{target}"


@contextmanager
def booted(workspace, *flags, **scenario):
    (folder := Path(tempfile.mkdtemp(dir=workspace))).chmod(0o755)
    host = Host(folder, *flags, **scenario)
    try:
        inside(host, "pad_driver")
        yield host
    finally:
        host.close()


def inside(host, function, *arguments):
    process = host.spawn(
        sys.executable,
        "-P",
        Path(__file__).with_name("inside.py"),
        function,
        json.dumps(arguments, default=str),
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output)


def family(host, ancestor):
    """The PIDs of a process of the simulated host and of all its descendants."""
    parents = {pid: int(counter(host, pid, "status", "PPid")) for pid in host.processes()}
    found = [ancestor]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return found


def counter(host, pid, file, key):
    try:
        return sum(
            map(int, re.findall(rf"^{key}:\s+(\d+)", host.path(f"/proc/{pid}/{file}").read_text(), re.M))
        )
    except OSError:
        return 0


def mebibytes(host, pids):
    return sum(counter(host, pid, "smaps_rollup", "Pss") for pid in pids) / 1024
