"""Lets a framework's job have its squashfs image mounted, if the operator's policy allows that file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from executor.config import Config
from executor.job.request import Confinement
from executor.launch.pins import pinned_host_path
from isolators.base import userns
from isolators.base.cgroups import host_cgroups
from isolators.errors import Invalid, step

_DEVICES = "devices"


def _join(cgroup: str) -> None:
    with step("reach the loop devices"):
        host_cgroups.join(_DEVICES, cgroup)


@contextmanager
def permitted(
    path: str, confinement: Confinement, config: Config, state_dir: str, scratch: str
) -> Iterator[str]:
    """Yields the file to mount. It must be the operator's, since the kernel's parser is not made for hostile
    data.

    An agent's devices cgroup forbids loop devices, and allowing them there would allow them to its tasks. So
    on cgroup v1 this process alone moves to the top of that hierarchy for as long as the mounting takes."""
    pin = pinned_host_path(path, False, confinement, config, state_dir, scratch, only_listed=True)
    if not os.path.isfile(pin):
        raise Invalid(f"{path} is no longer a file", "Try again.")
    if (own := host_cgroups.own_cgroups().get(_DEVICES, "/")) == "/" or userns.is_inside():
        yield pin
        return
    _join("/")
    try:
        yield pin
    finally:
        _join(own)
