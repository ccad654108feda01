"""Finds out which of the GPUs that a master takes for free are not, by asking each agent's own host.

A master counts a GPU as free whenever it has not allocated it. Only the host knows that the GPU is
quarantined, or that something outside Mesos has it. So observers tell each other, at PATH.
"""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from executor.handles.task.live import live_tasks
from executor.observer.inventory import UNKNOWN, HostGpus, listing
from executor.scheduler.pools.mesos.api import transport
from executor.scheduler.pools.mesos.api.access import Access
from isolators.errors import Failure
from isolators.leasing.leases import Leases

PATH = "/peer/gpus"

_ANSWER_SECONDS, _AT_ONCE, _LARGEST_ANSWER = 5.0, 256, 1 << 20
# gpu.leasable keeps `run` off a GPU, and often does so to leave that GPU to Mesos.
_OPEN_TO_MESOS = "free", "not_leasable"
_BAD = "faulty", "drained", "occupied"


class GpuReport(Struct):
    """One whole GPU, as its host sees it."""

    id: str
    state: str
    quarantined: bool
    why: str | None
    mesos_tasks: list[str]
    """The Mesos ids of the tasks that hold the GPU."""


class _Flag(Struct):
    name: str
    value: str = ""


class _Flags(Struct):
    flags: list[_Flag] = []


class _FlagsAnswer(Struct):
    get_flags: _Flags


def report(host: HostGpus, state_dir: str) -> list[GpuReport]:
    """Describes this host's GPUs, or none of them if it cannot be sure which are free.

    Only root can tell which leases are those of an agent's tasks."""
    leases, gpus = Leases(state_dir), listing(host, state_dir)
    if any(gpu["state"] == UNKNOWN for gpu in gpus) or os.geteuid() != 0:
        return []
    mesos_ids = {task.id: task.mesos_task_id for task in live_tasks(state_dir) if task.mesos_task_id}
    of_mesos = [lease for lease in leases.all() if lease.task_id in mesos_ids]
    return [
        GpuReport(
            id=gpu["id"],
            state=gpu["state"],
            quarantined=bool(gpu["quarantined"]),
            why=gpu["fault"] or gpu["holder"] or gpu["drained"] or gpu["occupied_by"] or gpu["promised_to"],
            mesos_tasks=[mesos_ids[lease.task_id] for lease in of_mesos if gpu["uuid"] in lease.held],
        )
        for gpu in gpus
        if not gpu["mig_parent"]
    ]


def withheld(agent: Mapping[str, Any], gpus: Sequence[GpuReport]) -> list[GpuReport]:
    """Returns those of an agent's GPUs that no task can have, although none of its own tasks holds them."""
    own_tasks = {task.task_id for task in agent["holders"]}
    found = [gpu for gpu in gpus if gpu.state not in _OPEN_TO_MESOS and own_tasks.isdisjoint(gpu.mesos_tasks)]
    # The master has allocated a bad GPU that a scheduler's placeholder holds, although that has no lease.
    placeholders = sum(task.bad_gpu is not None for task in agent["holders"])
    allocated = [gpu for gpu in found if gpu.state in _BAD][:placeholders]
    return [gpu for gpu in found if gpu not in allocated]


def _is_this_host(ip: str) -> bool:
    """Says whether an IP address is this host's, which holds if a socket can be bound to it."""
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
        probe.bind((ip.strip("[]"), 0))
        return True
    return False


class Peers:
    """Asks the agents' observers, which are taken to have this observer's port and token."""

    def __init__(
        self, access: Access, key: str | None, own: Callable[[], Awaitable[list[GpuReport]]]
    ) -> None:
        """`key` opens PATH and nothing else. `own` gives this host's report."""
        self._access, self._own = access, own
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._indices: dict[str, list[str] | None] = {}

    def _indices_of(self, address: str) -> list[str] | None:
        """Returns an agent's --nvidia_gpu_devices, or None if it has all GPUs or does not tell."""
        with suppress(Failure):
            flags = transport.ask(address, self._access, {"type": "GET_FLAGS"}, _FlagsAnswer).get_flags.flags
            named = next((flag.value for flag in flags if flag.name == "nvidia_gpu_devices"), None)
            return [word.strip("[] ") for word in named.split(",")] if named else None
        return None

    async def _hosts_report(self, session: aiohttp.ClientSession, ip: str, port: int) -> list[GpuReport]:
        with suppress(aiohttp.ClientError, OSError, ValueError):
            async with session.get(f"http://{ip}:{port}{PATH}", allow_redirects=False) as answer:
                if answer.status == 200 and 0 < (answer.content_length or 0) <= _LARGEST_ANSWER:
                    return msgspec.json.decode(await answer.read(), type=list[GpuReport])
        # By default this observer listens only on the loopback, and so not at its own agent's address.
        return await self._own() if _is_this_host(ip) else []

    async def _of_agent(
        self, session: aiohttp.ClientSession, agent: Mapping[str, Any], port: int
    ) -> list[GpuReport]:
        gpus = await self._hosts_report(session, agent["address"].rpartition(":")[0], port)
        if len(gpus) <= agent["gpus"]:
            return gpus
        if agent["id"] not in self._indices:
            self._indices[agent["id"]] = await asyncio.to_thread(self._indices_of, agent["address"])
        indices = self._indices[agent["id"]]
        return [gpu for gpu in gpus if indices is None or gpu.id in indices]

    async def ask(self, agents: Sequence[Mapping[str, Any]], port: int) -> dict[str, list[GpuReport]]:
        """Returns the GPUs of each agent whose host has answered, by the agent's id."""
        chosen = [agent for agent in agents if agent["state"] == "active" and agent["gpus"]]
        async with aiohttp.ClientSession(
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=_ANSWER_SECONDS),
            connector=aiohttp.TCPConnector(limit=_AT_ONCE),
            auto_decompress=False,
        ) as session:
            reports = await asyncio.gather(*(self._of_agent(session, agent, port) for agent in chosen))
        return {agent["id"]: gpus for agent, gpus in zip(chosen, reports, strict=True) if gpus}
