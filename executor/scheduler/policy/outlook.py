"""Says why each job waits, and when it should start."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

from executor.scheduler.policy import placement
from executor.scheduler.policy.amounts import least, minus, plus
from executor.scheduler.policy.decision import Decision, decide
from executor.scheduler.policy.placement import Room
from executor.scheduler.policy.situation import LOW, Running, Situation, Waiting, weight_of

_MOST_FORECAST = 200
# A forecast ends when its decisions have looked at this many jobs, tasks and machines in all.
_MOST_FORECAST_EFFORT = 50_000


class Reasons:
    """Explains one decision."""

    def __init__(self, situation: Situation, decision: Decision) -> None:
        self._situation, self._decision = situation, decision
        self._claims = dict[str, set[str]]()
        for job, agents in decision.claims:
            self._claims.setdefault(job.job_id, set()).update(agents)
        self._stopping = [task for task in situation.running if task.is_leaving]
        self._stopping += [task for task, _ in decision.preempted]
        self._stopping_on = {task.agent_id for task in self._stopping}
        self._stopping_within_limit = {task.user for task in self._stopping} & situation.most_gpus.keys()
        self._is_maintenance_due = any(each.room.maintenance_in is not None for each in situation.machines)
        self._by_shape = dict[tuple[str, float | None], str | None]()

    def _awaits_a_stop(self, job: Waiting) -> bool:
        """Whether the job has been promised room, or a part of its user's limit, that a task still holds."""
        if (agents := self._claims.get(job.job_id)) is None:
            return False
        return job.user in self._stopping_within_limit or not self._stopping_on.isdisjoint(agents)

    def awaits_an_offer(self, job: Waiting) -> bool:
        """Whether the job has its room, or has yet to be looked at, so that its reason will soon change."""
        return self._decision.is_cut_short or (job.job_id in self._claims and not self._awaits_a_stop(job))

    @cached_property
    def _unclaimed(self) -> list[Room]:
        """The idle room that the jobs with claims do not need."""
        soon = {each.room.agent_id: each.idle for each in self._situation.machines}
        for task in self._stopping:
            soon[task.agent_id] = plus(soon.get(task.agent_id, {}), task.needs)
        for job, agents in self._decision.claims:
            for agent in agents:
                soon[agent] = minus(soon[agent], job.demand.needs)
        return [
            each.with_room(least(each.idle, soon[each.room.agent_id])) for each in self._situation.machines
        ]

    def _find_lack(self, job: Waiting) -> str | None:
        """Returns why the job has no room, or None if there is idle room for it that nobody has claimed."""

        def fits(rooms: list[Room]) -> bool:
            slots = (
                placement.room_for(job.demand, room) for room in rooms if room.agent_id not in job.avoids
            )
            return sum(slots) >= job.at_once

        whole = [each.with_room(each.total) for each in self._situation.machines]
        idle = [each.with_room(each.idle) for each in self._situation.machines]
        for rooms, noun in (whole, "agent"), (idle, "offer"):
            if shortfall := placement.shortfall(job.demand, job.at_once, rooms, noun):
                return shortfall
        if job.avoids and not fits(idle):
            return "only agents that have just failed the job have room"
        return None if fits(self._unclaimed) else "the jobs before it have the room"

    def why(self, job: Waiting) -> str:
        kept, limit = self._decision.kept, self._situation.most_gpus.get(job.user, math.inf)
        if self._awaits_a_stop(job):
            return "the tasks that hold its room are stopping"
        if job.job_id in self._claims:
            return "it has room, which it is about to be offered"
        if self._decision.is_cut_short:
            return "the jobs before it are being started"
        first = self._decision.limited.get(job.user)
        is_kept = kept is not None and kept.job.job_id == job.job_id
        is_behind = first and not is_kept and (job.rank, job.submitted) >= (first.rank, first.submitted)
        if (job.gpus and is_behind) or job.gpus * job.at_once > limit:
            return f"{job.user} may hold {limit:g} GPUs at once"
        if (
            key := (job.shape, job.demand.deadline if self._is_maintenance_due else None)
        ) not in self._by_shape:
            self._by_shape[key] = self._find_lack(job)
        lack = self._by_shape[key]
        if lack is None and kept and not is_kept:
            return f"room is kept for {kept.job.job_id}"
        lack = lack or "the jobs before it have the room"
        return f"{lack}, and room is kept for it" if is_kept else lack


class _Future:
    """The queue as it will be if every task runs to its deadline and no other job comes."""

    def __init__(self, situation: Situation, jobs: Iterable[Waiting]) -> None:
        self._situation, self.now = situation, situation.now
        self.waiting = {job.job_id: job for job in jobs}
        self._idle = {each.room.agent_id: each.idle for each in situation.machines}
        self._shares, self._passed = defaultdict(float, situation.shares), situation.passed
        # A low task gives way when asked, so it counts as gone already, as does a task that is stopping.
        self._running = [
            task._replace(ends=self.now) if task.rank == LOW or task.is_leaving else task
            for task in situation.running
        ]
        self._advance_to(self.now)

    @property
    def size(self) -> int:
        return len(self.waiting) + len(self._running) + len(self._idle)

    def _advance_to(self, now: float) -> None:
        for task in self._running:
            self._shares[task.user] += weight_of(task.needs) * (now - self.now)
            if task.ends <= now and task.agent_id in self._idle:
                self._idle[task.agent_id] = plus(self._idle[task.agent_id], task.needs)
        self._running, self.now = [task for task in self._running if task.ends > now], now

    def await_next_end(self) -> bool:
        """Moves on to the next deadline. Returns False if no task has one."""
        if (at := min((task.ends for task in self._running), default=math.inf)) == math.inf:
            return False
        self._advance_to(at)
        return True

    def start_jobs(self) -> list[str]:
        """Makes one decision, and returns the ids of the jobs that it starts."""
        machines = []
        for each in self._situation.machines:
            room = each.with_room(idle := self._idle[each.room.agent_id])
            if room.maintenance_in is not None:
                room = room._replace(
                    maintenance_in=max(room.maintenance_in + self._situation.now - self.now, 0)
                )
            machines.append(each._replace(room=room, idle=idle))
        facts = self.waiting.values(), self._running, machines, self.now, self._shares
        decision = decide(Situation(*facts, self._situation.most_gpus, self._passed))
        starts, self._passed = decision.starts, decision.passed
        for job, agents in starts:
            needs, ends = job.demand.needs, self.now + job.seconds
            for agent in agents:
                self._idle[agent] = minus(self._idle[agent], needs)
                self._running.append(Running(job.job_id, 0, job.user, job.rank, agent, needs, self.now, ends))
            if left := self.waiting[job.job_id].instances - len(agents):
                self.waiting[job.job_id] = job._replace(instances=left)
            else:
                del self.waiting[job.job_id]
        return [job.job_id for job, _ in starts]


def forecast(situation: Situation, ordered: Iterable[Waiting]) -> Iterator[tuple[str, float]]:
    """Yields the ids of the first jobs, each with the time at which it would start if every task ran to its
    deadline and no other job came. It leaves out low jobs, and those for which deadlines do not tell.

    The times come from the scheduler's own decisions, so they allow for fair share, limits and kept room."""
    future = _Future(situation, (job for job in islice(ordered, _MOST_FORECAST) if job.rank != LOW))
    untold, effort = set(future.waiting), 0
    while untold and effort < _MOST_FORECAST_EFFORT:
        effort += future.size
        for job_id in (started := future.start_jobs()):
            if job_id in untold:
                untold.remove(job_id)
                yield job_id, future.now
        if not started and not future.await_next_end():
            return
