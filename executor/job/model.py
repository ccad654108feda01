"""A job: what to run. Files, flags and TaskInfo.data all become one."""

import math
import re
import signal
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from executor.job.parts import (
    MAX_INSTANCES,
    Announce,
    CarriedFile,
    Code,
    Command,
    HealthCheck,
    LifecycleCall,
    LogSettings,
    ProcessSpec,
    PullPolicy,
    RegistryAuth,
    predecessors,
    restart_limit,
    signal_named,
    split_constraint,
    split_warning,
)
from executor.job.sweeps import Params, check_params, size_of
from isolators.base.units import Duration, Size
from isolators.base.volumes import Tmpfs, Volume, split_device
from isolators.contract import Settings
from isolators.errors import EXIT_USAGE, Invalid
from isolators.filesystem import Network, network_of
from isolators.gpu.request import GpuRequest
from isolators.gpu.requirements import Needs
from isolators.resources import ResourceRequest, ResourceSettings, RlimitValue, check_rlimit_names
from isolators.security import SecuritySettings, check_capabilities

VERSION = 1
_LEAST_MEMORY = Size(6 << 20)
_LEAST_CPUS, _MOST_CPUS = 0.01, 100_000
# The kernel's limit on one argument or variable.
_MAX_TEXT = (128 << 10) - 1


def check_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(f"version {version} is unknown to this gpuexec, which reads version {VERSION}")


def names_squashfs(reference: str) -> bool:
    """A registry's tag may end like such a file too."""
    is_path = reference.startswith(("/", ".")) or ":" not in reference
    return is_path and reference.lower().endswith((".sqsh", ".sif", ".sqfs", ".squashfs"))


def is_local_image(reference: str) -> bool:
    return reference.startswith(("/", ".")) or reference.lower().endswith(".tar") or names_squashfs(reference)


def argv_of(command: Command) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Struct):
        value = [getattr(value, name) for name in value.__struct_fields__]
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str | Volume | Tmpfs):
        yield str(value)


