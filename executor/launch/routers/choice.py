"""Chooses the fastest router that this host has and that can serve a task."""

import os
import stat
from contextlib import suppress

from executor.backends.oci.installed import find_router
from executor.launch.routers.contract import TUN_DEVICE, Router, Wiring
from executor.launch.routers.pasta import Pasta
from executor.launch.routers.slirp4netns import Slirp4netns
from executor.launch.routers.subnet import USE_THE_HOSTS
from isolators.errors import Failure, describe_os_error

FASTEST_FIRST: tuple[type[Router], ...] = Pasta, Slirp4netns

_TUN = "/dev/net/tun"


def _check_tun() -> None:
    # Mesos allows the device, but leaves its node out of an executor's own root filesystem.
    with suppress(OSError):
        os.makedirs(os.path.dirname(_TUN), exist_ok=True)
        os.mknod(_TUN, stat.S_IFCHR | 0o600, TUN_DEVICE)
    try:
        os.close(os.open(_TUN, os.O_RDWR))
    except OSError as error:
        raise Failure(
            f"a network of the task's own needs a tun device: {describe_os_error(error)}",
            f"Have the operator run `modprobe tun` and `chmod 666 {_TUN}`. {USE_THE_HOSTS}",
        ) from error


def choose(wiring: Wiring) -> tuple[list[Router], list[str]]:
    """Returns the routers that can serve the wiring, fastest first, and why each of the others cannot.

    Raises if there is none, or if the host has no tun device."""
    usable: list[Router] = []
    objections, missing = [], []
    for kind in FASTEST_FIRST:
        if (program := find_router(kind.name)) is None:
            objections.append(f"{kind.name} was not found")
            missing.append(kind.package)
        elif objection := (router := kind(program)).objection(wiring):
            objections.append(f"{program} {objection}")
        else:
            usable.append(router)
    if not usable:
        raise Failure(
            f"a network of the task's own needs a router, but {', and '.join(objections)}",
            f"Run `apt-get install {' '.join(missing)}`, and build any bundle again. {USE_THE_HOSTS}",
        )
    _check_tun()
    return usable, objections
