"""Works out where to keep room for a job that does not fit, and when that room will be free."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

from executor.scheduler.policy import placement
from executor.scheduler.policy.amounts import Amounts, least, minus, plus
from executor.scheduler.policy.situation import Machine, Running, Waiting


class Kept(NamedTuple):
    """The room that is kept for the first job that does not fit."""

    job: Waiting
    at: float
    """When the job will fit, as deadlines tell. It is infinite if they do not."""
    spare: dict[str, Amounts]
    """On each of the job's agents, what later jobs can have without delaying it."""


def _times(needs: Amounts, count: int) -> Amounts:
    return {name: value * count for name, value in needs.items()}


def _by_deadlines(
    job: Waiting, machines: Mapping[str, Machine], unused: Mapping[str, Amounts], tasks: Iterable[Running]
) -> Kept | None:
    """Lets the tasks that have deadlines end, in their order, until the job fits."""
    then = {agent: unused[agent] for agent in machines}
    slots = {agent: placement.room_for(job.demand, machines[agent].with_room(then[agent])) for agent in then}
    total, ends = sum(slots.values()), attrgetter("ends")
    for at, ending in groupby(sorted((task for task in tasks if task.ends < math.inf), key=ends), ends):
        for task in ending:
            agent = task.agent_id
            then[agent] = plus(then[agent], task.needs)
            total -= slots[agent]
            slots[agent] = placement.room_for(job.demand, machines[agent].with_room(then[agent]))
            total += slots[agent]
        if total >= job.at_once:
            rooms = [machines[agent].with_room(then[agent]) for agent in then if slots[agent]]
            chosen = Counter(placement.place(job.demand, job.at_once, rooms))
            spare = {a: minus(then[a], _times(job.demand.needs, count)) for a, count in chosen.items()}
            return Kept(job, at, {agent: least(unused[agent], rest) for agent, rest in spare.items()})
    return None


def _nearest_to_fitting(
    job: Waiting, machines: Mapping[str, Machine], unused: Mapping[str, Amounts], tasks: Iterable[Running]
) -> Kept | None:
    """Chooses the agents that lack the least. Those on which only the queue's own tasks are in the way come
    first, since nothing is known of anyone else's."""
    without_ours = dict(unused)
    for task in tasks:
        without_ours[task.agent_id] = plus(without_ours[task.agent_id], task.needs)
    places = []
    for agent, machine in machines.items():
        within_reach = placement.room_for(job.demand, machine.with_room(without_ours[agent]))
        for nth in range(
            1, min(placement.room_for(job.demand, machine.with_room(machine.total)), job.at_once) + 1
        ):
            lacking = minus(_times(job.demand.needs, nth), unused[agent])
            places.append((nth > within_reach, lacking.get("gpus", 0), lacking.get("cpus", 0), nth, agent))
    if len(places) < job.at_once:
        return None
    chosen = Counter(place[-1] for place in sorted(places)[: job.at_once])
    spare = {agent: minus(unused[agent], _times(job.demand.needs, count)) for agent, count in chosen.items()}
    return Kept(job, math.inf, spare)


def could_ever_fit(job: Waiting, machines: Iterable[Machine]) -> bool:
    """Whether the machines would hold the job if nothing else ran on them."""
    allowed = (each for each in machines if each.room.agent_id not in job.avoids)
    slots = accumulate(placement.room_for(job.demand, each.with_room(each.total)) for each in allowed)
    return any(total >= job.at_once for total in slots)


def keep_room(
    job: Waiting, machines: Iterable[Machine], unused: Mapping[str, Amounts], tasks: Sequence[Running]
) -> Kept | None:
    """Returns the room to keep for the job, or None if these machines could never hold it.

    `unused` is what the job could have now on each agent, and `tasks` are those that hold the rest."""
    allowed = {each.room.agent_id: each for each in machines if each.room.agent_id not in job.avoids}
    tasks = [task for task in tasks if task.agent_id in allowed]
    return _by_deadlines(job, allowed, unused, tasks) or _nearest_to_fitting(job, allowed, unused, tasks)
