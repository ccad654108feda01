"""The scheduler's life: it takes its lock, loads its jobs, listens, and decides until it is time to go.

Run as a module, this is a user's own scheduler, which a command has started. That one exits when it has no
work. The team's is `gpuexec scheduler`.
"""

import gc
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from executor.config import Config
from executor.scheduler import protocol, whereabouts
from executor.scheduler.client.connection import Scheduler, dial
from executor.scheduler.protocol import Choices
from executor.scheduler.server.connections import Server
from executor.scheduler.server.core import Core
from executor.scheduler.server.fetchers import Fetchers
from executor.scheduler.server.settings import Settings
from executor.scheduler.server.takeover import take_over_old_jobs
from executor.scheduler.server.uploads import uploads_folder
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.database import Database
from executor.scheduler.store.migration import StillAttached, old_ids
from executor.scheduler.whereabouts import TEAMS_SOCKET
from isolators.base import log, process, storage
from isolators.errors import Failure, as_failure, step
from isolators.leasing.leases import Leases

_IDLE_SECONDS, _FIRST_CALL_SECONDS = 1.0, 10.0
_LOCK_SECONDS = 30.0
_UPKEEP_SECONDS = 2.0
_MOST_DESCRIPTORS = 1 << 16
_BACKLOG = 1024


def _lock(path: str, patience: float) -> bool:
    """Locks a file for the rest of this process's life, and returns whether it could."""
    fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        storage.take_lock(fd, path, shared=False, patience=patience)
    except storage.LockTimeout:
        os.close(fd)
        return False
    return True


def _listener(path: str, mode: int) -> socket.socket:
    """Listens at `path`, in place of a scheduler that is gone. At no moment is the path absent."""
    storage.remove_file(fresh := f"{path}.new")
    (listener := storage.listen(fresh, socket.SOCK_STREAM)).listen(_BACKLOG)
    os.chmod(fresh, mode)
    os.rename(fresh, path)
    return listener


def _become_the_teams(state_dir: str) -> socket.socket:
    """Takes the machine's socket, and has root's own scheduler leave if that has the same state folder."""
    os.makedirs(folder := os.path.dirname(TEAMS_SOCKET), exist_ok=True)
    os.chmod(folder, 0o755)
    if not _lock(f"{folder}/scheduler.lock", 0):
        raise Failure(
            "the team's scheduler is running already", "`systemctl status gpuexec-scheduler` shows it."
        )
    storage.write_atomically(whereabouts.teams_mark(state_dir), b"")
    listener = _listener(TEAMS_SOCKET, 0o666)
    with suppress(Failure):
        Scheduler(partial(dial, whereabouts.socket_of(state_dir)), "root's scheduler", patience=0).tell(
            protocol.Leave()
        )
    return listener


class _Life:
    def __init__(self, state_dir: str, settings: Settings, config: Config) -> None:
        self._state_dir, self._settings = state_dir, settings
        self._core = core = Core(state_dir, Database(whereabouts.database_of(state_dir)), config)
        self._server = Server(core, settings, self._leave)
        self._fetchers = Fetchers(core, self._server.serve)
        core.after_saving = self._fetch
        self._is_leaving = self._is_listening = False
        self._busy_at = time.monotonic()

    def _leave(self) -> None:
        self._is_leaving = True
        self._core.post(lambda: None)

    def _fetch(self, saved: list[ActiveJob]) -> None:
        for job in saved:
            self._fetchers.consider(job)
        self._fetchers.start_some()

    def _keep_up(self, listeners: list[socket.socket]) -> None:
        """Takes over older jobs, begins to answer, and then keeps the config current. Each of these may
        wait."""
        core, server = self._core, self._server
        server.notices = take_over_old_jobs(core, old_ids(self._state_dir))
        for listener in listeners:
            server.listen(listener)
        self._busy_at, self._is_listening, complaint = time.monotonic(), True, None
        while True:
            time.sleep(_UPKEEP_SECONDS)
            attached = [job_id for job_id, why in server.notices.items() if isinstance(why, StillAttached)]
            rest = {job_id: why for job_id, why in server.notices.items() if job_id not in attached}
            server.notices = rest | take_over_old_jobs(core, attached)
            try:
                core.config, complaint = self._settings.read_config(), None
            except Failure as failure:
                if complaint != (complaint := str(failure)):
                    log.warning("the config stays as it was: %s", complaint)

    def _is_out_of_work(self) -> bool:
        if self._settings.is_teams or self._core.jobs or not (self._is_listening and self._server.is_idle):
            self._busy_at = time.monotonic()
            return False
        patience = _IDLE_SECONDS if self._server.has_served else _FIRST_CALL_SECONDS
        return time.monotonic() >= self._busy_at + patience and self._server.close_if_idle()

    def _prepare_for_the_team(self) -> None:
        core, settings = self._core, self._settings
        if destination := settings.usual(core.config).destination:
            core.line_of(destination, settings.login, is_patient=True)
        else:
            # Otherwise a user's `run` and the queue would not see each other's GPUs.
            Leases(self._state_dir).share()
        log.info("listening at %s, for %s", TEAMS_SOCKET, destination.master if destination else "this host")

    def run(self, listeners: list[socket.socket]) -> None:
        core = self._core
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: self._leave())
        signal.signal(signal.SIGHUP, lambda *_: None)
        if self._settings.is_teams:
            self._prepare_for_the_team()
        core.load(self._settings.login)
        # What has been loaded lasts, so the collector need not look at it again and again.
        gc.freeze()
        threading.Thread(target=self._keep_up, args=[listeners], daemon=True).start()
        while not (self._is_leaving or self._is_out_of_work()):
            core.turn()
        storage.remove_file(whereabouts.socket_of(self._state_dir))
        if not core.jobs:
            core.seal.discard()
        if self._settings.is_teams and not core.jobs:
            # While it has jobs its socket stays, so that commands wait for it and start no schedulers of
            # their own.
            storage.remove_file(TEAMS_SOCKET)
            storage.remove_file(whereabouts.teams_mark(self._state_dir))
        for line in core.lines.values():
            line.pool.close()
        core.database.close()


def serve(state_dir: str, config_flags: Sequence[str], flags: Choices, *, is_teams: bool) -> None:
    """Is the scheduler of this state folder, until a signal comes or, for a user's own, no work is left."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))
    settings, config = Settings(config_flags, flags, is_teams=is_teams), Config()
    # A user's own scheduler must answer `kill` and `logs` even while the config is broken.
    with suppress(*([] if is_teams else [Failure])):
        settings.usual(config := settings.read_config())
    with step(f"use the state folder {state_dir}"):
        storage.make_folder(state_dir)
        folder = storage.make_folder(whereabouts.folder_of_scheduler(state_dir))
        listeners = [_become_the_teams(state_dir)] if is_teams else []
        if not _lock(f"{folder}/lock", _LOCK_SECONDS):
            raise Failure(f"another scheduler has {folder}", "`lslocks` shows which. Resume it, or end it.")
        storage.remove_tree(uploads_folder(state_dir))
        life = _Life(state_dir, settings, config)
        life.run([*listeners, _listener(whereabouts.socket_of(state_dir), 0o600)])


def main() -> NoReturn:
    process.begin()
    try:
        serve(sys.argv[1], sys.argv[2:], Choices(), is_teams=False)
    except Exception as error:
        log.trace("schedule", error)
        log.error("%s", failure := as_failure(error, "schedule"))
        process.end(failure.exit_code)
    process.end(0)


if __name__ == "__main__":
    main()
