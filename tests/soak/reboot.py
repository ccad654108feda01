"""A power cut on the agents' host. The master, the registry, `submit` and users' own schedulers stand for
other machines.

The kernel's boot id cannot be changed for every mount of /proc, so the one in the stored files is instead.
"""

import os
import re
import signal
import uuid
from contextlib import suppress
from pathlib import Path

from support import eventually
from support.host import STATE

from isolators.base import linux
from isolators.base.cgroups import host_cgroups
from soak.site import AGENTS

_ELSEWHERE = r"mesos-master |\S+ \S+/gpuexec submit |\S+ -Pm executor.scheduler.server.main "


def send(site, pid, number):
    """The simulated host's /proc lists no process but its own, and a folder there serves as a pidfd."""
    with suppress(FileNotFoundError, ProcessLookupError):
        fd = os.open(site.host.path(f"/proc/{pid}"), os.O_RDONLY)
        try:
            signal.pidfd_send_signal(fd, number)
        finally:
            os.close(fd)
        return True
    return False


def _end_everything(site):
    """All are stopped before any is killed, so that none can tidy up after another."""
    victims = [
        pid
        for pid, line in site.host.processes().items()
        if pid not in site.first_processes and not re.match(_ELSEWHERE, line)
    ]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in victims:
            send(site, pid, number)
    for state in site.host.path(host_cgroups.TOP).glob("freezer/*/**/freezer.state"):
        with suppress(OSError):
            state.write_text("THAWED")
    for folder in sorted(site.host.cgroups() - site.first_cgroups, reverse=True):
        with suppress(OSError):
            os.rmdir(folder)
    return not victims and not site.host.cgroups() - site.first_cgroups


def _tear(path, dice):
    """A file that was renamed into place may have lost its end or all its data; one may be left unrenamed."""
    content = path.read_bytes()
    torn = dice.choice([b"", content[: len(content) // 2], bytes(len(content))])
    with suppress(OSError):
        dice.choice([path, path, path.with_name(f".{path.name}.{dice.getrandbits(48):012x}")]).write_bytes(
            torn
        )


def cut_power(site, dice):
    """It never awaits, so nothing is started meanwhile."""
    eventually(lambda: _end_everything(site), "every process to end", 300)
    state, earlier_boot = site.host.path(STATE), str(uuid.UUID(int=dice.getrandbits(128)))
    live = [folder.name for folder in state.glob("tasks/*")]
    site.rebooted_tasks.update(live)
    stamped = [*state.glob("tasks/*/*.json"), *state.glob("leases/*.json"), *state.glob("quarantine/*.json")]
    marks = [*state.glob("jobs/*/*/boot"), *(site.folder / f"{name}-meta/boot_id" for name in AGENTS)]
    for path in filter(Path.exists, [*stamped, *marks]):
        # In place, because the disk may be full.
        with open(path, "r+b") as file:
            content = file.read().replace(linux.boot_id().encode(), earlier_boot.encode())
            file.seek(0), file.write(content)
    summaries = [state / f"history/{name}/summary.json" for name in live]
    for path in sorted(filter(Path.exists, [*stamped, *summaries])):
        if dice.random() < 0.5 and "quarantine" not in path.parts:
            _tear(path, dice)
    for path in state.glob("cache/*.json"):
        os.truncate(path, path.stat().st_size // 2)
    site.host.sh("rm -rf " + " ".join(f"/run/mesos-{name}" for name in AGENTS))
