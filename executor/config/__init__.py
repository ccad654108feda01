"""The operator's config, and where state is kept."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from executor import documents
from executor.config.images import ImageSettings
from executor.config.queue import QueueSettings
from executor.config.submit import SubmitSettings
from executor.config.wrapper import WrapperSettings
from executor.job.keys.program import VERSION, check_version
from executor.job.keys.supervision import LogSettings
from isolators.base.units import Duration, Size
from isolators.contract import Settings
from isolators.errors import EXIT_USAGE, Invalid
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
    """The [policy] table: what a job that comes through Mesos, or through a team's scheduler, may ask for."""

    host_paths: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    users: tuple[IdRange, ...] | None = None
    groups: tuple[IdRange, ...] | None = None
    registries: tuple[str, ...] = ("*",)
    host_credentials: tuple[str, ...] = ()
    require_image: bool = False
    volumes: tuple[str, ...] = ()
    host_ipc: bool = False
    unconfined: bool = False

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
    history_output: Size | None = None
    announcer: AnnouncerSettings = AnnouncerSettings()
    submit: SubmitSettings = SubmitSettings()
    queue: QueueSettings = QueueSettings()
    wrapper: WrapperSettings = WrapperSettings()
    isolators: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    roles: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """The tables of each Mesos role. This is empty once loaded: `load_config` applies one role's, and drops
    the rest."""

    def __post_init__(self) -> None:
        check_version(self.version)


ConfigFlags = str | Sequence[str] | None
"""The files and folders that --config has named."""


def chosen_configs(flags: ConfigFlags = None) -> list[str]:
    """Returns the files and folders to read in place of the usual folder: those of --config, or else
    GPUEXEC_CONFIG."""
    named = [flags] if isinstance(flags, str) else flags or ()
    if paths := [path for path in named if path]:
        return paths
    variable = os.environ.get("GPUEXEC_CONFIG")
    return [variable] if variable else []


def _is_there(path: str) -> bool:
    try:
        # A path that cannot be reached is never taken for absent. It is an error when it is read.
        with suppress(PermissionError):
            os.lstat(path)
    except OSError:
        return False
    return True


def _files_in(folder: str) -> list[str]:
    """Lists a folder's config files in order. Hidden files and other endings are passed over, since editors
    and package managers leave those."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        problem = f"cannot read {folder}: {error.strerror}"
        raise Invalid(problem, "Check the path and its mode.", EXIT_USAGE) from error
    return [os.path.join(folder, name) for name in names if documents.syntax_of(name) and name[0] != "."]


def _main_file(folder: str) -> list[str]:
    """Finds the folder's config.toml, or the same in another format. Two are refused, since either may be
    stale."""
    paths = [os.path.join(folder, f"config.{ending}") for ending in ("toml", "yaml", "yml", "json")]
    if len(found := list(filter(os.path.lexists, paths))) > 1:
        remedy = f"Keep one, and remove the rest or move them into {os.path.join(folder, 'config.d')}."
        raise Invalid(f"there is more than one main config file: {', '.join(found)}", remedy, EXIT_USAGE)
    return found or list(filter(_is_there, paths[:1]))


def _files_of_host(folder: str) -> list[str]:
    rest = os.path.join(folder, "config.d")
    return _main_file(folder) + (_files_in(rest) if _is_there(rest) else [])


def config_files(flags: ConfigFlags = None) -> list[str]:
    """Returns the config files in force, each to be laid over those before it."""
    if not (chosen := chosen_configs(flags)):
        return _files_of_host(CONFIG_FOLDER)
    files = []
    for path in chosen:
        is_like_a_hosts = _is_there(f"{path}/config.toml") or _is_there(f"{path}/config.d")
        files += (_files_of_host if is_like_a_hosts else _files_in)(path) if os.path.isdir(path) else [path]
    return files


def config_documents(flags: ConfigFlags = None) -> list[tuple[str, dict[str, Any]]]:
    return [
        (path, documents.parse(documents.read_bytes(path), documents.syntax_of(path) or "toml", path))
        for path in config_files(flags)
    ]


def load_config(flags: ConfigFlags = None, role: str | None = None) -> Config:
    """Returns the settings in force for a task of that Mesos role, or with no role for the host itself."""
    if not (files := config_documents(flags)):
        return Config()
    if len(files) == 1 and "roles" not in files[0][1] and "..." not in str(files[0][1]):
        return documents.convert(files[0][1], Config, files[0][0])
    from executor.config.layers import Stack

    return Stack(Config, files).resolve(role)


def load_every_role(flags: ConfigFlags = None) -> dict[str | None, Config]:
    """Returns the config of each role, so that a check finds a role's fault before its first task does. The
    key None is the host itself."""
    from executor.config.layers import Stack

    stack = Stack(Config, config_documents(flags))
    return {role: stack.resolve(role) for role in (None, *stack.roles)}


def state_folder() -> str:
    if chosen := os.environ.get("GPUEXEC_STATE_DIR"):
        return os.path.abspath(chosen)
    if os.geteuid() == 0:
        return STATE_FOLDER
    return usual_state_folder(os.path.expanduser("~"), os.environ.get("XDG_STATE_HOME"))


def usual_state_folder(home: str, state_home: str | None = None) -> str:
    """Returns the state folder of a user other than root who has not named one."""
    # The host's name is in the path because a cluster's hosts share a home folder. Each would otherwise take
    # the others' tasks for crashed ones.
    return os.path.join(state_home or f"{home}/.local/state", "gpuexec", os.uname().nodename)
