"""The scheduler's side of the Mesos v1 API, as far as gpuexec uses it."""

from typing import Any

from executor.mesos.wire import Error, Id, TaskStatus, Wire


class Address(Wire):
    port: int
    hostname: str = ""
    ip: str = ""


class Url(Wire):
    address: Address
    scheme: str = "http"


class Offer(Wire):
    id: Id
    agent_id: Id
    hostname: str
    url: Url
    # These go back to the master as they came, with their roles and reservations.
    resources: tuple[dict[str, Any], ...] = ()


class Offers(Wire):
    offers: tuple[Offer, ...] = ()


class Subscribed(Wire):
    framework_id: Id
    heartbeat_interval_seconds: float = 15.0


class Update(Wire):
    status: TaskStatus


class SchedulerEvent(Wire):
    type: str = "UNKNOWN"
    subscribed: Subscribed | None = None
    offers: Offers | None = None
    update: Update | None = None
    error: Error | None = None


class Agent(Wire):
    total_resources: tuple[dict[str, Any], ...] = ()


class Agents(Wire):
    agents: tuple[Agent, ...] = ()


class AgentsResponse(Wire):
    get_agents: Agents


class FileChunk(Wire):
    data: bytes = b""


class ReadFileResponse(Wire):
    read_file: FileChunk
