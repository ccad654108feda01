"""The scheduler's side of the Mesos v1 API, as far as gpuexec uses it."""

from typing import Any

from msgspec import field

from executor.mesos.wire import Error, Id, Label, Labels, TaskStatus, Wire


class Address(Wire):
    port: int
    hostname: str = ""
    ip: str = ""

    def endpoint(self, by_name: bool) -> str:
        """Returns HOST:PORT, with the hostname if `by_name` and else with the IP address.

        A TLS certificate is for a name. Without TLS the address is surer, since a name need not resolve."""
        host = (self.hostname or self.ip) if by_name else (self.ip or self.hostname)
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


class MasterInfo(Wire):
    address: Address
    id: str = ""


class Url(Wire):
    address: Address


class Nanoseconds(Wire):
    nanoseconds: int = 0


class Unavailability(Wire):
    """The maintenance that the operator has scheduled for an agent. With no duration it has no end."""

    start: Nanoseconds
    duration: Nanoseconds | None = None


class Offer(Wire):
    id: Id
    agent_id: Id
    hostname: str
    url: Url
    # These go back to the master as they came, with their roles and reservations.
    resources: tuple[dict[str, Any], ...] = ()
    attributes: tuple[dict[str, Any], ...] = ()
    unavailability: Unavailability | None = None


class Offers(Wire):
    offers: tuple[Offer, ...] = ()


class FrameworkSubscribed(Wire):
    framework_id: Id
    heartbeat_interval_seconds: float = 15.0
    master_info: MasterInfo | None = None


class Update(Wire):
    status: TaskStatus


class Rescind(Wire):
    offer_id: Id


class Loss(Wire):
    agent_id: Id | None = None
    executor_id: Id | None = None


class SchedulerEvent(Wire):
    type: str = "UNKNOWN"
    subscribed: FrameworkSubscribed | None = None
    offers: Offers | None = None
    rescind: Rescind | None = None
    update: Update | None = None
    failure: Loss | None = None
    error: Error | None = None


def _no_id() -> Id:
    return Id("")


class AgentInfo(Wire):
    id: Id = field(default_factory=_no_id)
    hostname: str = ""
    attributes: tuple[dict[str, Any], ...] = ()


class OwnAgent(Wire):
    agent_info: AgentInfo


class AgentAnswer(Wire):
    get_agent: OwnAgent


class DrainInfo(Wire):
    state: str = "DRAINING"


class ListedAgent(Wire):
    agent_info: AgentInfo
    pid: str = ""
    active: bool = True
    deactivated: bool = False
    drain_info: DrainInfo | None = None
    allocated_resources: tuple[dict[str, Any], ...] = ()
    total_resources: tuple[dict[str, Any], ...] = ()


class Agents(Wire):
    agents: tuple[ListedAgent, ...] = ()
    recovered_agents: tuple[AgentInfo, ...] = ()
    """The agents that the master knows from before a failover, and that have not come back yet."""


class AgentsResponse(Wire):
    get_agents: Agents


class FileChunk(Wire):
    size: int = 0
    data: bytes = b""


class ReadFileResponse(Wire):
    read_file: FileChunk


class FileInfo(Wire):
    path: str
    mode: int = 0
    nlink: int = 0
    size: int = 0
    mtime: Nanoseconds = field(default_factory=Nanoseconds)


class FileList(Wire):
    file_infos: tuple[FileInfo, ...] = ()


class ListFilesResponse(Wire):
    list_files: FileList


class PastStatus(Wire):
    state: str
    labels: tuple[Label, ...] = ()


class ListedTask(Wire):
    id: str
    state: str
    slave_id: str = ""
    labels: tuple[Label, ...] = ()
    statuses: tuple[PastStatus, ...] = ()


class TaskList(Wire):
    """The answer of /master/tasks, which unlike GET_TASKS can leave out other frameworks' tasks."""

    tasks: tuple[ListedTask, ...] = ()


class FullTask(Wire):
    task_id: Id = field(default_factory=_no_id)
    framework_id: Id = field(default_factory=_no_id)
    agent_id: Id = field(default_factory=_no_id)
    name: str = ""
    state: str = ""
    user: str | None = None
    labels: Labels | None = None
    resources: tuple[dict[str, Any], ...] = ()
    statuses: tuple[TaskStatus, ...] = ()


class FullTasks(Wire):
    tasks: tuple[FullTask, ...] = ()


class ListedFrameworkInfo(Wire):
    id: Id = field(default_factory=_no_id)
    name: str = ""
    user: str | None = None
    principal: str | None = None
    labels: Labels | None = None


class ListedFramework(Wire):
    framework_info: ListedFrameworkInfo
    registered_time: Nanoseconds | None = None


class Frameworks(Wire):
    frameworks: tuple[ListedFramework, ...] = ()


class FrameworksAnswer(Wire):
    get_frameworks: Frameworks


class ClusterState(Wire):
    get_agents: Agents = field(default_factory=Agents)
    get_frameworks: Frameworks = field(default_factory=Frameworks)
    get_tasks: FullTasks = field(default_factory=FullTasks)


class StateAnswer(Wire):
    get_state: ClusterState
