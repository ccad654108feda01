"""Works out where the next jobs will probably run, so that their images can be fetched there beforehand."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable

from executor.scheduler.policy import placement
from executor.scheduler.policy.decision import Decision
from executor.scheduler.policy.order import in_order
from executor.scheduler.policy.situation import Situation, Waiting

_JOBS_AHEAD = 32
# Few tasks have deadlines that tell which ends first, so the runner-up among the agents is prepared too.
_EXTRA_AGENTS = 1


def _reserved(decision: Decision) -> dict[str, set[str]]:
    """Returns the agents on which each job has been promised room."""
    found = defaultdict[str, set[str]](set)
    for job, agents in decision.claims:
        found[job.job_id].update(agents)
    if decision.kept:
        found[decision.kept.job.job_id].update(decision.kept.spare)
    return found


def likely_places(
    situation: Situation, decision: Decision, key_of: Callable[[Waiting], str | None], most: int
) -> dict[tuple[str, str], Waiting]:
    """Returns pairs of an agent and a key, the most urgent first, each with the first job that wants it.

    `key_of` names what a job needs fetched, or gives None. An agent gets at most `most` keys. Each instance
    in turn is expected to follow the task that ends next: by its deadline, or else the one that began
    first."""
    ends, reserved = defaultdict[str, list[tuple[float, float]]](list), _reserved(decision)
    for task in sorted(situation.running, key=lambda task: (task.ends, task.started)):
        ends[task.agent_id].append((task.ends, task.started))
    started = Counter[str]()
    for job, agents in decision.starts:
        started[job.job_id] += len(agents)
    places, suitable = dict[tuple[str, str], Waiting](), dict[str, list[str]]()
    followers, keys = Counter[str](), Counter[str]()

    def urgency(job: Waiting, agent: str) -> tuple[bool, tuple[float, float], int]:
        nth = followers[agent]
        return agent not in reserved[job.job_id], [*ends[agent][nth : nth + 1], (math.inf, math.inf)][0], nth

    for job in in_order(situation, _JOBS_AHEAD):
        if job.shape not in suitable:
            whole = (each.with_room(each.total) for each in situation.machines)
            fitting = (room.agent_id for room in whole if placement.room_for(job.demand, room))
            suitable[job.shape] = [agent for agent in fitting if agent not in job.avoids]
        if not (left := job.instances - started[job.job_id]):
            continue
        ranked = ((urgency(job, agent), agent) for agent in suitable[job.shape])
        agents = [agent for _, agent in heapq.nsmallest(left + _EXTRA_AGENTS, ranked)]
        followers.update(agents[:left])
        key = key_of(job)
        for agent in agents:
            if key and (agent, key) not in places and keys[agent] < most:
                places[agent, key] = job
                keys[agent] += 1
    return places
