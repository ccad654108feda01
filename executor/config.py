"""The operator's config, and where state is kept."""

import os

from executor import documents
from executor.job import VERSION, check_version
from isolators.container import Settings
from isolators.gpu.settings import GpuSettings
from isolators.resources import ResourceSettings
from isolators.security import SecuritySettings

CONFIG_FOLDER = "/etc/gpuexec"
STATE_FOLDER = "/var/lib/gpuexec"


class RuntimeSettings(Settings, frozen=True):
    program: str | None = None
    init: str | None = None


class PolicySettings(Settings, frozen=True):
    """Limits on a framework's jobs. Whoever can call `gpuexec run` is root already."""

    host_paths: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(path.startswith("/") for path in self.host_paths):
            raise ValueError("host_paths must be absolute")


class SubmitSettings(Settings, frozen=True):
    master: str | None = None
    executor_image: str | None = None
    executor_command: str | None = None


class Config(Settings, frozen=True):
    version: int = VERSION
    runtime: RuntimeSettings = RuntimeSettings()
    gpu: GpuSettings = GpuSettings()
    resources: ResourceSettings = ResourceSettings()
    security: SecuritySettings = SecuritySettings()
    policy: PolicySettings = PolicySettings()
    submit: SubmitSettings = SubmitSettings()

    def __post_init__(self) -> None:
        check_version(self.version)


def config_path(flag: str | None = None) -> str | None:
    default = f"{CONFIG_FOLDER}/config.toml"
    return flag or os.environ.get("GPUEXEC_CONFIG") or (default if os.path.lexists(default) else None)


def load_config(flag: str | None = None) -> Config:
    if (path := config_path(flag)) is None:
        return Config()
    document = documents.parse(documents.read_bytes(path), documents.syntax_of(path) or "toml", path)
    return documents.convert(document, Config, path)


def state_folder() -> str:
    if chosen := os.environ.get("GPUEXEC_STATE_DIR"):
        return os.path.abspath(chosen)
    if os.geteuid() == 0:
        return STATE_FOLDER
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "gpuexec")
