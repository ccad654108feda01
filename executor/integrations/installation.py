"""Which config and state folder to use. An engine calls back with none of the operator's environment."""

import os
import sys
from typing import NamedTuple

from executor.config import CONFIG_FOLDER, STATE_FOLDER, config_path, state_folder
from isolators.base.programs import SYSTEM_PATH

HOOKS_MODULE = "executor.integrations.hooks"


class Installation(NamedTuple):
    """The config and state folder in use, in a form that can be put on an engine's command line."""

    state_dir: str
    config: str | None
    """None is the usual file, whether or not that exists yet."""

    @classmethod
    def current(cls, config_flag: str | None, state_flag: str | None = None) -> "Installation":
        path = config_path(config_flag)
        config = os.path.abspath(path) if path and path != f"{CONFIG_FOLDER}/config.toml" else None
        return cls(os.path.abspath(state_flag or state_folder()), config)

    @property
    def wrapper_flags(self) -> list[str]:
        flags = [f"--gpuexec-config={self.config}"] if self.config else []
        return flags + [f"--gpuexec-state-dir={self.state_dir}"] * (self.state_dir != STATE_FOLDER)

    def hook(self, verb: str, *arguments: str) -> tuple[list[str], list[str]]:
        """Returns a command and its whole environment, so that nothing of the container's reaches it."""
        env = [f"PATH={SYSTEM_PATH}", *(f"PYTHONPATH={p}" for p in [os.environ.get("PYTHONPATH")] if p)]
        return [sys.executable, "-Pm", HOOKS_MODULE, verb, self.state_dir, self.config or "", *arguments], env
