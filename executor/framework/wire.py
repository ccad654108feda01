"""The scheduler's side of the Mesos v1 API, as far as gpuexec uses it."""

from typing import Any

from executor.mesos.wire import Error, Id, Label, TaskStatus, Wire


class Address(Wire):
    port: int
    hostname: str = ""
    ip: str = ""

    def endpoint(self, by_name: bool) -> str:
        """A certificate is for a name; otherwise the address is surer, since names need not resolve."""
        host = (self.hostname or self.ip) if by_name else (self.ip or self.hostname)
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


class MasterInfo(Wire):
    address: Address


class Url(Wire):
    address: Address


class Offer(Wire):
    id: Id
    agent_id: Id
    hostname: str
    url: Url
    # These go back to the master as they came, with their roles and reservations.
    resources: tuple[dict[str, Any], ...] = ()
    attributes: tuple[dict[str, Any], ...] = ()


class Offers(Wire):
    offers: tuple[Offer, ...] = ()


class FrameworkSubscribed(Wire):
    framework_id: Id
    heartbeat_interval_seconds: float = 15.0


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


class AgentInfo(Wire):
    hostname: str = ""
    attributes: tuple[dict[str, Any], ...] = ()


class ListedAgent(Wire):
    agent_info: AgentInfo
    total_resources: tuple[dict[str, Any], ...] = ()


class Agents(Wire):
    agents: tuple[ListedAgent, ...] = ()
    recovered_agents: tuple[AgentInfo, ...] = ()
    """Known from before a failover, and not back yet."""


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


class FileList(Wire):
    file_infos: tuple[FileInfo, ...] = ()


class ListFilesResponse(Wire):
    list_files: FileList


class PastStatus(Wire):
    state: str
    timestamp: float = 0
    healthy: bool | None = None
    labels: tuple[Label, ...] = ()


class ListedTask(Wire):
    id: str
    state: str
    statuses: tuple[PastStatus, ...] = ()


class TaskList(Wire):
    """From /master/tasks, which unlike GET_TASKS can leave out other frameworks'."""

    tasks: tuple[ListedTask, ...] = ()


class FullTask(Wire):
    statuses: tuple[TaskStatus, ...] = ()


class FullTasks(Wire):
    tasks: tuple[FullTask, ...] = ()
    completed_tasks: tuple[FullTask, ...] = ()


class TasksAnswer(Wire):
    """To GET_TASKS, whose statuses have their reasons."""

    get_tasks: FullTasks
