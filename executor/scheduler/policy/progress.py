"""A job's state machine: what waits, what runs, and what becomes of an instance that ends. No I/O.

    waiting -> launching -> starting -> running -> ended -> finished, failed or killed
       ^-------------------------------------------/

The instances of a gang leave `ended` together; any other instance is a gang of one.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Protocol

from msgspec.structs import replace

from executor.mesos.wire import TaskStatus
from executor.scheduler.policy.instance import (
    ENDING_STATES,
    FINAL,
    LIVE,
    Agent,
    Ending,
    Fate,
    Instance,
    State,
    ending_of,
    stopped,
    task_id_of,
)

# Moves and misfires cost no retry, so they have limits: a task may bring down each agent that it meets.
MAX_MOVES = 10
MAX_MISFIRES = 30

_LIVE_STATES = {"TASK_STARTING": State.STARTING, "TASK_RUNNING": State.RUNNING, "TASK_KILLING": State.RUNNING}
_FINAL_STATES = {Fate.FINISHED: State.FINISHED, Fate.KILLED: State.KILLED, Fate.PREEMPTED: State.KILLED}


class Terms(Protocol):
    """The keys of a job that its progress depends on."""

    @property
    def instances(self) -> int: ...

    @property
    def gang(self) -> bool: ...

    @property
    def retries(self) -> int: ...


class Progress:
    """The states of a job's instances, and the rules by which launches and statuses change them."""

    def __init__(self, job_id: str, job: Terms, stored: Mapping[int, Instance]) -> None:
        self.job_id, self._job = job_id, job
        self.instances = [stored.get(number) or Instance(number) for number in range(job.instances)]
        self.counts = Counter(instance.state for instance in self.instances)
        self.live = {instance.number: instance for instance in self.instances if instance.state in LIVE}
        self._queue = [instance.number for instance in self.instances if instance.state is State.WAITING]
        self._changed: dict[int, Instance] = {}
        self._is_doomed = job.gang and any(map(_spoils_its_gang, self.instances))

    @property
    def waiting(self) -> int:
        return self.counts[State.WAITING]

    @property
    def is_over(self) -> bool:
        return sum(self.counts[state] for state in FINAL) == len(self.instances)

    @property
    def has_launched(self) -> bool:
        return any(instance.attempt for instance in self.instances)

    @property
    def to_kill(self) -> Iterable[Instance]:
        return [each for each in self.live.values() if self.is_leaving(each)]

    def is_leaving(self, instance: Instance) -> bool:
        return bool(self._is_doomed or instance.is_stopping or instance.preempted_by)

    @property
    def is_stopping(self) -> bool:
        """Whether all that is left of the job has been asked to stop."""
        return bool(self.live) and not self.waiting and all(each.is_stopping for each in self.live.values())

    def deciding(self) -> Instance:
        """Returns the instance whose exit code is the job's.

        In a gang that is the first to fail, since its failure brings on the others."""
        ranks = {State.FAILED: 0, State.KILLED: 1}
        return min(
            self.instances,
            key=lambda i: (ranks.get(i.state, 2), i.ending.at if self._job.gang and i.ending else 0),
        )

    def take_changes(self) -> list[Instance]:
        changed, self._changed = self._changed, {}
        return list(changed.values())

    def _enter(self, instance: Instance, state: State) -> None:
        self.counts[instance.state] -= 1
        self.counts[state] += 1
        instance.state, self._changed[instance.number] = state, instance
        if state in LIVE:
            self.live[instance.number] = instance
        else:
            self.live.pop(instance.number, None)
        if state is State.WAITING:
            heapq.heappush(self._queue, instance.number)

    def launch_next(self, agent: Agent, now: float) -> Instance:
        while (instance := self.instances[heapq.heappop(self._queue)]).state is not State.WAITING:
            pass
        instance.attempt += 1
        instance.agent, instance.launched = agent, now
        instance.offsets, instance.has_run, instance.ending = None, False, None
        instance.started, instance.gpus, instance.ports, instance.published = None, [], {}, []
        instance.healthy = instance.trouble = instance.preempted_by = None
        self._enter(instance, State.LAUNCHING)
        return instance

    def current(self, status: TaskStatus) -> Instance | None:
        """Returns the instance that the status is about, or None if the status is of an attempt that is past.

        An attempt that was given up for lost counts again if nothing has been launched in its place."""
        number = status.task_id.value.removeprefix(f"{self.job_id}.").partition(".")[0]
        if not (number.isdecimal() and int(number) < len(self.instances)):
            return None
        instance = self.instances[int(number)]
        if status.task_id.value != task_id_of(self.job_id, instance):
            return None
        was_lost = instance.state is State.WAITING and instance.ending and instance.ending.fate is Fate.LOST
        is_back = was_lost and not self._job.gang and status.state in (*_LIVE_STATES, "TASK_FINISHED")
        return instance if instance.state in LIVE or is_back else None

    def on_status(self, status: TaskStatus, now: float) -> None:
        if (instance := self.current(status)) is None:
            return
        if status.state in ENDING_STATES:
            self.end(instance, ending_of(status, instance, now))
        elif state := _LIVE_STATES.get(status.state):
            if instance.offsets is None and status.label("stdout_offset"):
                instance.offsets = {n: int(status.label(f"{n}_offset") or 0) for n in ("stdout", "stderr")}
                self._changed[instance.number] = instance
            if status.healthy not in (None, instance.healthy):
                instance.healthy, self._changed[instance.number] = status.healthy, instance
            if status.label("unkillable"):
                instance.trouble, self._changed[instance.number] = status.message, instance
            if instance.state not in (state, State.RUNNING):
                if state is State.RUNNING:
                    instance.started = instance.started or now
                    instance.gpus = uuids.split(",") if (uuids := status.label("gpus")) else instance.gpus
                    instance.published = ports.split(",") if (ports := status.label("published")) else []
                instance.has_run |= state is State.RUNNING
                instance.ending = None
                self._enter(instance, state)

    def end(self, instance: Instance, ending: Ending, can_move: bool = False) -> None:
        """Records the end of an instance's attempt, and decides whether the instance runs again.

        `can_move` says that another agent could take a task that this agent has failed to start."""
        instance.ending = ending
        self._enter(instance, State.ENDED)
        if not self._job.gang:
            self._judge([instance], can_move)
        elif self.live:
            self._is_doomed |= _spoils_its_gang(instance)
        else:
            self._is_doomed = False
            self._judge(self.instances, can_move)

    def _judge(self, gang: list[Instance], can_move: bool) -> None:
        ended = [(member, member.ending) for member in gang if member.ending]
        culprit, ending = min(ended, key=lambda pair: list(Fate).index(pair[1].fate))
        is_stopping = any(member.is_stopping for member in gang)
        allowance = None if is_stopping else self._allowance(culprit, ending.fate, can_move)
        for member, own in ended:
            if allowance:
                setattr(member, allowance, getattr(member, allowance) + 1)
            is_again = allowance is not None
            self._enter(member, State.WAITING if is_again else _FINAL_STATES.get(own.fate, State.FAILED))

    def _allowance(self, culprit: Instance, fate: Fate, can_move: bool) -> str | None:
        """Returns the name of the instance's counter that another attempt is charged to.

        Returns "" if the attempt is free, and None if there is to be no other attempt."""
        if fate in (Fate.FINISHED, Fate.KILLED, Fate.INVALID):
            return None
        if fate is Fate.PREEMPTED or (fate is Fate.GPU_FAULT and not culprit.has_run):
            return ""
        if fate in (Fate.GPU_FAULT, Fate.LOST) and culprit.moves < MAX_MOVES:
            return "moves"
        never_began = fate is Fate.MISFIRE or (fate is Fate.HOST and can_move and not culprit.has_run)
        if never_began and culprit.misfires < MAX_MISFIRES:
            return "misfires"
        return "retries" if culprit.retries < self._job.retries else None

    def _end_waiting(self, instance: Instance, ending: Ending) -> None:
        # An ending with no time belongs to no attempt.
        instance.ending = replace(ending, at=0)
        self._enter(instance, _FINAL_STATES.get(ending.fate, State.FAILED))

    def stop(self, number: int | None = None, grace: float | None = None, by: str | None = None) -> None:
        """Stops one instance or all, for good. A gang cannot do without a member, so it stops whole.

        If several graces are asked for, the shortest stands. `by` is None for the job's own user."""
        for instance in self.instances if number is None or self._job.gang else [self.instances[number]]:
            if instance.state is State.WAITING:
                self._end_waiting(instance, stopped(by, " while it waited"))
            elif instance.state not in FINAL:
                graces = (each for each in (grace, instance.grace) if each is not None)
                instance.stopped_by = instance.stopped_by if instance.is_stopping else by
                instance.is_stopping, instance.grace = True, min(graces, default=None)
                self._changed[instance.number] = instance

    def preempt(self, number: int, needed_by: str) -> None:
        """Stops a live instance, or its whole gang, so that it waits again and spends no retry."""
        for instance in self.live.values() if self._job.gang else [self.live[number]]:
            instance.preempted_by, self._changed[instance.number] = needed_by, instance

    def retry(self, numbers: Iterable[int]) -> None:
        """Queues those of the instances that failed or were killed again, with all of their retries.

        A gang is queued whole."""
        chosen = [each for n in numbers if (each := self.instances[n]).state in (State.FAILED, State.KILLED)]
        for instance in self.instances if self._job.gang and chosen else chosen:
            instance.retries = instance.moves = instance.misfires = 0
            instance.is_stopping, instance.grace, instance.stopped_by = False, None, None
            self._enter(instance, State.WAITING)

    def adopt(self, newer: Instance) -> None:
        """Takes over an instance as the scheduler has recorded it. This is for a command, which only
        watches."""
        self.counts[self.instances[newer.number].state] -= 1
        self.counts[newer.state] += 1
        self.instances[newer.number] = newer
        if newer.state in LIVE:
            self.live[newer.number] = newer
        else:
            self.live.pop(newer.number, None)

    def abandon(self, ending: Ending) -> None:
        """Ends every instance with `ending`, for good. The caller knows that none of its tasks still runs."""
        self.cancel(ending)
        for instance in list(self.live.values()):
            instance.is_stopping = True
            self.end(instance, ending)

    def cancel(self, ending: Ending) -> None:
        """Ends the waiting instances with `ending`. Those that are live go on."""
        for instance in self.instances:
            if instance.state is State.WAITING:
                self._end_waiting(instance, ending)


def _spoils_its_gang(instance: Instance) -> bool:
    return instance.state is State.ENDED and bool(
        instance.ending and instance.ending.fate is not Fate.FINISHED
    )
