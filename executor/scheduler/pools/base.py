"""What the scheduler asks of a place that runs tasks, and what all such places do alike.

A pool's methods are called on the scheduler's one deciding thread, and must not block, unless they say
otherwise. Its own threads hand their news to that thread with `Board.post`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from executor.config import Config
from executor.job.model import Job
from executor.mesos.wire import TaskStatus
from executor.scheduler.policy import placement
from executor.scheduler.policy.decision import Decision
from executor.scheduler.policy.instance import ENDING_STATES, Agent, Fate, Instance, ending_of
from executor.scheduler.policy.placement import Demand
from executor.scheduler.policy.situation import Machine, Situation
from executor.scheduler.protocol import FileEntry
from executor.scheduler.store.active import ActiveJob, Shun
from executor.scheduler.store.database import Database
from executor.scheduler.store.records import Login, StoredJob
from executor.scheduler.store.secrets import Seal
from isolators.base import log, storage
from isolators.errors import Failure, one_line

SHUN_SECONDS = 60.0
_MISFIRE_PAUSE = 1.0

Launcher = Callable[[ActiveJob, Sequence[str]], None]
"""Launches a job's next waiting instances, one on each of these agents."""


class Board(Protocol):
    """What a pool may use of the scheduler."""

    state_dir: str
    config: Config
    database: Database
    seal: Seal

    def post(self, work: Callable[[], object]) -> None:
        """Has the deciding thread do `work`. Any thread may call this."""

    def add(self, stored: StoredJob, keys: bytes, sealed: bytes | None = None) -> StoredJob:
        """Stores a new job, puts it in the queue, and returns it with its place there."""

    def touch(self, job: ActiveJob) -> None:
        """Notes that a job has changed, so that the change is recorded."""

    def is_followed(self, job_id: str) -> bool:
        """Whether another job waits for this one's success."""

    def when_saved(self, effect: Callable[[], object]) -> None:
        """Does `effect` once all changes so far are on disk."""

    def set_fact(self, name: str, value: object) -> None:
        """Stores a value with the next changes, or removes it if it is None."""


class Files(Protocol):
    """The folder of one attempt, with its `stdout`, `stderr` and `sandbox`. These calls block."""

    def size(self, path: str) -> int: ...

    def read(self, path: str, offset: int) -> bytes:
        """Returns some bytes from the offset on. The answer is empty only at the end of the file."""

    def download(self, path: str) -> Iterator[bytes]: ...

    def entries(self, path: str) -> list[FileEntry]: ...

    def close(self) -> None: ...


class Pool(ABC):
    """One place that runs tasks, with the unfinished jobs that are meant for it."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self.jobs: dict[str, ActiveJob] = {}
        self.live: dict[str, ActiveJob] = {}
        """The jobs that have a task here now."""
        self.is_stale = True
        """Whether something has happened that calls for a new decision."""
        self.problem: Failure | None = None
        """Why no task can be launched just now."""
        self.out_of_use = ""
        """Names the GPUs that no job can have just now, where the pool knows them."""
        self.login = Login()
        self.paused_until = self._last_news = 0.0

    @property
    @abstractmethod
    def knows_its_machines(self) -> bool: ...

    @abstractmethod
    def machines(self, now: float) -> list[Machine]: ...

    @abstractmethod
    def adopt(self, job: ActiveJob) -> None:
        """Takes up the tasks that an earlier scheduler has launched for the job."""

    @abstractmethod
    def launcher(self, stored: StoredJob, job: Job) -> Launcher:
        """`job` has its secrets. The result is kept for the job's further instances."""

    @abstractmethod
    def as_prefetch(self, job: Job, machine: Machine) -> tuple[Job, Demand]:
        """Returns a job that only fetches, made to run on that machine, and the room that it takes."""

    @abstractmethod
    def after_decision(self, situation: Situation, decision: Decision) -> None: ...

    @abstractmethod
    def tend(self) -> None:
        """Does what the jobs' states and the time call for, such as stopping tasks. It is called often."""

    @abstractmethod
    def close(self) -> None:
        """Gives back what the pool holds, before the scheduler exits. This may block for a few seconds."""

    def is_ready_for(self, job: ActiveJob) -> bool:
        return True

    def has_released(self, job: ActiveJob, instance: Instance) -> bool:
        """Whether a task that has yet to report its end has given its room back already."""
        return False

    def on_bad_gpu(self, job: ActiveJob, instance: Instance, why: str) -> None:
        """Is told that one of the job's tasks has ended because a GPU was not fit for use."""
        return

    def take_login(self, login: Login) -> None:
        """Is told the credential that the scheduler's own user has just shown."""
        return

    def _has_choice(self, job: ActiveJob) -> bool:
        """Whether an agent that has not just failed the job could hold it."""
        others = (each for each in self.machines(time.time()) if each.room.agent_id not in job.shuns)
        return any(placement.room_for(job.stored.demand, each.with_room(each.total)) for each in others)

    def avoided_by(self, job: ActiveJob) -> frozenset[str]:
        if not job.shuns:
            return frozenset()
        job.shuns = {agent: shun for agent, shun in job.shuns.items() if time.monotonic() < shun.until}
        has_choice = self._has_choice(job)
        return frozenset(agent for agent, shun in job.shuns.items() if shun.is_absolute or has_choice)

    def _shun(self, job: ActiveJob, agent: Agent, fate: Fate, has_run: bool) -> None:
        # The host's quarantine already keeps a task off a GPU that has failed under it.
        if fate in (Fate.GPU_FAULT, Fate.HOST) and not (agent.id == placement.HOST and has_run):
            job.shuns[agent.id] = Shun(time.monotonic() + SHUN_SECONDS, fate is Fate.GPU_FAULT)

    def hear(self, job: ActiveJob, status: TaskStatus) -> Fate | None:
        """Applies a status of one of the job's tasks. If that ends the attempt, its fate is returned."""
        if (instance := job.progress.current(status)) is None or instance.agent is None:
            return None
        said = f": {one_line(status.message)}" if status.message else ""
        log.info("%s: %s%s", status.task_id.value, status.state, said)
        self.board.touch(job)
        if status.state not in ENDING_STATES:
            job.progress.on_status(status, min(status.timestamp or time.time(), time.time()))
            return None
        # The first failure decides a gang's, so ends must stay in order if the clock is set back.
        self._last_news = storage.later_than(self._last_news)
        is_timed = status.timestamp and not job.stored.gang and (instance.started or 0) < status.timestamp
        ending = ending_of(
            status, instance, min(status.timestamp or 0, self._last_news) if is_timed else self._last_news
        )
        self._shun(job, instance.agent, ending.fate, instance.has_run)
        if ending.fate is Fate.GPU_FAULT:
            self.on_bad_gpu(job, instance, ending.message)
        if ending.fate is Fate.MISFIRE:
            self.paused_until = time.monotonic() + _MISFIRE_PAUSE
        job.progress.end(instance, ending, ending.fate is Fate.HOST and self._has_choice(job))
        return ending.fate
