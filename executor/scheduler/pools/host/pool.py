"""The scheduler's own host, as a place to run tasks."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from executor import cleanup
from executor.job import templates
from executor.job.model import Job
from executor.job.owner import Owner
from executor.mesos.wire import TaskStatus
from executor.results.room import shortage
from executor.scheduler.policy.amounts import Amounts, minus, rounded_down
from executor.scheduler.policy.decision import Decision
from executor.scheduler.policy.instance import Agent, Fate, Instance, task_id_of
from executor.scheduler.policy.placement import HOST, SOME_GPUS, Demand, Room
from executor.scheduler.policy.situation import LOW, Machine, Situation, Waiting
from executor.scheduler.pools.base import Board, Launcher, Pool
from executor.scheduler.pools.host import demand
from executor.scheduler.pools.host.promises import Promises
from executor.scheduler.pools.host.spares import Spares
from executor.scheduler.pools.host.supervisor import RELEASED, Orders
from executor.scheduler.pools.host.survey import Survey, take_survey
from executor.scheduler.pools.host.tasks import HostTask, local_id_of, workspace_of
from executor.scheduler.pools.instances import Instances, gang_variables
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.records import StoredJob
from isolators.base import storage
from isolators.base.child import wait_readable
from isolators.errors import Failure
from isolators.gpu import allocator
from isolators.gpu.inventory import gpu_list
from isolators.gpu.inventory.occupancy import Notes
from isolators.gpu.model import Gpu
from isolators.gpu.request import GpuRequest
from isolators.leasing.leases import Leases, packed

_SURVEY_SECONDS, _OCCUPANT_SECONDS, _RECOVERY_SECONDS = 60.0, 3.0, 5.0
_REWATCH_SECONDS, _LAUNCH_SECONDS = 30.0, 1.0


class HostPool(Pool):
    """Counts this host's GPUs by their leases, and starts a supervisor for each task."""

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._agent = Agent(HOST, hostname := os.uname().nodename, f"{hostname}:0")
        self._tasks: dict[str, HostTask] = {}
        self._released = set[str]()
        """The ids of the tasks that have succeeded, and whose supervisors are listing their files."""
        self._promises, self._spares = Promises(board.state_dir), Spares()
        self.survey: Survey | None = None
        self.surveyed_at, self._recovery_due, self._is_surveying = 0.0, 0.0, False
        self._units: list[Gpu] = []
        """The healthy GPUs, as the last call of `machines` found them."""
        self._unheld: set[str] = set()
        self._free: list[Gpu] = []
        self._shared: list[Gpu] = []
        self._shares, self._occupied = Counter[str](), set[str]()
        self._crowded = set[str]()
        self._some_gpus = set[str]()
        self._ports: dict[str, Amounts] = {}
        """The host's ports that are counted, by the id of each job that needs some."""
        self._surveyed_with = board.config.gpu
        threading.Thread(target=self._watch_leases, daemon=True).start()

    def _watch_leases(self) -> None:
        """Calls for a decision whenever a lease changes. The folders to watch change if sharing begins."""
        while True:
            with suppress(OSError):
                changes, until = Leases(self.board.state_dir).watch(), time.monotonic() + _REWATCH_SECONDS
                while wait_readable(changes, until - time.monotonic()):
                    os.read(changes, 1 << 16)
                    self.board.post(partial(setattr, self, "is_stale", True))
                os.close(changes)
                continue
            time.sleep(_REWATCH_SECONDS)

    def look_again(self) -> None:
        """Has the GPUs listed afresh, unless that is under way."""

        def note(survey: Survey) -> None:
            self.survey, self.surveyed_at, self._is_surveying = survey, time.monotonic(), False
            self.is_stale = True

        def work() -> None:
            self.board.post(partial(note, take_survey(self.board.config, self.board.state_dir)))

        if not self._is_surveying:
            self._is_surveying, self._surveyed_with = True, self.board.config.gpu
            threading.Thread(target=work, daemon=True).start()

    @property
    def knows_its_machines(self) -> bool:
        return self.survey is not None

    def _live_instances(self) -> Iterator[tuple[ActiveJob, Instance]]:
        return ((job, instance) for job in self.live.values() for instance in job.progress.live.values())

    def has_released(self, job: ActiveJob, instance: Instance) -> bool:
        # The room is kept until the job's end is known if another job follows it, and so may be next.
        return task_id_of(job.id, instance) in self._released and not self.board.is_followed(job.id)

    def _count(self, gpus: Collection[Gpu], shared: Collection[Gpu] = ()) -> Amounts:
        """Counts the whole `gpus`. A share must fit in one GPU, so only the emptiest of `shared` adds a
        part."""

        def among(uuids: Collection[str] | None) -> float:
            parts = (1 - self._shares[g.uuid] / g.memory for g in shared if uuids is None or g.uuid in uuids)
            whole = sum(uuids is None or gpu.uuid in uuids for gpu in gpus)
            return whole + min(max(rounded_down(max(parts, default=0)), 0), 0.999)

        return {
            "gpus": among(None),
            **{name: among(demand.choices_of({name: 1})) for name in self._some_gpus},
        }

    def machines(self, now: float) -> list[Machine]:
        survey, state_dir = self.survey or Survey(), self.board.state_dir
        self._ports = {job_id: ports for job_id, ports in self._ports.items() if job_id in self.jobs}
        total: Amounts = {
            **demand.besides_gpus(),
            **{name: 1 for names in self._ports.values() for name in names},
        }
        gpus = demand.units_of(survey, gpu_list.with_new_faults(survey.gpus, state_dir))
        self._promises.look(set(map(local_id_of, self._tasks)))
        taken, self._shares, free = set(self._promises.held), self._promises.shares.copy(), total
        for job, instance in self._live_instances():
            if self.has_released(job, instance):
                continue
            if job.stored.gpu_memory:
                self._shares.update(dict.fromkeys(instance.gpus, job.stored.gpu_memory))
            else:
                taken.update(instance.gpus)
            free = minus(free, job.stored.demand.needs)
        noted = Notes(state_dir).all()
        self._occupied = noted.keys() - taken - self._shares.keys()
        # Another's process on a shared GPU leaves less of it than its shares do.
        self._crowded = {uuid for uuid in noted if 0 < self._shares[uuid] < noted[uuid].memory}
        self._shares |= {uuid: noted[uuid].memory for uuid in self._crowded}
        self._units = [
            gpu
            for gpu in gpus
            if gpu.uuid not in self._occupied and not allocator.objection(gpu, lambda _: None)
        ]
        self.out_of_use = ", ".join(
            f"GPU {gpu.label} is "
            + (
                "drained"
                if gpu.drained
                else "occupied"
                if gpu.uuid in self._occupied | self._crowded
                else "faulty"
            )
            for gpu in gpus
            if gpu not in self._units or gpu.uuid in self._crowded
        )
        self._unheld = {gpu.uuid for gpu in self._units} - taken - self._shares.keys()
        awaited = {uuid for lease in self._promises.earlier for uuid in lease.awaited}
        self._free = [gpu for gpu in self._units if gpu.uuid in self._unheld - awaited]
        self._shared = [gpu for gpu in self._units if gpu.uuid in self._shares.keys() - taken - awaited]
        free = {**free, **self._count(self._free, self._shared)}
        room = Room(HOST, free, demand.attributes_of(survey))
        return [Machine(room, free, {**total, **self._count(self._units)})]

    def _new_task(self, job: ActiveJob, task_id: str) -> HostTask:
        def hear(status: TaskStatus) -> None:
            if status.label(RELEASED):
                self._released.add(task_id)
                self.is_stale = True
            elif fate := self.hear(job, status):
                del self._tasks[task_id]
                self._released.discard(task_id)
                self._promises.withdraw_from_task(local_id_of(task_id))
                if fate in (Fate.GPU_FAULT, Fate.HOST):
                    self.look_again()

        self._tasks[task_id] = HostTask(
            self.board.state_dir, task_id, self._spares, lambda s: self.board.post(partial(hear, s))
        )
        return self._tasks[task_id]

    def adopt(self, job: ActiveJob) -> None:
        self._some_gpus.update(name for name in job.stored.demand.needs if name.startswith(SOME_GPUS))
        if ports := demand.ports_in(job.stored.demand.needs):
            self._ports[job.id] = ports
        for instance in job.progress.live.values():
            self._new_task(job, task_id_of(job.id, instance)).start()

    def _choose(self, needs: Amounts, count: int) -> list[list[str]] | None:
        """Takes free GPUs for `count` instances. Returns None if an earlier launch has had those that
        suit."""
        each, choices = int(needs.get("gpus", 0)), demand.choices_of(needs)
        free = [gpu for gpu in self._free if choices is None or gpu.uuid in choices]
        if len(free) < each * count:
            return None
        sets = []
        for _ in range(count):
            links = self.survey.links if self.survey and 1 < each < len(free) else []
            sets.append([gpu.uuid for gpu in allocator.best_connected(free, each, links)])
            free = [gpu for gpu in free if gpu.uuid not in sets[-1]]
            self._free = [gpu for gpu in self._free if gpu.uuid not in sets[-1]]
        return sets

    def _choose_shares(self, needs: Amounts, memory: int, count: int) -> list[list[str]]:
        """Takes a share for each of `count` instances, or for as many as the GPUs really have room for."""
        choices, sets = demand.choices_of(needs), []
        for _ in range(count):
            suiting = [gpu for gpu in (*self._shared, *self._free) if choices is None or gpu.uuid in choices]
            fitting = [gpu for gpu in suiting if self._shares[gpu.uuid] + memory <= gpu.memory]
            for gpu in packed(fitting, self._shares)[:1]:
                self._shares[gpu.uuid] += memory
                self._shared = [*{*self._shared, gpu}]
                self._free = [each for each in self._free if each is not gpu]
                sets.append([gpu.uuid])
        return sets

    def launcher(self, stored: StoredJob, job: Job) -> Launcher:
        needs, state_dir = stored.demand.needs, self.board.state_dir
        if job.gpus.count is None:
            job = replace(job, gpus=GpuRequest(int(needs["gpus"]), (), job.gpus.capabilities))
        instances = Instances(job, stored.id, resumes_by_name=True)
        choices = demand.choices_of(needs)

        def launch(active: ActiveJob, agents: Sequence[str]) -> None:
            if stored.gpu_memory:
                sets = self._choose_shares(needs, stored.gpu_memory, len(agents))
            else:
                sets = self._choose(needs, len(agents)) or []
            # An earlier launch of this decision has had the GPUs, and has itself called for the next
            # decision.
            if not sets or (job.gang and len(sets) < len(agents)):
                return
            # One call finds all the ports, so that no two instances get the same.
            names = [f"{n} {name}" for n in range(len(sets)) for name in job.ports]
            ports, first = templates.free_ports([*names, *["gang"] * job.gang]), None
            for nth, uuids in enumerate(sets):
                instance = active.progress.launch_next(self._agent, time.time())
                instance.gpus, instance.ports = uuids, {name: ports[f"{nth} {name}"] for name in job.ports}
                task_id = task_id_of(stored.id, instance)
                keys, checkpoint = instances.keys_of(instance.number, first := first or task_id)
                if job.gang:
                    keys["env"] = gang_variables(job, instance.number, "127.0.0.1", ports["gang"]) | keys.get(
                        "env", {}
                    )
                orders = Orders(
                    task_id=task_id,
                    local_id=local_id_of(task_id),
                    state_dir=state_dir,
                    workspace=workspace_of(state_dir, task_id),
                    job=keys,
                    owner=Owner(stored.submitter, None, "gpuexec submit", stored.labels),
                    ports=instance.ports,
                    config=stored.surroundings.config,
                    path=stored.surroundings.variables.get("PATH"),
                    visible_gpus=None if choices is None else list(choices),
                    checkpoint=checkpoint,
                    only_fetches=stored.prefetch is not None,
                    code_archive=job.project.archive if job.project and stored.has_own_archive else None,
                    submitter=stored.account if stored.is_confined else None,
                )
                if uuids:
                    self._promises.promise_to_task(
                        orders.local_id, f"{task_id} of {stored.submitter}", uuids, stored.gpu_memory
                    )
                self.board.when_saved(partial(self._new_task(active, task_id).start, orders))

        return launch

    def as_prefetch(self, job: Job, machine: Machine) -> tuple[Job, Demand]:
        return job, Demand({"places": 1})

    def _promise_to(self, first: Waiting, can_wait: bool) -> None:
        """Keeps GPUs from `run` for the first job that waits: all that suit it, if too few are unheld."""
        choices, needed = demand.choices_of(first.demand.needs), math.ceil(first.gpus * first.at_once)
        suiting = [gpu.uuid for gpu in self._units if choices is None or gpu.uuid in choices]
        free = [gpu.uuid for gpu in self._free if gpu.uuid in suiting]
        uuids = free[:needed] if can_wait and len(free) >= needed else suiting
        self._promises.promise_to_first(first.job_id, f"{first.job_id} of {first.user}", uuids, needed)

    def _give_way_to_others(self) -> None:
        """Stops the low tasks that keep a `run --wait`, or another user's queue, from starting."""
        low, leaving = dict[str, tuple[ActiveJob, Instance]](), set[str]()
        for job, instance in sorted(self._live_instances(), key=lambda pair: -(pair[1].launched or 0)):
            if task_id_of(job.id, instance) in self._released:
                continue
            if job.progress.is_leaving(instance):
                leaving.update(instance.gpus)
            elif job.stored.priority == "low":
                low[task_id_of(job.id, instance)] = job, instance
        gpus = {task_id: instance.gpus for task_id, (_, instance) in low.items()}
        for job, instance in map(low.__getitem__, self._promises.in_the_way(self._unheld, gpus, leaving)):
            job.progress.preempt(instance.number, "a task from outside this queue")
            self.board.touch(job)

    def _keep_spares(self, situation: Situation) -> None:
        """Has supervisors started for the next tasks, but not while that would slow a launch."""
        recently = situation.now - _LAUNCH_SECONDS
        if not any(
            not each.has_run and (each.launched or 0) > recently for _, each in self._live_instances()
        ):
            self._spares.keep(sum(job.instances for job in situation.waiting))

    def after_decision(self, situation: Situation, decision: Decision) -> None:
        self._keep_spares(situation)
        self._promises.note_starts([job.job_id for job, _ in decision.starts])
        waiting = [*(job for job, _ in decision.claims), *([decision.kept.job] if decision.kept else [])]
        if first := next((job for job in waiting if job.gpus and job.rank != LOW), None):
            self._promise_to(first, can_wait=not decision.claims)
        else:
            self._promises.withdraw_from_first()
        if self._promises.earlier:
            self._give_way_to_others()

    def _check_disk(self) -> None:
        """Has jobs wait while the disk is nearly full, since each would only be refused."""
        state_dir, before = self.board.state_dir, self.problem
        if lack := shortage(storage.make_folder(state_dir)):
            self.problem = Failure(
                f"the disk of {state_dir} is nearly full: {lack}", "`gpuexec prune --all-users` frees some."
            )
        else:
            self.problem, self.is_stale = None, self.is_stale or before is not None

    def tend(self) -> None:
        for job in self.live.values():
            for instance in job.progress.to_kill:
                if task := self._tasks.get(task_id_of(job.id, instance)):
                    task.halt(instance.grace)
        if not self.jobs:
            return
        with suppress(OSError):
            self._check_disk()
        now, is_config_new = time.monotonic(), self.board.config.gpu != self._surveyed_with
        # Nothing tells when another's process leaves a GPU.
        due = self.surveyed_at + (_OCCUPANT_SECONDS if self._occupied or self._crowded else _SURVEY_SECONDS)
        if self.survey is None or is_config_new or now > due:
            self.look_again()
        elif now > self._recovery_due:
            self._recovery_due = now + _RECOVERY_SECONDS
            with suppress(OSError, Failure):
                if cleanup.needs_recovery(self.board.state_dir):
                    self.look_again()

    def close(self) -> None:
        self._promises.withdraw_from_first()
