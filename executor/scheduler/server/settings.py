"""The scheduler's config, and where it sends a job that names no cluster."""

import os
from collections.abc import Sequence

from executor.config import Config, load_config
from executor.scheduler.pools.mesos.api.leader import with_plain_master
from executor.scheduler.protocol import Choices
from executor.scheduler.store.records import Login


class Settings:
    """What the scheduler was started with. `flags` are the cluster's flags of `gpuexec scheduler`."""

    def __init__(self, config_flags: Sequence[str], flags: Choices, *, is_teams: bool) -> None:
        self.config_flags, self._flags, self.is_teams = list(config_flags), flags, is_teams
        self.login = Login.of(os.environ) if is_teams else Login()

    def read_config(self, role: str | None = None) -> Config:
        return load_config(self.config_flags, role)

    def usual(self, config: Config) -> Choices:
        """Returns what a job gets for each choice that it leaves out."""
        return with_plain_master(self._flags.laid_over(Choices.of(config.submit)))
