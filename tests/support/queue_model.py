"""A discrete-event model of a pool, which carries out the policy's decisions as the scheduler's Line does.

The model does its own arithmetic, so that a test's idea of what fits owes nothing to the policy's code."""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from executor.scheduler.policy.attributes import Constraint
from executor.scheduler.policy.decision import Decision, decide
from executor.scheduler.policy.placement import Demand, Room
from executor.scheduler.policy.shares import Shares
from executor.scheduler.policy.situation import Machine, Running, Situation, Waiting, weight_of

HIGH, NORMAL, LOW = range(3)
OFFER_SECONDS = 1
"""The longest that the model's Mesos takes to offer what is wanted."""
_MOST_STEPS = 3000


def times(needs, count):
    return Counter({name: value * count for name, value in needs.items()})


@dataclass(frozen=True)
class Agent:
    id: str
    gpus: int
    cpus: int = 64
    zone: str = "east"

    @property
    def total(self):
        return Counter(gpus=self.gpus, cpus=self.cpus)


@dataclass(frozen=True, eq=False)
class Job:
    id: str
    user: str = "ann"
    submitted: float = 0
    gpus: int = 1
    cpus: int = 1
    rank: int = NORMAL
    instances: int = 1
    gang: bool = False
    spread: bool = False
    zone: str | None = None
    avoids: frozenset = frozenset()
    work: float = 100
    """How long an instance runs if nothing stops it."""
    deadline: float | None = None
    grace: float = 0
    """A task that is told to stop takes all of its grace."""

    @cached_property
    def needs(self):
        return +Counter(gpus=self.gpus, cpus=self.cpus)

    @property
    def at_once(self):
        return self.instances if self.gang else 1

    @property
    def longest_run(self):
        return (self.deadline or math.inf) + self.grace

    def may_run_on(self, agent):
        return self.zone in (None, agent.zone) and agent.id not in self.avoids

    def fits(self, agents, amounts):
        """Whether the job can start in `amounts`, which has a Counter for each agent's id."""
        slots = (
            min(amounts[agent.id][name] // value for name, value in self.needs.items())
            for agent in agents
            if self.may_run_on(agent)
        )
        return sum(slots) >= self.at_once

    def waiting(self, instances=None):
        constraints = [Constraint("zone", "=", self.zone)] if self.zone else []
        demand = Demand(dict(self.needs), constraints, self.spread, self.gang, self.deadline)
        facts = self.id, self.user, self.rank, self.submitted, demand
        return Waiting.of(*facts, instances or self.instances, self.longest_run, self.avoids)


@dataclass(eq=False)
class Task:
    job: Job
    number: int
    agent_id: str
    started: float
    stops: float
    is_leaving: bool = False
    work_left: float = 0
    """What a preempted task has still to do when it starts again from its checkpoint."""

    def running(self):
        job = self.job
        facts = job.id, self.number, job.user, job.rank, self.agent_id, dict(job.needs), self.started
        return Running(*facts, self.started + job.longest_run, self.is_leaving, job.gang)


@dataclass
class World:
    agents: list
    jobs: list
    limits: dict = field(default_factory=dict)
    shares: dict = field(default_factory=dict)
    """The GPU-seconds that each user has had before the world begins."""
    half_life: float = 86400
    has_offers: bool = False
    """Whether idle resources can be used only once they are offered, as under Mesos."""
    seed: int = 0

    def could_run(self, job):
        """Whether the job could start if it had the pool to itself."""
        is_allowed = job.gpus * job.at_once <= self.limits.get(job.user, math.inf)
        return is_allowed and job.fits(self.agents, {agent.id: agent.total for agent in self.agents})


class Step(NamedTuple):
    situation: Situation
    decision: Decision


class Pool:
    """Runs a world, and records each decision and each task."""

    def __init__(self, world):
        self.world, self.now = world, 0
        self.jobs = {job.id: job for job in world.jobs}
        self.agents = {agent.id: agent for agent in world.agents}
        self.steps, self.tasks, self.finished = [], [], Counter()
        self.first_start = {}
        self._random = random.Random(world.seed)
        self._arrivals = deque(sorted(world.jobs, key=lambda job: job.submitted))
        self._work, self._waiting, self._live = {}, {}, {}
        self._idle = {agent.id: agent.total for agent in world.agents}
        self._offered, self._offers_due = {}, {}
        self._shares = Shares(dict(world.shares))

    def run(self, until=math.inf, until_start_of=None):
        """Runs until nothing more can happen, or until that time, or until that job has started."""
        while (now := self._next_event()) < until and until_start_of not in self.first_start:
            self.now = now
            self._end_tasks()
            while self._arrivals and self._arrivals[0].submitted <= now:
                job = self._arrivals.popleft()
                self._enqueue(job, [job.work] * job.instances)
            for agent_id in [agent_id for agent_id, due in self._offers_due.items() if due <= now]:
                self._offered[agent_id] = self._idle[agent_id]
                del self._offers_due[agent_id]
            # A job that changes makes its pool stale, so the scheduler decides again at once.
            while self._decide():
                assert len(self.steps) < _MOST_STEPS, "the pool never comes to rest"
        return self

    def _next_event(self):
        arrival = self._arrivals[0].submitted if self._arrivals else math.inf
        return min([arrival, *self._offers_due.values(), *(task.stops for task in self._live)])

    def _enqueue(self, job, work):
        self._work.setdefault(job.id, []).extend(work)
        self._waiting[job.id] = job.waiting(len(self._work[job.id]))

    def _end_tasks(self):
        for task in [task for task in self._live if task.stops <= self.now]:
            del self._live[task]
            self._idle[task.agent_id] = self._idle[task.agent_id] + task.job.needs
            self._ask_for_offer(task.agent_id)
            if task.work_left:
                self._enqueue(task.job, [task.work_left])
            else:
                self.finished[task.job.id] += 1

    def _ask_for_offer(self, agent_id):
        if self.world.has_offers and self._offered.get(agent_id, Counter()) != self._idle[agent_id]:
            self._offers_due.setdefault(agent_id, self.now + self._random.randint(1, 4) * OFFER_SECONDS / 4)

    def situation(self):
        held = Counter()
        for task in self._live:
            held[task.job.user] += weight_of(task.job.needs)
        self._shares.advance(self.now, held, self.world.half_life)
        machines = []
        for agent in self.world.agents:
            idle = dict(self._idle[agent.id])
            free = dict(self._offered.get(agent.id, {})) if self.world.has_offers else idle
            machines.append(Machine(Room(agent.id, free, {"zone": agent.zone}), idle, dict(agent.total)))
        waiting = list(self._waiting.values())
        users = {job.user for job in waiting}
        limits = {user: limit for user, limit in self.world.limits.items() if user in users}
        running, passed = list(self._live.values()), self.steps[-1].decision.passed if self.steps else {}
        return Situation(waiting, running, machines, self.now, self._shares.used, limits, passed)

    def _decide(self):
        """Makes one decision and carries it out. Returns whether any job has changed."""
        decision = decide(situation := self.situation())
        self.steps.append(Step(situation, decision))
        for victim, _ in decision.preempted:
            self._preempt(victim)
        for job, agent_ids in decision.starts:
            for agent_id in agent_ids:
                self._launch(self.jobs[job.job_id], agent_id)
        wanted = {agent_id for _, agent_ids in decision.claims for agent_id in agent_ids}
        if not decision.is_cut_short:
            self._offered = {each: offer for each, offer in self._offered.items() if each in wanted}
        for agent_id in sorted(wanted):
            self._ask_for_offer(agent_id)
        return bool(decision.starts or decision.preempted)

    def _preempt(self, victim):
        for task in self._live:
            if task.job.id == victim.job_id and (task.job.gang or task.number == victim.number):
                stops = min(task.stops, self.now + task.job.grace)
                task.work_left += task.stops - stops
                task.stops, task.is_leaving = stops, True
                self._live[task] = task.running()

    def _launch(self, job, agent_id):
        work = self._work[job.id].pop()
        if self._work[job.id]:
            self._waiting[job.id] = job.waiting(len(self._work[job.id]))
        else:
            del self._waiting[job.id]
        task = Task(job, len(self.tasks), agent_id, self.now, self.now + min(work, job.longest_run))
        self.tasks.append(task)
        self._live[task] = task.running()
        self._idle[agent_id] = self._idle[agent_id] - job.needs
        # Mesos takes back what a launch leaves of an offer.
        self._offered.pop(agent_id, None)
        self.first_start.setdefault(job.id, self.now)


def some_agents(rng, most=6):
    sizes = [rng.choice((1, 2, 4, 4, 8)) for _ in range(rng.randint(1, most))]
    return [
        Agent(f"m{n}", gpus, gpus * rng.choice((2, 4)) + 2, rng.choice(("east", "west")))
        for n, gpus in enumerate(sizes)
    ]


def some_job(rng, name, agents, users, submitted, with_deadlines):
    """Returns a job of any kind. `with_deadlines` is the chance that it has a deadline."""
    kind, work = rng.choices(("one", "sweep", "gang"), (6, 2, 2))[0], rng.randint(20, 400)
    return Job(
        name,
        rng.choice(users),
        submitted,
        gpus=min(rng.choice((0, 1, 1, 1, 1, 2, 2, 3, 4, 8)), max(agent.gpus for agent in agents)),
        cpus=rng.choice((1, 1, 1, 2, 4)),
        rank=rng.choices((HIGH, NORMAL, LOW), (1, 6, 3))[0],
        instances=1 if kind == "one" else rng.randint(2, 4),
        gang=kind == "gang",
        spread=rng.random() < 0.2,
        zone=rng.choice(("east", "west")) if rng.random() < 0.2 else None,
        avoids=frozenset([rng.choice(agents).id] if rng.random() < 0.08 else []),
        work=work,
        deadline=round(work * rng.choice((0.8, 1, 1.5, 3))) if rng.random() < with_deadlines else None,
        grace=rng.choice((0, 3, 10, 30)),
    )


def some_world(seed, jobs=36):
    """Returns a world with a little of everything, in which jobs come about as fast as they can be run."""
    rng = random.Random(seed)
    agents, users = some_agents(rng), ["ann", "bob", "cy", "di"][: rng.randint(1, 4)]
    gap = rng.choice((150, 400, 800)) / sum(agent.gpus for agent in agents)
    with_deadlines, now, stream = rng.choice((0, 0.6, 1, 1)), 0, []
    for number in range(jobs):
        now += rng.randint(1, math.ceil(2 * gap))
        stream.append(some_job(rng, f"j{number}", agents, users, now, with_deadlines))
    limits = {user: rng.choice((2, 4, 6, 8)) for user in users if rng.random() < 0.4}
    shares = {user: rng.choice((0, 0, 500, 20_000)) for user in users}
    return World(agents, stream, limits, shares, rng.choice((600, 86400)), seed % 3 == 0, seed)
