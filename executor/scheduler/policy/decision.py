"""Decides which waiting jobs start now, and which `low` tasks must give way.

Jobs are served in the order of order.py. The first that does not fit has room kept for it, and a later job
may use that room only if its deadline ends in time, or if it is `low` and so can be stopped.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from executor.scheduler.policy import placement
from executor.scheduler.policy.amounts import Amounts, capacity, least, minus, plus
from executor.scheduler.policy.keeping import Kept, could_ever_fit, keep_room
from executor.scheduler.policy.order import take_turns
from executor.scheduler.policy.situation import LOW, Running, Situation, Waiting

# Each turn that finds room looks at every machine, so these two bound the time that one decision takes.
_MOST_TURNS = 64
_MACHINES_FOR_EACH_INSTANCE_OF_A_TURN = 4


class Decision(NamedTuple):
    starts: list[tuple[Waiting, list[str]]]
    """Each job that starts, with an agent for each instance."""
    claims: list[tuple[Waiting, list[str]]]
    """The jobs whose room is on its way: tasks there are stopping, or Mesos has yet to offer it."""
    preempted: list[tuple[Running, Waiting]]
    """The `low` tasks to stop, each with the job that needs its room."""
    kept: Kept | None
    limited: dict[str, Waiting]
    """For each user who has reached their limit of GPUs, the first job that this holds back."""
    is_cut_short: bool
    """Whether so much has started that the rest is left to the next decision."""
    passed: dict[str, float]
    """The jobs that later jobs have passed, each with the time when that began, for the next decision."""


def _gpus(task: Running) -> float:
    return task.needs.get("gpus", 0)


class _Decider:
    """One decision in the making. Each view of an agent includes the view before it:

    free            can be started on this moment
    soon            adds what is idle but not offered, and what the tasks that are stopping hold
    within_reach    adds what `low` tasks hold
    """

    def __init__(self, situation: Situation) -> None:
        self._situation, self._now = situation, situation.now
        self._machines = {each.room.agent_id: each for each in situation.machines}
        self._free = {agent: each.room.free for agent, each in self._machines.items()}
        self._soon = {agent: each.idle for agent, each in self._machines.items()}
        self._within_reach = dict(self._soon)
        self._firm, self._low = list[Running](), list[Running]()
        self._occupants = defaultdict[str, Counter[str]](Counter)
        # These count each user's GPUs: in all, in tasks that are not stopping, and in those that are not low.
        self._held, self._staying, self._firmly_held = (defaultdict[str, float](float) for _ in range(3))
        for task in situation.running:
            self._count(task)
        self._low.sort(key=lambda task: -task.started)
        self._with_gpus = [agent for agent, amounts in self._within_reach.items() if amounts.get("gpus")]
        self._is_maintenance_due = any(each.room.maintenance_in is not None for each in situation.machines)
        self._failed = set[tuple[object, ...]]()
        self._could_fit = dict[tuple[str, float], bool]()
        self._turns, self._may_preempt = 0, True
        self.starts, self.claims = list[tuple[Waiting, list[str]]](), list[tuple[Waiting, list[str]]]()
        self.preempted, self.limited = list[tuple[Running, Waiting]](), dict[str, Waiting]()
        self.kept: Kept | None = None
        passed = situation.passed
        self.passed = {job.job_id: passed[job.job_id] for job in situation.waiting if job.job_id in passed}
        self._first_without_room = dict[tuple[str, int], Waiting]()

    @property
    def is_cut_short(self) -> bool:
        return self._turns >= _MOST_TURNS

    def _count(self, task: Running) -> None:
        agent, is_firm = task.agent_id, task.rank != LOW and not task.is_leaving
        self._held[task.user] += _gpus(task)
        self._staying[task.user] += 0 if task.is_leaving else _gpus(task)
        self._firmly_held[task.user] += _gpus(task) if is_firm else 0
        if agent not in self._machines:
            return
        self._occupants[task.job_id][agent] += 1
        if is_firm:
            self._firm.append(task)
            return
        self._within_reach[agent] = plus(self._within_reach[agent], task.needs)
        if task.is_leaving:
            self._soon[agent] = plus(self._soon[agent], task.needs)
        else:
            self._low.append(task)

    def _place(self, job: Waiting, count: int, view: Mapping[str, Amounts], spares: bool) -> list[str]:
        """Returns an agent for as many of `count` instances as fit in the view. With `spares`, they must
        leave the room that is kept."""
        spare, occupants, rooms = self.kept.spare if spares and self.kept else {}, self._occupants, []
        for agent in self._with_gpus if job.gpus else view:
            if (amounts := view[agent]).get("gpus", 0) < job.gpus or agent in job.avoids:
                continue
            if agent in spare and not capacity(amounts := least(amounts, spare[agent]), job.demand.needs):
                continue
            machine = self._machines[agent]
            rooms.append(
                machine.room._replace(
                    free=amounts,
                    occupants=occupants[job.job_id][agent] if job.job_id in occupants else 0,
                    is_cold=job.demand.image not in machine.images,
                )
            )
        return placement.place(job.demand, count, rooms) if rooms and count else []

    def _preempt(self, victim: Running, job: Waiting) -> None:
        """Stops a low task, and with it the rest of its gang."""
        for task in [t for t in self._low if t is victim or (t.is_in_a_gang and t.job_id == victim.job_id)]:
            self._low.remove(task)
            self._soon[task.agent_id] = plus(self._soon[task.agent_id], task.needs)
            self._staying[task.user] -= _gpus(task)
            self.preempted.append((task, job))

    def _make_room(self, job: Waiting, agent: str) -> None:
        """Stops as few of an agent's low tasks as one instance needs. Those that have run longest stay."""
        victims, left = [task for task in self._low if task.agent_id == agent], self._within_reach[agent]
        for task in reversed(victims):
            if capacity(without_it := minus(left, task.needs), job.demand.needs):
                left = without_it
            elif task in self._low:
                self._preempt(task, job)

    def end_preempting(self) -> None:
        """Lets those of the chosen low tasks stay whose room has turned out not to be needed.

        Victims are chosen for one instance at a time, so a later one may free enough for both."""
        if not self._may_preempt:
            return
        self._may_preempt, units = False, defaultdict[tuple[str, int | None], list[Running]](list)
        for task, _ in sorted(self.preempted, key=lambda pair: pair[0].started):
            units[task.job_id, None if task.is_in_a_gang else task.number].append(task)
        reprieved = set[tuple[str, int]]()
        for tasks in units.values():
            user, needs, agents = tasks[0].user, tasks[0].needs, Counter(task.agent_id for task in tasks)
            gpus, limit = sum(map(_gpus, tasks)), self._situation.most_gpus.get(user, math.inf)
            has_room = all(capacity(self._soon[agent], needs) >= count for agent, count in agents.items())
            if not has_room or (gpus and self._staying[user] + gpus > limit):
                continue
            self._staying[user] += gpus
            for task in tasks:
                reprieved.add((task.job_id, task.number))
                self._low.append(task)
                self._soon[task.agent_id] = minus(self._soon[task.agent_id], needs)
                self._free[task.agent_id] = least(self._free[task.agent_id], self._soon[task.agent_id])
        self.preempted = [(t, job) for t, job in self.preempted if (t.job_id, t.number) not in reprieved]

    def _give(self, job: Waiting, agents: list[str], spares: bool, prepare: Callable[[str], None]) -> None:
        needs = job.demand.needs
        for agent in agents:
            prepare(agent)
            self._soon[agent] = minus(self._soon[agent], needs)
            self._free[agent] = least(self._free[agent], self._soon[agent])
            self._within_reach[agent] = minus(self._within_reach[agent], needs)
            if spares and self.kept and agent in self.kept.spare:
                self.kept.spare[agent] = minus(self.kept.spare[agent], needs)
            self._occupants[job.job_id][agent] += 1
            ends = self._now + job.seconds
            self._firm.append(Running(job.job_id, 0, job.user, job.rank, agent, needs, self._now, ends))
        for counts in self._held, self._staying, self._firmly_held:
            counts[job.user] += job.gpus * len(agents)

    def _start(self, job: Waiting, count: int, spares: bool) -> int:
        def use_up(agent: str) -> None:
            self._free[agent] = minus(self._free[agent], job.demand.needs)

        if agents := self._place(job, count, self._free, spares):
            self._give(job, agents, spares, use_up)
            self.starts.append((job, agents))
            self.passed.pop(job.job_id, None)
            for earlier in self._first_without_room.values():
                if job.gpus or not earlier.gpus:
                    self.passed.setdefault(earlier.job_id, self._now)
        return len(agents)

    def _claim(self, job: Waiting, count: int, spares: bool) -> int:
        """Gives the job room that is on its way, or failing that room which low tasks must give up."""
        agents = self._place(job, count, self._soon, spares)
        self._give(job, agents, spares, lambda _: None)
        if job.rank != LOW and self._low:
            more = self._place(job, count - len(agents), self._within_reach, spares)
            self._give(job, more, spares, lambda agent: self._make_room(job, agent))
            agents += more
        if agents:
            self.claims.append((job, agents))
            limit = self._situation.most_gpus.get(job.user, math.inf)
            for task in [task for task in self._low if task.user == job.user and _gpus(task)]:
                if job.rank != LOW and self._staying[job.user] > limit and task in self._low:
                    self._preempt(task, job)
        return len(agents)

    def _allowed(self, job: Waiting, count: int, held: Mapping[str, float]) -> int:
        """Returns how many of `count` instances keep within the user's limit of GPUs."""
        if not job.gpus or (limit := self._situation.most_gpus.get(job.user)) is None:
            return count
        allowed = max(capacity({"gpus": limit - held[job.user]}, {"gpus": job.gpus}), 0)
        return min(allowed, count) if allowed >= job.at_once else 0

    def _could_ever_fit(self, job: Waiting) -> bool:
        if (key := (job.shape, self._is_maintenance_due and job.seconds)) not in self._could_fit:
            self._could_fit[key] = could_ever_fit(job, self._situation.machines)
        return self._could_fit[key]

    def _keep_room(self, job: Waiting) -> None:
        """Keeps room for the job on the machines, and also within its user's limit of GPUs."""
        if job.rank == LOW:
            view, tasks, held = self._soon, self._firm + self._low, self._held
        else:
            view, tasks, held = self._within_reach, self._firm, self._firmly_held
        self.kept = keep_room(job, self._machines.values(), view, tasks)
        held[job.user] += job.gpus * job.at_once

    def serve(self, job: Waiting, left: int, turn: int) -> int:
        """Gives room to as many of `turn` instances as may have it, and returns how many that is."""
        if self._turns >= _MOST_TURNS or (job.gpus and job.user in self.limited):
            return 0
        # A user's own low tasks do not hold back their other jobs, since those can stop them.
        is_low, kept = job.rank == LOW, self.kept
        if is_low:
            self.end_preempting()
        if not (count := self._allowed(job, turn, self._held if is_low else self._firmly_held)):
            # What the limit leaves is saved up for this job, unless the job could never start.
            if job.gpus * job.at_once <= self._situation.most_gpus[job.user] and self._could_ever_fit(job):
                self.limited[job.user] = job
            return 0
        spares = (
            kept is not None
            and (not is_low or kept.job.rank == LOW)
            and not self._now + job.seconds <= kept.at < math.inf
        )
        given, attempt = 0, (job.shape, self._is_maintenance_due and job.seconds, spares, is_low)
        if attempt not in self._failed:
            given = self._start(job, self._allowed(job, count, self._held), spares)
            given += self._claim(job, count - given, spares) if given < count else 0
            self._turns += bool(given)
        if given < count:
            self._failed.add(attempt)
            if (job.user, job.rank) not in self._first_without_room and self._could_ever_fit(job):
                self._first_without_room[job.user, job.rank] = job
                if kept is None:
                    self._keep_room(job)
        elif count < turn:
            self.limited[job.user] = job
        return given


def decide(situation: Situation) -> Decision:
    decider = _Decider(situation)
    take_turns(situation, decider.serve, len(situation.machines) // _MACHINES_FOR_EACH_INSTANCE_OF_A_TURN + 1)
    decider.end_preempting()
    return Decision(
        decider.starts,
        decider.claims,
        decider.preempted,
        decider.kept,
        decider.limited,
        decider.is_cut_short,
        decider.passed,
    )
