"""What goes wrong. Each fault undoes itself, and returns whether it struck."""

import asyncio
import errno
import os
import re
import signal
from contextlib import suppress
from functools import partial

from support import DRIVER

from soak.site import DISK, GPUS, until

_VERSIONS = (DRIVER, "535.104.05", "560.35.03", "570.86.15")
_HUNT_SECONDS = 10


async def _kill_daemon(names, site, dice):
    name = dice.choice(names)
    if is_up := await until(lambda: site.daemons[name].poll() is None, _HUNT_SECONDS):
        site.daemons[name].kill()
    return is_up


def _kill_one(pattern, site, dice):
    """The simulated host's /proc lists no process but its own, and a folder there serves as a pidfd."""
    victims = [pid for pid, line in site.host.processes().items() if re.match(pattern, line)]
    with suppress(FileNotFoundError, ProcessLookupError, IndexError):
        fd = os.open(site.host.path(f"/proc/{dice.choice(victims)}"), os.O_RDONLY)
        try:
            signal.pidfd_send_signal(fd, signal.SIGKILL)
        finally:
            os.close(fd)
        return True
    return False


async def _kill(pattern, site, dice):
    return await until(partial(_kill_one, pattern, site, dice), _HUNT_SECONDS)


async def _fill_disk(site, dice):
    filler, deadline = (
        site.host.path(f"{DISK}/filler"),
        asyncio.get_running_loop().time() + dice.uniform(0.3, 2),
    )
    with open(filler, "wb", buffering=0) as file:
        # Again and again, because each task that ends frees a little.
        while asyncio.get_running_loop().time() < deadline:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC, error
            await asyncio.sleep(dice.uniform(0.02, 0.4))
    filler.unlink()
    return True


async def _drop_gpu(site, dice):
    gpu = dice.randrange(GPUS)
    await site.operate("gpuexec-sim", "lose", gpu)
    await asyncio.sleep(dice.uniform(0.5, 2))
    await site.operate("gpuexec-sim", "heal", gpu)
    await site.operate("gpuexec", "gpus", "clear")
    return True


async def _change_driver(site, dice):
    version = dice.choice([version for version in _VERSIONS if version != site.driver])
    await site.operate("gpuexec-sim", "upgrade", version)
    await asyncio.sleep(dice.uniform(0, 1))
    site.note("loading", version)
    await site.operate("gpuexec-sim", "reload")
    site.note("loaded", version)
    site.driver = version
    await site.operate("gpuexec", "driver", "gc")
    return True


# Each with its victims' command line. A supervisor's launcher and monitor are forks, so they have its line.
NEED_A_TASK = {
    "executor": r"\S+ \S+/gpuexec-executor ",
    "run": r"\S+ \S+/gpuexec run ",
    "runtime": r"(\S*/)?(crun|runc) ",
    "init": r"\S*(catatonit|tini|init)\S* ",
    "guard": r"sh -c .* gpuexec-guard ",
}
FAULTS = {
    "agent": partial(_kill_daemon, ["a", "b"]),
    "master": partial(_kill_daemon, ["master"]),
    **{kind: partial(_kill, pattern) for kind, pattern in NEED_A_TASK.items()},
    "disk": _fill_disk,
    "gpu": _drop_gpu,
    "driver": _change_driver,
}
