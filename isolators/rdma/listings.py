"""Hides the RDMA devices that a task lacks from /sys/class, where programs look for devices to open.

Each class is a folder of links. A copy of it that has fewer links is mounted in its place.
"""

import os
from collections.abc import Collection, Iterator

from isolators.base.storage import list_folder, read_text
from isolators.edits import Mount
from isolators.rdma.adapters import CLASSES, DEVICES_CLASS

_RDMA_CLASSES = DEVICES_CLASS, "infiniband_verbs", "infiniband_mad", "infiniband_cm"


def _copy(source: str, entries: Collection[str], copy: str) -> None:
    os.makedirs(copy)
    os.chmod(copy, 0o755)
    for name in entries:
        if os.path.islink(f"{source}/{name}"):
            os.symlink(os.readlink(f"{source}/{name}"), f"{copy}/{name}")
        else:
            with open(f"{copy}/{name}", "w") as file:
                os.fchmod(file.fileno(), 0o444)
                file.write(read_text(f"{source}/{name}"))


def narrowed_to(names: Collection[str], scratch: str) -> Iterator[Mount]:
    """Yields mounts that leave only these devices and nodes listed. The copies are written in `scratch`."""
    # A task gets the kernel's own /sys. If ours is covered, the task's may lack these mount points.
    if os.path.ismount(CLASSES):
        return
    for kind in _RDMA_CLASSES:
        entries = list_folder(folder := f"{CLASSES}/{kind}")
        kept = [name for name in entries if name in names or os.path.isfile(f"{folder}/{name}")]
        if kept != entries:
            _copy(folder, kept, copy := f"{scratch}/{kind}")
            yield Mount(folder, copy, read_only=True, options=("nosuid", "nodev", "noexec"))
