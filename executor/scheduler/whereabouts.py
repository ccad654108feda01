"""Says where schedulers may be. Every command that takes a name asks here, so this imports little."""

import os
from functools import cache
from typing import NamedTuple

from executor.config import load_config, state_folder
from executor.config.submit import SubmitSettings
from isolators.base import log, storage
from isolators.errors import Failure

TEAMS_SOCKET = "/run/gpuexec/scheduler.sock"


def folder_of_scheduler(state_dir: str) -> str:
    return f"{state_dir}/scheduler"


def database_of(state_dir: str) -> str:
    return f"{folder_of_scheduler(state_dir)}/queue.db"


def socket_of(state_dir: str) -> str:
    return f"{folder_of_scheduler(state_dir)}/socket"


def teams_mark(state_dir: str) -> str:
    """Returns the path of the file that says that the team's scheduler uses this state folder."""
    return f"{folder_of_scheduler(state_dir)}/teams"


class Where(NamedTuple):
    """What a command's flags say of the scheduler to use."""

    scheduler: str | None = None
    config: tuple[str, ...] = ()

    def settings(self) -> SubmitSettings:
        return load_config(self.config).submit

    def address(self) -> str | None:
        """Returns the address of another machine's scheduler, or None for this machine's."""
        named = self.scheduler or os.environ.get("GPUEXEC_SCHEDULER") or _configured(self)
        return None if named == "local" else named


@cache
def _configured(where: Where) -> str | None:
    """A broken config must not keep anyone from seeing or stopping a job."""
    try:
        return where.settings().scheduler
    except Failure as failure:
        log.warning("the config is left aside: %s", failure)
        return None


def has_teams_scheduler() -> bool:
    return os.path.lexists(TEAMS_SOCKET)


def teams_is_own() -> bool:
    """Whether the team's scheduler has the caller's state folder, as it has root's."""
    return has_teams_scheduler() and os.path.exists(teams_mark(state_folder()))


def has_own_jobs() -> bool:
    """Whether the caller has ever submitted a job to a scheduler of their own, or with an older gpuexec."""
    state_dir = state_folder()
    return os.path.exists(database_of(state_dir)) or bool(storage.list_folder(f"{state_dir}/jobs"))


def may_have_jobs(where: Where) -> bool:
    return has_teams_scheduler() or has_own_jobs() or bool(where.address())
