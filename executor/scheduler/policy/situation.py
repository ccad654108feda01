"""What the queue's order is decided from: the jobs that wait, the tasks that run, and the machines."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from executor.scheduler.policy.amounts import GPU_MEMORY, Amounts
from executor.scheduler.policy.placement import Demand, Room

PRIORITIES = "high", "normal", "low"
"""A job's rank is the index of its priority here."""
LOW = PRIORITIES.index("low")

# A task with no GPU still counts a little towards its user's share, so that such tasks take turns too.
_WEIGHT_OF_A_TASK = 0.01
# Under Mesos it is not known beforehand how large a share's GPU is.
_USUAL_GPU_MIB = 40 << 10


def gpus_of(needs: Amounts) -> float:
    return needs.get("gpus", 0) + needs.get(GPU_MEMORY, 0) / _USUAL_GPU_MIB


def weight_of(needs: Amounts) -> float:
    """Returns what a task counts for in its user's share, for each second that it runs."""
    return gpus_of(needs) + _WEIGHT_OF_A_TASK


class Waiting(NamedTuple):
    """A job that has instances ready to start."""

    job_id: str
    user: str
    rank: int
    submitted: float
    demand: Demand
    instances: int
    gpus: float
    """The GPUs of one instance."""
    seconds: float
    """The longest that an instance can hold its room, by its deadline and its grace. It may be infinite."""
    avoids: frozenset[str]
    """The agents that the job must not have just now."""
    shape: str
    """Jobs of one shape fit in the same places, so a decision tries each shape only until it has failed."""

    @classmethod
    def of(
        cls,
        job_id: str,
        user: str,
        rank: int,
        submitted: float,
        demand: Demand,
        instances: int = 1,
        seconds: float = math.inf,
        avoids: frozenset[str] = frozenset(),
    ) -> "Waiting":
        shape = repr((demand.needs, demand.constraints, demand.gang and instances, sorted(avoids)))
        gpus = demand.needs.get("gpus", 0)
        return cls(job_id, user, rank, submitted, demand, instances, gpus, seconds, avoids, shape)

    @property
    def at_once(self) -> int:
        """How many instances must have room together."""
        return self.instances if self.demand.gang else 1


class Running(NamedTuple):
    """A task that holds its room."""

    job_id: str
    number: int
    user: str
    rank: int
    agent_id: str
    needs: Amounts
    started: float
    ends: float = math.inf
    """When the task's deadline and grace will be over."""
    is_leaving: bool = False
    """Whether the task has been told to stop."""
    is_in_a_gang: bool = False


class Machine(NamedTuple):
    """One agent, or the scheduler's own host."""

    room: Room
    """Its `free` is what a task can be started on this moment. Under Mesos, that is the offers in hand."""
    idle: Amounts
    """All that nobody is using. It includes what is free."""
    total: Amounts
    images: Collection[str] = ()
    """The labels of the images that have run here."""

    def with_room(self, amounts: Amounts) -> Room:
        room = self.room
        return Room(room.agent_id, amounts, room.attributes, maintenance_in=room.maintenance_in)


class Situation(NamedTuple):
    waiting: Collection[Waiting]
    running: Sequence[Running]
    machines: Sequence[Machine]
    now: float
    shares: Mapping[str, float] = {}
    """The GPU-seconds that each user has had of late."""
    most_gpus: Mapping[str, int] = {}
    """The GPUs that a user may hold at once. A user who is not listed has no limit."""
    passed: Mapping[str, float] = {}
    """For each job that later jobs have passed, the time when that began, as the last decision gave it."""
