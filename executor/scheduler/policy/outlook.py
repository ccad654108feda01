"""Says why each job waits, and when it should start."""

import heapq
import math
from collections.abc import Iterable, Iterator

from executor.scheduler.policy import placement
from executor.scheduler.policy.amounts import minus, plus
from executor.scheduler.policy.decision import Decision
from executor.scheduler.policy.situation import LOW, Situation, Waiting

_MOST_FORECAST = 200


class Reasons:
    """Explains one decision."""

    def __init__(self, situation: Situation, decision: Decision) -> None:
        self._situation, self._decision = situation, decision
        self._claims = {job.job_id: agents for job, agents in decision.claims}
        self._stopping = {task.agent_id for task in situation.running if task.is_leaving}
        self._stopping |= {task.agent_id for task, _ in decision.preempted}
        self._by_shape: dict[tuple[str, float | None], tuple[str | None, str | None]] = {}

    def awaits_an_offer(self, job: Waiting) -> bool:
        """Whether the job has its room, and should start within moments."""
        agents = self._claims.get(job.job_id)
        return self._decision.is_cut_short or (agents is not None and self._stopping.isdisjoint(agents))

    def _shortfalls(self, job: Waiting) -> tuple[str | None, str | None]:
        """Returns what all the machines lack for the job, and what their idle parts do."""
        machines = self._situation.machines
        is_due = any(each.room.maintenance_in is not None for each in machines)
        if (key := (job.shape, job.demand.deadline if is_due else None)) not in self._by_shape:
            whole = [each.with_room(each.total) for each in machines]
            idle = [each.with_room(each.idle) for each in machines]
            never = placement.shortfall(job.demand, job.at_once, whole, "agent")
            self._by_shape[key] = never, placement.shortfall(job.demand, job.at_once, idle, "offer")
        return self._by_shape[key]

    def why(self, job: Waiting) -> str:
        kept, limit = self._decision.kept, self._situation.most_gpus.get(job.user, math.inf)
        if self.awaits_an_offer(job):
            return "it has room, which it is about to be offered"
        if job.job_id in self._claims:
            return "the tasks that hold its room are stopping"
        first_limited = self._decision.limited.get(job.user)
        is_behind = first_limited and (job.rank, job.submitted) >= (
            first_limited.rank,
            first_limited.submitted,
        )
        if (job.gpus and is_behind) or job.gpus * job.at_once > limit:
            return f"{job.user} may hold {limit:g} GPUs at once"
        never, short = self._shortfalls(job)
        if never or (short and not (kept and kept.job.job_id == job.job_id)):
            return never or str(short)
        if short:
            return f"{short}, and room is kept for it"
        if job.avoids:
            return "only agents that have just failed the job have room"
        return f"room is kept for {kept.job.job_id}" if kept else "the jobs before it have the room"


def forecast(situation: Situation, ordered: Iterable[Waiting]) -> Iterator[tuple[str, float]]:
    """Yields the ids of the first jobs, each with the time at which it would start if every task ran to its
    deadline and no other job came. It stops at the first job for which deadlines do not tell."""
    machines = {each.room.agent_id: each for each in situation.machines}
    idle, now = {agent: each.idle for agent, each in machines.items()}, situation.now
    tasks = [task for task in situation.running if task.agent_id in machines]
    held = dict.fromkeys(situation.most_gpus, 0.0)
    ends = [(now if t.rank == LOW else t.ends, n, t.agent_id, t.user, t.needs) for n, t in enumerate(tasks)]
    for task in tasks:
        held[task.user] = held.get(task.user, 0) + task.needs.get("gpus", 0)
    heapq.heapify(ends)
    launches = len(ends)
    for job in ordered:
        for nth in range(job.instances // job.at_once):
            if job.rank == LOW or launches > len(tasks) + _MOST_FORECAST:
                return
            most = situation.most_gpus.get(job.user, math.inf) - job.gpus * job.at_once
            rooms = [machines[agent].with_room(amounts) for agent, amounts in idle.items()]
            while held.get(job.user, 0) > most or not (
                agents := placement.place(job.demand, job.at_once, rooms)
            ):
                if not ends or ends[0][0] == math.inf:
                    return
                at, _, agent, user, needs = heapq.heappop(ends)
                now, idle[agent] = max(now, at), plus(idle[agent], needs)
                held[user] -= needs.get("gpus", 0)
                rooms = [machines[agent].with_room(amounts) for agent, amounts in idle.items()]
            if not nth:
                yield job.job_id, now
            for agent in agents:
                idle[agent], launches = minus(idle[agent], job.demand.needs), launches + 1
                held[job.user] = held.get(job.user, 0) + job.gpus
                heapq.heappush(ends, (now + job.seconds, launches, agent, job.user, job.demand.needs))
