"""Decides which agent each instance goes to. No I/O."""

import heapq
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import NamedTuple

from executor.scheduler.policy.amounts import GPU_MEMORY, Amounts, capacity
from executor.scheduler.policy.attributes import Attributes, Constraint

_UNITS = {
    "gpus": "GPUs",
    GPU_MEMORY: "MiB of one GPU that its agent offers in shares",
    "cpus": "CPUs",
    "mem": "MiB of memory",
    "disk": "MiB of disk",
    "ports": "ports",
    "places": "places for tasks with no GPU",
}
SOME_GPUS = "gpus:"
"""Starts the name of a resource that counts only some of a host's GPUs. Their UUIDs follow, with commas."""
HOST_PORT = "port:"
"""Starts the name of a resource that is one port of the scheduler's own host, as in `port:8080/tcp`."""
HOST = "host"
"""The id of the scheduler's own host, where it stands in for an agent."""
# How far off an agent's maintenance must be for a job that does not say how long it takes.
_LEAST_NOTICE = 600.0


class Demand(NamedTuple):
    """What one instance of a job needs of an agent.

    A job's instances are alike, so placing them is a matter of counting.
    """

    needs: Amounts
    constraints: Sequence[Constraint] = ()
    spread: bool = False
    gang: bool = False
    deadline: float | None = None
    image: str | None = None
    """The label of the job's image. Agents where that has run are preferred."""


class Room(NamedTuple):
    """What one agent has to give."""

    agent_id: str
    free: Amounts
    attributes: Attributes
    occupants: int = 0
    """How many of the job's instances are on the agent already."""
    is_suspect: bool = False
    """Whether the agent is to be chosen last."""
    maintenance_in: float | None = None
    """The seconds until the agent's scheduled maintenance, and zero during it."""
    is_cold: bool = True
    """Whether the job's image is not known to have run on the agent."""


def _outlasts(demand: Demand, room: Room) -> bool:
    """Whether the task must be expected to be running still when the agent's maintenance begins."""
    return room.maintenance_in is not None and room.maintenance_in < (demand.deadline or _LEAST_NOTICE)


def _comes_last(demand: Demand, room: Room) -> bool:
    return room.is_suspect or (room.maintenance_in is not None and not demand.deadline)


def room_for(demand: Demand, room: Room) -> int:
    allowed = all(constraint.holds(room.attributes) for constraint in demand.constraints)
    return capacity(room.free, demand.needs) if allowed and not _outlasts(demand, room) else 0


def _packed(fitting: list[tuple[Room, int]], count: int, gang: bool) -> Iterator[str]:
    """Yields an agent for each instance that fits, filling one agent before the next.

    Agents that have the image come first, and of those the fullest, which keeps whole agents for larger
    tasks. A gang's members talk to each other, so a gang takes the fewest agents that it can."""

    def order(entry: tuple[Room, int]) -> tuple[float, ...]:
        room, slots = entry
        together = -min(slots, count) if gang else 0
        return room.is_suspect, together, room.is_cold, room.free.get("gpus", 0), room.free.get("cpus", 0)

    for room, slots in sorted(fitting, key=order):
        yield from repeat(room.agent_id, slots)


def _spread(fitting: list[tuple[Room, int]]) -> Iterator[str]:
    heap = [(room.is_suspect, room.occupants, room.is_cold, -slots, room.agent_id) for room, slots in fitting]
    heapq.heapify(heap)
    while heap:
        is_suspect, occupants, is_cold, minus_slots, agent_id = heap[0]
        yield agent_id
        if minus_slots < -1:
            heapq.heapreplace(heap, (is_suspect, occupants + 1, is_cold, minus_slots + 1, agent_id))
        else:
            heapq.heappop(heap)


def place(demand: Demand, count: int, rooms: Sequence[Room]) -> list[str]:
    """Returns an agent's id for as many of `count` instances as fit. A gang gets all of them or none."""
    rooms = [room._replace(is_suspect=_comes_last(demand, room)) for room in rooms]
    fitting = [(room, slots) for room in rooms if (slots := room_for(demand, room))]
    agents = _spread(fitting) if demand.spread else _packed(fitting, count, demand.gang)
    chosen = list(islice(agents, count))
    return [] if demand.gang and len(chosen) < count else chosen


def shortfall(demand: Demand, count: int, rooms: Sequence[Room], noun: str) -> str | None:
    """Returns why no instance can be placed, or None if one can.

    `noun` is `agent` if the rooms are whole machines, and `offer` if they are what is free."""
    if not rooms:
        return f"there is no {noun}"
    is_host = rooms[0].agent_id == HOST
    have = "this host has" if is_host else f"the {noun}s have"
    for constraint in demand.constraints:
        seen = sorted({room.attributes.get(constraint.name, "none") for room in rooms})
        if not (rooms := [room for room in rooms if constraint.holds(room.attributes)]):
            return f"the task needs {constraint}; {have} {', '.join(seen[:5])}"
    which = f"{noun} that meets its constraints" if demand.constraints else noun
    for name, value in demand.needs.items():
        most = max(room.free.get(name, 0) for room in rooms)
        most = math.floor(most) if name == "gpus" else most
        if value and not (rooms := [room for room in rooms if capacity(room.free, {name: value})]):
            if name.startswith(HOST_PORT):
                return (
                    f"the task needs the host's port {name.removeprefix(HOST_PORT)}, which another task has"
                )
            unit = _UNITS.get(name, "of the GPUs that suit it")
            unit = re.sub(r"^(\w+)s\b", r"\1", unit) if value == 1 else unit
            has = f"this host has {most:.15g}" if is_host else f"the largest {which} has {most:.15g}"
            if name == "gpus" and value % 1:
                free = " free" * (noun == "offer")
                return f"the task needs a share of {value:.0%} of one GPU, and none has that{free}"
            return f"the task needs {value:.15g} {unit}; {has}{' free' * (is_host and noun == 'offer')}"
        if name == "gpus" and value:
            which = f"{noun} with enough GPUs"
    if all(_outlasts(demand, room) for room in rooms):
        minutes = math.ceil(max(room.maintenance_in or 0 for room in rooms) / 60)
        when = f"due for maintenance within {minutes} min" if minutes else "under maintenance"
        return f"every agent that has room is {when}"
    if demand.gang and (slots := sum(room_for(demand, room) for room in rooms)) < count:
        return f"the gang needs room for {count} at once; {have} room for {slots}"
    return None
