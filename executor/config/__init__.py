"""The operator's config, and where state is kept."""

import os
import re
from contextlib import suppress
from typing import Any, Literal

from executor import documents
from executor.config.images import ImageSettings
from executor.config.submit import SubmitSettings
from executor.config.wrapper import WrapperSettings
from executor.job.model import VERSION, check_version
from executor.job.parts import LogSettings
from isolators.base.units import Duration
from isolators.contract import Settings
from isolators.filesystem import FilesystemSettings
from isolators.gpu.settings import GpuSettings
from isolators.resources import ResourceSettings
from isolators.security import SecuritySettings, check_capabilities

CONFIG_FOLDER = "/etc/gpuexec"
STATE_FOLDER = "/var/lib/gpuexec"


class RuntimeSettings(Settings, frozen=True):
    """The [runtime] table: which programs make containers."""

    program: str | None = None
    init: str | None = None
    backend: Literal["oci", "docker"] = "oci"
    docker_socket: str = "/run/docker.sock"
    docker_timeout: Duration = Duration(60)

    def __post_init__(self) -> None:
        if not self.docker_socket.startswith("/") or not 0.1 <= self.docker_timeout <= 86400:
            raise ValueError("docker_socket must be an absolute path, and docker_timeout from 100ms to 24h")


class IdRange:
    """A user or group id, or a range of them such as `1000-59999`."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last

    @classmethod
    def parse(cls, value: object) -> "IdRange":
        if not (match := re.fullmatch(r"([0-9]{1,10})(?: *- *([0-9]{1,10}))?", str(value).strip())):
            raise ValueError(f"{value!r} is not an id; write a number, or a range like 1000-59999")
        return cls(int(match[1]), int(match[2] or match[1]))

    def __contains__(self, number: int) -> bool:
        return self.first <= number <= self.last

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"


class PolicySettings(Settings, frozen=True):
    """The [policy] table: what a job that comes through Mesos may ask for."""

    host_paths: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    users: tuple[IdRange, ...] | None = None
    groups: tuple[IdRange, ...] | None = None
    registries: tuple[str, ...] = ("*",)
    host_credentials: tuple[str, ...] = ()
    require_image: bool = False

    def __post_init__(self) -> None:
        check_capabilities(self.capabilities)
        if not all(path.startswith("/") for path in (*self.host_paths, *self.devices)):
            raise ValueError("host_paths and devices must be absolute")


class AnnouncerSettings(Settings, frozen=True):
    """The [announcer] table: the ZooKeeper where tasks announce their addresses."""

    ensemble: str | None = None
    root: str = "/aurora"
    allow_custom_path: bool = False
    hostname: str | None = None
    auth_file: str | None = None
    timeout: Duration = Duration(30)
    session_timeout: Duration = Duration(10)


class Config(Settings, frozen=True):
    """The operator's settings for every task on this host. docs/reference.md explains each key."""

    version: int = VERSION
    runtime: RuntimeSettings = RuntimeSettings()
    gpu: GpuSettings = GpuSettings()
    resources: ResourceSettings = ResourceSettings()
    images: ImageSettings = ImageSettings()
    filesystem: FilesystemSettings = FilesystemSettings()
    security: SecuritySettings = SecuritySettings()
    policy: PolicySettings = PolicySettings()
    logs: LogSettings = LogSettings()
    history: int = 100
    announcer: AnnouncerSettings = AnnouncerSettings()
    submit: SubmitSettings = SubmitSettings()
    wrapper: WrapperSettings = WrapperSettings()
    isolators: dict[str, dict[str, Any]] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        check_version(self.version)


def config_path(flag: str | None = None) -> str | None:
    if chosen := flag or os.environ.get("GPUEXEC_CONFIG"):
        return chosen
    default = f"{CONFIG_FOLDER}/config.toml"
    try:
        # One that cannot be reached is an error when it is read, and never taken for absent.
        with suppress(PermissionError):
            os.lstat(default)
    except OSError:
        return None
    return default


def config_document(path: str) -> dict[str, Any]:
    return documents.parse(documents.read_bytes(path), documents.syntax_of(path) or "toml", path)


def load_config(flag: str | None = None) -> Config:
    if (path := config_path(flag)) is None:
        return Config()
    return documents.convert(config_document(path), Config, path)


def state_folder() -> str:
    if chosen := os.environ.get("GPUEXEC_STATE_DIR"):
        return os.path.abspath(chosen)
    if os.geteuid() == 0:
        return STATE_FOLDER
    # A cluster's hosts share a home folder, and each would take the others' tasks for crashed ones.
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(home, "gpuexec", os.uname().nodename)
