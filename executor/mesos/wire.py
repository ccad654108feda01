"""The messages of the Mesos v1 API, as far as gpuexec uses them. Other fields are ignored."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

TERMINAL_STATES = frozenset(
    f"TASK_{name}"
    for name in ("FINISHED", "FAILED", "KILLED", "ERROR", "LOST", "DROPPED", "GONE", "GONE_BY_OPERATOR")
)


class Wire(Struct, omit_defaults=True, kw_only=True):
    pass


class Id(Wire):
    value: str


class Scalar(Wire):
    # Protobuf's JSON writes infinity as text.
    value: float | str


class Range(Wire):
    begin: int
    end: int


class Ranges(Wire):
    range: tuple[Range, ...] = ()


class Nanoseconds(Wire):
    nanoseconds: int


class KillPolicy(Wire):
    grace_period: Nanoseconds | None = None


def grace_of(policy: KillPolicy | None) -> float | None:
    return max(policy.grace_period.nanoseconds, 0) / 1e9 if policy and policy.grace_period else None


class Named(Wire):
    name: str


class MesosImage(Wire):
    docker: Named | None = None


class MesosVolume(Wire):
    container_path: str
    mode: str = "RW"
    host_path: str | None = None
    image: MesosImage | None = None
    source: "VolumeSource | None" = None

    @property
    def path_on_host(self) -> str | None:
        return self.source.host_path.path if self.source and self.source.host_path else self.host_path

    @property
    def is_taskfs(self) -> bool:
        return self.container_path == "taskfs"


class HostPath(Wire):
    path: str


class VolumeSource(Wire):
    host_path: HostPath | None = None


class Disk(Wire):
    volume: MesosVolume | None = None
    """The persistent volume on this disk, if there is one. The agent mounts it in the sandbox."""


class Resource(Wire):
    name: str
    ranges: Ranges | None = None
    scalar: Scalar | None = None


class Allocated(Wire):
    role: str | None = None


class HeldResource(Resource):
    """A resource as its executor is told of it."""

    disk: Disk | None = None
    allocation_info: Allocated | None = None


def total(resources: Iterable[Resource], name: str) -> float:
    return sum(float(r.scalar.value) for r in resources if r.name == name and r.scalar)


class MesosInfo(Wire):
    image: MesosImage | None = None


class DockerInfo(Wire):
    image: str


class MesosRlimit(Wire):
    type: str
    soft: int | None = None
    hard: int | None = None


class RlimitInfo(Wire):
    rlimits: tuple[MesosRlimit, ...] = ()


class CapabilityInfo(Wire):
    capabilities: tuple[str, ...] = ()


class LinuxInfo(Wire):
    effective_capabilities: CapabilityInfo | None = None


class ContainerInfo(Wire):
    volumes: tuple[MesosVolume, ...] = ()
    mesos: MesosInfo | None = None
    docker: DockerInfo | None = None
    rlimit_info: RlimitInfo | None = None
    linux_info: LinuxInfo | None = None


class SecretValue(Wire):
    data: bytes


class Secret(Wire):
    value: SecretValue | None = None


class Variable(Wire):
    name: str
    value: str = ""
    secret: Secret | None = None


class Environment(Wire):
    variables: tuple[Variable, ...] = ()


class CommandInfo(Wire):
    shell: bool = True
    value: str | None = None
    arguments: tuple[str, ...] = ()
    environment: Environment | None = None
    user: str | None = None
    command: "CommandInfo | None" = None
    """The real command, where this object is the wrapper that a CheckInfo puts around it."""


class CheckTarget(Wire):
    port: int
    path: str = ""
    scheme: str = "http"


class Check(Wire):
    """A HealthCheck or a CheckInfo."""

    type: str = "UNKNOWN"
    command: CommandInfo | None = None
    http: CheckTarget | None = None
    tcp: CheckTarget | None = None
    delay_seconds: float = 15
    interval_seconds: float = 10
    timeout_seconds: float = 20
    grace_period_seconds: float = 10
    consecutive_failures: int = 3


class Port(Wire):
    number: int
    name: str = ""


class Ports(Wire):
    ports: tuple[Port, ...] = ()


class Discovery(Wire):
    ports: Ports | None = None


class ExecutorInfo(Wire):
    """How a framework asks an agent to start an executor."""

    resources: tuple[HeldResource, ...] = ()
    command: CommandInfo | None = None
    container: ContainerInfo | None = None

    @property
    def variables(self) -> tuple[Variable, ...]:
        return self.command.environment.variables if self.command and self.command.environment else ()

    @property
    def volumes(self) -> tuple[MesosVolume, ...]:
        return self.container.volumes if self.container else ()


class TaskInfo(Wire):
    """A task, as a framework launches it."""

    task_id: Id
    name: str = ""
    resources: tuple[HeldResource, ...] = ()
    limits: dict[str, Scalar] = {}
    command: CommandInfo | None = None
    container: ContainerInfo | None = None
    health_check: Check | None = None
    check: Check | None = None
    discovery: Discovery | None = None
    max_completion_time: Nanoseconds | None = None
    data: bytes = b""
    kill_policy: KillPolicy | None = None
    labels: "Labels | None" = None

    @property
    def role(self) -> str | None:
        """The role that the task's resources were offered to. The master refuses a launch that mixes two."""
        return next((r.allocation_info.role for r in self.resources if r.allocation_info), None)


class Label(Wire):
    key: str
    value: str = ""


class Labels(Wire):
    labels: tuple[Label, ...] = ()

    @classmethod
    def of(cls, values: Mapping[str, object]) -> "Labels":
        return cls(
            labels=tuple(Label(key=f"gpuexec.{key}", value=str(value)) for key, value in values.items())
        )


class TaskStatus(Wire):
    """One status update: the state that a task has reached, and why."""

    task_id: Id
    state: str
    source: str | None = None
    uuid: bytes | None = None
    timestamp: float | None = None
    message: str | None = None
    reason: str | None = None
    agent_id: Id | None = None
    executor_id: Id | None = None
    labels: Labels | None = None
    healthy: bool | None = None
    check_status: dict[str, Any] | None = None

    def label(self, name: str) -> str | None:
        labels = self.labels.labels if self.labels else ()
        return next((label.value for label in labels if label.key == f"gpuexec.{name}"), None)


class Capability(Wire):
    type: str = ""


class FrameworkInfo(Wire):
    name: str = ""
    user: str = ""
    labels: Labels | None = None
    capabilities: tuple[Capability, ...] = ()


class OwnAgent(Wire):
    resources: tuple[Resource, ...] = ()


class Subscribed(Wire):
    agent_info: OwnAgent = msgspec.field(default_factory=OwnAgent)
    executor_info: ExecutorInfo = msgspec.field(default_factory=ExecutorInfo)
    framework_info: FrameworkInfo = msgspec.field(default_factory=FrameworkInfo)


class Launch(Wire):
    task: Raw
    """The TaskInfo, left encoded because a resubscription must give it back whole."""


class TaskGroup(Wire):
    tasks: tuple[Raw, ...] = ()


class LaunchGroup(Wire):
    task_group: TaskGroup


class Kill(Wire):
    task_id: Id
    kill_policy: KillPolicy | None = None


class Acknowledged(Wire):
    task_id: Id
    uuid: bytes


class Error(Wire):
    message: str = ""


class ExecutorEvent(Wire):
    type: str = "UNKNOWN"
    subscribed: Subscribed | None = None
    launch: Launch | None = None
    launch_group: LaunchGroup | None = None
    kill: Kill | None = None
    acknowledged: Acknowledged | None = None
    error: Error | None = None