def _check_text(text: str, key: str) -> None:
    """The text is not shown, because it may be a secret."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"`{key}` is not UTF-8 text") from error
    if "\0" in text:
        raise ValueError(f"`{key}` holds a NUL character")
    if size > _MAX_TEXT:
        raise ValueError(f"an entry of `{key}` is longer than the kernel's limit of 128 KiB")


class Job(Settings, frozen=True, omit_defaults=True):
    """What to run, in which image and with which resources. docs/reference.md explains each key."""

    version: int = VERSION
    name: str | None = None
    image: str | None = None
    pull: PullPolicy | None = None
    registry_auth: RegistryAuth | None = None
    command: Command | None = None
    entrypoint: Command | None = None
    env: dict[str, str] = {}  # noqa: RUF012
    user: str | None = None
    workdir: str | None = None
    volumes: tuple[Volume, ...] = ()
    tmpfs: tuple[Tmpfs, ...] = ()
    devices: tuple[str, ...] = ()
    read_only: bool = False
    network: Network = "host"
    publish: tuple[str, ...] = ()
    hostname: str | None = None
    extra_hosts: tuple[str, ...] = ()
    dns: tuple[str, ...] = ()
    dns_search: tuple[str, ...] = ()
    dns_options: tuple[str, ...] = ()
    ipc: Literal["private", "host"] = "private"
    groups: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    drop_capabilities: tuple[str, ...] = ()
    seccomp: Literal["default", "unconfined"] | None = None
    no_new_privileges: bool | None = None
    gpus: GpuRequest = GpuRequest()
    cpus: float | None = None
    memory: Size | None = None
    cpu_shares: int | None = None
    swap: Size | None = None
    pids: int | None = None
    shm_size: Size | None = None
    disk: Size | None = None
    rlimits: dict[str, RlimitValue] = {}  # noqa: RUF012
    near_gpus: bool = False
    cpuset_cpus: str | None = None
    cpuset_mems: str | None = None
    requires: Needs = Needs()
    imex_channels: tuple[int, ...] = ()
    inherit: bool = False
    kill_grace: Duration | None = None
    stop_signal: str | None = None
    stop_all: bool = False
    restart: str = "no"
    deadline: Duration | None = None
    warn_signal: str | None = None
    processes: tuple[ProcessSpec, ...] = ()
    order: tuple[tuple[str, ...], ...] = ()
    max_failures: int = 1
    max_concurrency: int = 0
    finalization_wait: Duration = Duration(30)
    ports: tuple[str, ...] = ()
    logs: LogSettings | None = None
    health_check: HealthCheck | None = None
    lifecycle: tuple[LifecycleCall, ...] = ()
    announce: Announce | None = None
    secrets: dict[str, str] = {}  # noqa: RUF012
    files: tuple[str | CarriedFile, ...] = ()
    code: str | Code | None = None
    resume: str | None = None
    resume_key: str | None = None
    params: Params = ()
    instance: int = 0
    instances: int = 1
    gang: bool = False
    retries: int = 0
    constraints: tuple[str, ...] = ()
    placement: Literal["pack", "spread"] = "pack"

    def __post_init__(self) -> None:
        check_version(self.version)
        self._check_plan()
        self._check_placement()
        self._check_project()
        self._check_network()
        check_capabilities((*self.capabilities, *self.drop_capabilities))
        check_rlimit_names(self.rlimits)
        for key, value in zip(self.__struct_fields__, astuple(self), strict=True):
            for text in _texts(value) if value else ():
                _check_text(text, key)
        if self.warn_signal is not None:
            split_warning(self.warn_signal)
        if self.image is not None and not self.image.strip():
            raise ValueError("`image` is empty")
        if isinstance(self.command, str) and not self.command.strip():
            raise ValueError("`command` is empty")
        if any(not name or "=" in name for name in (*self.env, *self.secrets)):
            raise ValueError("a name in `env` or `secrets` is empty or holds `=`")
        if not all(source.startswith(("env:", "file:", "text:")) for source in self.secrets.values()):
            raise ValueError("each of `secrets` must be env:NAME, file:PATH or text:VALUE")
        if self.workdir is not None and not self.workdir.startswith("/"):
            raise ValueError(f"`workdir` must be an absolute path, not {self.workdir!r}")
        # As in Docker, zero means no limit.
        if self.cpus and not (math.isfinite(self.cpus) and _LEAST_CPUS <= self.cpus <= _MOST_CPUS):
            raise ValueError(f"`cpus` must be from {_LEAST_CPUS} to {_MOST_CPUS}, not {self.cpus}")
        if self.memory and self.memory < _LEAST_MEMORY:
            raise ValueError(f"`memory` is {self.memory}, under {_LEAST_MEMORY}; give a unit, as in 512m")
        if not 2 <= (self.cpu_shares or 2) <= 262144 or not 0 <= (self.pids or 0) <= 1 << 22:
            raise ValueError("`cpu_shares` must be from 2 to 262144, and `pids` from 0 to 4194304")
        for entry in self.devices:
            split_device(entry)
        for numbers in filter(None, (self.cpuset_cpus, self.cpuset_mems)):
            if not re.fullmatch(r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*", numbers):
                raise ValueError(f"{numbers[:80]!r} is not a cpuset; write one like 0-3,8")
        if self.stop_signal is not None:
            signal_named(self.stop_signal)

    def __repr__(self) -> str:
        """Frameworks log their jobs, and this one may hold secrets."""
        return f"Job(name={self.name!r}, image={self.image!r}, command={self.command!r}, ...)"

    def _check_plan(self) -> None:
        predecessors(self.processes, self.order)
        if self.processes and (self.command or self.entrypoint):
            raise ValueError("a job has either a command or `processes`")
        if restart_limit(self.restart) != (1, False) and self.processes:
            raise ValueError("`restart` is for a single command; a process has `max_failures` and `daemon`")
        if self.processes and all(process.ephemeral or process.final for process in self.processes):
            raise ValueError("every process is ephemeral or final, so the task would end at once")
        if min(self.max_failures, self.max_concurrency) < 0:
            raise ValueError("`max_failures` and `max_concurrency` cannot be negative")
        if len(self.ports) > 100 or not all(
            re.fullmatch(r"[A-Za-z][\w-]{0,62}", name) for name in self.ports
        ):
            raise ValueError("`ports` takes up to 100 names, such as http")

    def _check_placement(self) -> None:
        if not 1 <= self.instances <= MAX_INSTANCES or min(self.retries, self.instance) < 0:
            raise ValueError(
                f"`instances` must be from 1 to {MAX_INSTANCES}, and `retries` and `instance` not negative"
            )
        if self.gang and (network := self.network_under("host")) != "host":
            raise ValueError(
                f"a gang's members must reach each other on any port, so `network` cannot be {network}"
                + ", as `publish` makes it" * (network != self.network)
            )
        for text in self.constraints:
            split_constraint(text)

    def _check_project(self) -> None:
        check_params(self.params)
        if self.gang and size_of(self.params) > 1:
            raise ValueError("a gang is one run, so each of its `params` can have only one value")
        if "" in (self.code, self.resume):
            raise ValueError("`code` or `resume` is empty")
        if self.resume_key is not None and not re.fullmatch(r"\w[\w.-]{0,127}", self.resume_key):
            raise ValueError("`resume_key` names a folder, so it takes only letters, digits, _, - and .")

    @property
    def project(self) -> Code | None:
        return Code(source=self.code) if isinstance(self.code, str) else self.code

    def _check_network(self) -> None:
        if self.publish:
            from executor.job import publishing

            publishing.parse(self.publish)
            if self.network == "none":
                raise ValueError("a task whose `network` is none can publish no port")
        if self.has_own_names:
            from executor.job import naming

            naming.check(self.hostname, self.extra_hosts, self.dns, self.dns_search, self.dns_options)

    @property
    def has_own_names(self) -> bool:
        return self.hostname is not None or any(
            (self.extra_hosts, self.dns, self.dns_search, self.dns_options)
        )

    def network_under(self, operators: Network) -> Network:
        """The one that its task gets."""
        if self.publish:
            from executor.job import publishing

            if publishing.needs_own_network(self.publish):
                return network_of(self.network, operators, "private")
        return network_of(self.network, operators)

    def security(self, defaults: SecuritySettings) -> SecuritySettings:
        own = {"seccomp": self.seccomp, "no_new_privileges": self.no_new_privileges}
        return replace(defaults, **{key: value for key, value in own.items() if value is not None})

    def warning(self) -> tuple[signal.Signals, float] | None:
        """The `warn_signal`, and how long after the start it is due. Raises if it does not fit the deadline,
        which is not checked with the other keys because a TaskInfo may bring the deadline later."""
        if self.warn_signal is None:
            return None
        number, notice = split_warning(self.warn_signal)
        if not self.deadline:
            remedy = "Give the job a `deadline`, or its TaskInfo a max_completion_time."
            raise Invalid("`warn_signal` has no deadline to warn of", remedy, EXIT_USAGE)
        if notice >= self.deadline:
            problem = f"`warn_signal` is due {notice} before the deadline, and that is only {self.deadline}"
            raise Invalid(problem, "Give less notice, or the task more time.", EXIT_USAGE)
        return number, self.deadline - notice

    def resources(self, defaults: ResourceSettings) -> ResourceRequest:
        def own_or_default(key: str) -> Any:
            return getattr(defaults if getattr(self, key) is None else self, key)

        return ResourceRequest(
            cpus=self.cpus,
            cpu_shares=self.cpu_shares,
            memory=self.memory,
            cpuset_cpus=self.cpuset_cpus,
            cpuset_mems=self.cpuset_mems,
            rlimits=defaults.rlimits | self.rlimits,
            own_rlimits=tuple(self.rlimits),
            near_gpus=bool(self.gpus) and (self.near_gpus or defaults.near_gpus),
            **{key: own_or_default(key) for key in ("swap", "pids", "shm_size", "disk")},
        )
