"""Which config and state folder to use. An engine calls back with none of the operator's environment."""

import json
import os
import sys
from typing import NamedTuple

from executor.config import STATE_FOLDER, ConfigFlags, chosen_configs, state_folder
from isolators.base.programs import SYSTEM_PATH

HOOKS_MODULE = "executor.integrations.hooks"


class Installation(NamedTuple):
    """The config and state folder in use, in a form that can be put on an engine's command line."""

    state_dir: str
    config: tuple[str, ...]
    """The config's files and folders. With none, the usual folder is read, whatever it holds by then."""

    @classmethod
    def current(cls, config_flags: ConfigFlags, state_flag: str | None = None) -> "Installation":
        config = tuple(map(os.path.abspath, chosen_configs(config_flags)))
        return cls(os.path.abspath(state_flag or state_folder()), config)

    @classmethod
    def from_hook(cls, state_dir: str, config: str) -> "Installation":
        if config.startswith("["):
            return cls(state_dir, tuple(json.loads(config)))
        return cls(state_dir, (config,) if config else ())

    @property
    def wrapper_flags(self) -> list[str]:
        flags = [f"--gpuexec-config={path}" for path in self.config]
        if self.state_dir != STATE_FOLDER:
            flags.append(f"--gpuexec-state-dir={self.state_dir}")
        return flags

    def hook(self, verb: str, *arguments: str) -> tuple[list[str], list[str]]:
        """Returns a hook's command and its whole environment, so that no variable of the container's reaches
        the hook."""
        env = [f"PATH={SYSTEM_PATH}"]
        if python_path := os.environ.get("PYTHONPATH"):
            env.append(f"PYTHONPATH={python_path}")
        # Installed specs have one argument for the config, so several paths go there as JSON.
        config = json.dumps(self.config) if len(self.config) > 1 else "".join(self.config)
        return [sys.executable, "-Pm", HOOKS_MODULE, verb, self.state_dir, config, *arguments], env
