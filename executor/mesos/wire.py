"""The messages of the Mesos v1 API, as far as gpuexec uses them. Other fields are ignored."""

from collections.abc import Iterable, Mapping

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


class Resource(Wire):
    name: str
    scalar: Scalar | None = None


def total(resources: Iterable[Resource], name: str) -> float:
    return sum(float(r.scalar.value) for r in resources if r.name == name and r.scalar)


class Nanoseconds(Wire):
    nanoseconds: int


class KillPolicy(Wire):
    grace_period: Nanoseconds | None = None


def grace_of(policy: KillPolicy | None) -> float | None:
    return max(policy.grace_period.nanoseconds, 0) / 1e9 if policy and policy.grace_period else None


class Volume(Wire):
    container_path: str


class ContainerInfo(Wire):
    volumes: tuple[Volume, ...] = ()


class ExecutorInfo(Wire):
    resources: tuple[Resource, ...] = ()
    container: ContainerInfo | None = None


class TaskInfo(Wire):
    task_id: Id
    name: str = ""
    resources: tuple[Resource, ...] = ()
    limits: dict[str, Scalar] = {}
    data: bytes = b""
    kill_policy: KillPolicy | None = None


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
    task_id: Id
    state: str
    source: str | None = None
    uuid: bytes | None = None
    timestamp: float | None = None
    message: str | None = None
    reason: str | None = None
    agent_id: Id | None = None
    labels: Labels | None = None

    def label(self, name: str) -> str | None:
        labels = self.labels.labels if self.labels else ()
        return next((label.value for label in labels if label.key == f"gpuexec.{name}"), None)


class Capability(Wire):
    type: str = ""


class FrameworkInfo(Wire):
    capabilities: tuple[Capability, ...] = ()


class Subscribed(Wire):
    executor_info: ExecutorInfo = msgspec.field(default_factory=ExecutorInfo)
    framework_info: FrameworkInfo = msgspec.field(default_factory=FrameworkInfo)


class Launch(Wire):
    task: Raw
    """Kept whole, because a resubscription must give it back."""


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
