"""Follows a cluster for its page. A master forgets an agent that it has lost, so this remembers them."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.wire import AgentInfo, AgentsResponse
from executor.scheduler.pools.mesos.cluster_view import AgentView, read_cluster
from executor.scheduler.store.records import Destination
from isolators.errors import Failure

# By default a new master gives its agents this long to register again.
_RETURN_SECONDS = 600
_REMEMBERED_SECONDS = 86400
_ASK_FOR_METRICS = {"type": "GET_METRICS", "get_metrics": {"timeout": {"nanoseconds": 2 * 10**9}}}


class _Leader(Struct):
    start_time: float = 0
    elected_time: float = 0


class _LeaderAnswer(Struct):
    get_master: _Leader


class _Metric(Struct):
    name: str
    value: float = 0


class _Metrics(Struct):
    metrics: list[_Metric] = []


class _MetricsAnswer(Struct):
    get_metrics: _Metrics


class _Sighting(NamedTuple):
    agent: AgentView
    at: float
    leader: _Leader
    is_lost: bool = False
    """Whether a master has given the agent up. A later master does not expect it back."""


def _absent(agent: dict[str, Any], state: str, seen: float | None) -> dict[str, Any]:
    return agent | {"state": state, "seen": seen, "free_gpus": 0, "free_gpu_memory": {}}


def _recovered(info: AgentInfo) -> dict[str, Any]:
    """Describes an agent that only a new master's registry knows. Its GPUs are not known."""
    facts = {"id": info.id.value, "hostname": info.hostname, "address": "", "attributes": {}}
    return _absent(facts | {"gpus": None, "holders": []}, "returning", None)


class ClusterWatch:
    """Asks one cluster's leading master for its agents. Its calls block, and must not overlap."""

    def __init__(self, destination: Destination) -> None:
        self.master = Master(destination)
        self._seen: dict[str, _Sighting] = {}

    def _unreachable(self) -> int | None:
        """Returns how many agents the master has lost. It gives no names for them."""
        with suppress(Failure):
            metrics = self.master.ask(_ASK_FOR_METRICS, _MetricsAnswer).get_metrics.metrics
            return next((int(m.value) for m in metrics if m.name == "master/slaves_unreachable"), None)
        return None

    def read(self) -> dict[str, Any]:
        """Returns the agents of `gpus --master`, with those that are `lost` or `returning`."""
        present, now = read_cluster(self.master), time.time()
        leader = self.master.ask({"type": "GET_MASTER"}, _LeaderAnswer).get_master
        is_new = now - (leader.elected_time or leader.start_time) < _RETURN_SECONDS
        listed = self.master.ask({"type": "GET_AGENTS"}, AgentsResponse).get_agents if is_new else None
        awaited = {info.id.value: info for info in (listed.recovered_agents if listed else ())}
        # An agent that has rebooted comes back with a new id, at the same address.
        addresses = {agent.address for agent in present}
        gone = {
            agent_id: sighting
            for agent_id, sighting in self._seen.items()
            if sighting.agent.address not in addresses and now - sighting.at < _REMEMBERED_SECONDS
        }
        self._seen = gone | {agent.id: _Sighting(agent, now, leader) for agent in present}
        agents = [asdict(agent) for agent in present]
        for agent_id, sighting in gone.items():
            is_expected = is_new and sighting.leader != leader and not sighting.is_lost
            is_returning = agent_id in awaited or is_expected
            self._seen[agent_id] = sighting._replace(is_lost=not is_returning)
            agents.append(
                _absent(asdict(sighting.agent), "returning" if is_returning else "lost", sighting.at)
            )
        agents += (_recovered(info) for agent_id, info in awaited.items() if agent_id not in self._seen)
        agents.sort(key=lambda agent: agent["hostname"])
        return {"agents": agents, "is_master_new": is_new, "unreachable": self._unreachable()}
