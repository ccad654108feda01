"""Chooses the scheduler that a command talks to, and starts the user's own if it is not running."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial

from executor import __version__
from executor.config import chosen_configs, state_folder
from executor.scheduler import protocol, whereabouts
from executor.scheduler.client.connection import Link, NotThere, Scheduler, dial
from executor.scheduler.store.records import Login
from executor.scheduler.whereabouts import (
    TEAMS_SOCKET,
    Where,
    has_own_jobs,
    has_teams_scheduler,
    teams_is_own,
)
from isolators.base import log, storage
from isolators.base.units import version_key
from isolators.errors import Failure, step

_MODULE = "executor.scheduler.server.main"
_START_SECONDS, _PAUSE = 60.0, 0.01
_LARGEST_LOG = 1 << 20
# The scheduler outlives the command that starts it, and serves later ones. So it gets only the variables that
# describe the user and the installation, and none that could hold a job's secret.
_PASSED_ON = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "DOCKER_CONFIG"),
    *("LC_", "XDG_", "PYTHON", "SSL_CERT_", "DBUS_", "GPUEXEC_SIMULATED", "GPUEXEC_STATE_DIR"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "ALL_PROXY"),
)


def _start_own(state_dir: str, where: Where) -> Link:
    folder, path = whereabouts.folder_of_scheduler(state_dir), whereabouts.socket_of(state_dir)
    environ = {name: value for name, value in os.environ.items() if name.upper().startswith(_PASSED_ON)}
    is_large = os.path.exists(log_path := f"{folder}/log") and os.path.getsize(log_path) > _LARGEST_LOG
    with open(log_path, "wb" if is_large else "ab") as said:
        scheduler = subprocess.Popen(
            [sys.executable, "-Pm", _MODULE, state_dir, *map(os.path.abspath, chosen_configs(where.config))],
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=said,
            env=environ,
            cwd="/",
            start_new_session=True,
        )
    deadline = time.monotonic() + _START_SECONDS
    while scheduler.poll() is None and time.monotonic() < deadline:
        with suppress(NotThere):
            return dial(path)
        time.sleep(_PAUSE)
    if (scheduler.returncode or 0) < 0:
        raise NotThere("your scheduler was killed as it started", "")
    last = "".join(storage.read_text(log_path).splitlines()[-1:]).removeprefix("gpuexec: ")
    raise Failure(f"cannot start your scheduler: {last or 'it said nothing'}", f"Its log is {log_path}.")


def dial_own(where: Where) -> Link:
    state_dir = state_folder()
    try:
        return dial(whereabouts.socket_of(state_dir))
    except NotThere:
        if teams_is_own():
            raise
    with step(f"use the state folder {state_dir}"):
        storage.make_folder(state_dir)
        with storage.locked(f"{storage.make_folder(whereabouts.folder_of_scheduler(state_dir))}/starting"):
            with suppress(NotThere):
                return dial(whereabouts.socket_of(state_dir))
            return _start_own(state_dir, where)


def _is_older(version: str) -> bool:
    with suppress(ValueError):
        return version_key(version) < version_key(__version__)
    return False


def _told_of_notices(scheduler: Scheduler) -> Scheduler:
    for notice in scheduler.welcome.notices:
        log.warning("%s", notice)
    return scheduler


@cache
def teams() -> Scheduler:
    remedy = (
        "Have root start it with `systemctl start gpuexec-scheduler`. If this machine is to have none, root "
        f"can remove {TEAMS_SOCKET}."
    )
    login = Login.of(os.environ) if os.geteuid() == 0 else Login()
    return _told_of_notices(
        Scheduler(partial(dial, TEAMS_SOCKET), "the team's scheduler", remedy=remedy, login=login)
    )


@cache
def _own(where: Where) -> Scheduler:
    new = partial(Scheduler, partial(dial_own, where), "your scheduler", login=Login.of(os.environ))
    if _is_older((scheduler := new()).welcome.version) and not scheduler.welcome.is_teams:
        # It has all its jobs on disk, so one that runs this version takes over where it stops.
        pid = scheduler.welcome.pid
        with suppress(Failure):
            scheduler.begin(protocol.Leave()).answer(type(None))
        deadline = time.monotonic() + _START_SECONDS
        while (scheduler := new()).welcome.pid == pid and time.monotonic() < deadline:
            scheduler.close()
            time.sleep(_PAUSE)
    return _told_of_notices(scheduler)


@cache
def _remote(where: Where) -> Scheduler:
    from executor.scheduler.client.ssh import through_ssh

    return through_ssh(where)


def every_scheduler(where: Where) -> Iterator[Scheduler]:
    """Yields each scheduler that may have jobs of the caller's: another machine's if one is named, and else
    the team's and the caller's own."""
    if where.address():
        yield _remote(where)
        return
    if has_teams_scheduler():
        yield teams()
    if has_own_jobs() and not teams_is_own():
        yield _own(where)


def scheduler_for(where: Where, master: str | None) -> Scheduler:
    """Returns the scheduler for a new job. The team's is passed over only for a cluster that it does not
    serve."""
    if where.address():
        return _remote(where)
    if has_teams_scheduler() and (master in (None, teams().welcome.master) or teams_is_own()):
        return teams()
    return _own(where)
