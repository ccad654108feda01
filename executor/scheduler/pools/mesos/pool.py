"""A Mesos cluster, as a place to run the tasks of one role."""

import random
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from executor.job.model import Job
from executor.scheduler.policy.decision import Decision
from executor.scheduler.policy.instance import Instance
from executor.scheduler.policy.placement import Demand
from executor.scheduler.policy.situation import Machine, Situation
from executor.scheduler.pools.base import SHUN_SECONDS, Board, Launcher, Pool
from executor.scheduler.pools.mesos import launching, locality
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.subscription import framework_info
from executor.scheduler.pools.mesos.api.wire import AgentsResponse, SchedulerEvent
from executor.scheduler.pools.mesos.framework import Birth, Framework
from executor.scheduler.pools.mesos.offers import Lot, OfferBook
from executor.scheduler.pools.mesos.placeholders import Placeholders, without_bad_gpus
from executor.scheduler.pools.mesos.resending import Revivals
from executor.scheduler.pools.mesos.task_builder import demand_of
from executor.scheduler.pools.mesos.tracking import Tracker, end_as_removed
from executor.scheduler.store.active import ActiveJob, Shun
from executor.scheduler.store.records import Destination, Login, StoredJob
from isolators.base import log, storage
from isolators.base.caller import caller
from isolators.base.units import Size
from isolators.errors import Failure

# Mesos's guide for frameworks asks for long filters. An agent is still offered again when more of it comes
# free, and REVIVE lifts them all.
_FILTERS = {"refuse_seconds": 3600}
# A job may hold part of its room this long while the rest comes. Of two schedulers that each hold half of
# what both need, one outlasts the other.
_HOLD_SECONDS = 1.5, 3.0
_PLACEHOLDERS_LEAD_SECONDS = 3.0
_PREFETCH_MEMORY = Size(512 << 20)
_LISTING_SECONDS, _RESUBSCRIBE_SECONDS, _CLOSE_SECONDS = 3.0, 10.0, 5.0


class _Registered(msgspec.Struct):
    """What is stored of the role's framework."""

    id: str
    birth: Birth | None = None
    login: bytes | None = None
    """The sealed Login, where the credential is not in a file."""


class MesosPool(Pool):
    """Launches the tasks of all jobs of one role as one framework, and takes offers only while jobs wait.

    A job that an older gpuexec submitted keeps its own framework for as long as it has tasks there."""

    def __init__(self, board: Board, destination: Destination, login: Login, *, is_patient: bool) -> None:
        """With `is_patient`, a master that has never answered is waited for."""
        super().__init__(board)
        self.destination, self._is_patient = destination, is_patient
        self._fact = f"framework {msgspec.json.encode(destination).decode()}"
        self._registered = board.database.fact(self._fact, _Registered) or self._new_registration()
        self.login = login if login.principal else board.seal.opened(self._registered.login, Login) or login
        self.book, self._revivals = OfferBook(destination.role), Revivals()
        self._main: Tracker | None = None
        self._old: dict[str, Tracker] = {}
        """The frameworks of older jobs, by the jobs' ids."""
        self._old_ids: set[str] = set()
        self._placeholders = Placeholders()
        self._newcomers: set[str] = set()
        """The jobs that have come since the subscription broke. No teardown can have been meant for them."""
        self._subscribe_at = self._listing_due = 0.0
        self.has_subscribed = self.is_refused = self.has_listed = self.has_agents_to_come = False
        self.is_listing_refused = self._is_listing = self._is_suppressed = self._is_wanted = False
        self._hold_seconds = random.uniform(*_HOLD_SECONDS)
        self._lots: dict[str, Lot] = {}
        self._launches = defaultdict[str, list[Mapping[str, Any]]](list)

    @staticmethod
    def _new_registration() -> _Registered:
        # Were the master to choose the id, a SUBSCRIBE whose answer is lost would leave a framework behind.
        return _Registered(f"gpuexec-{storage.random_name()}")

    @property
    def waits_for_master(self) -> bool:
        """Whether a master that is away is waited for. A wrong address would look the same at first."""
        return self._is_patient or self.has_subscribed or bool(self.jobs)

    def _subscribe(self, framework_id: str, name: str) -> Tracker:
        master = Master(self.destination, framework_id, self.login)
        info = framework_info(name, self.destination.role, master.access.principal, caller())
        return Tracker(
            self, Framework(master, info, self.board.post, self, is_patient=self.waits_for_master), self.book
        )

    def _subscribe_all(self) -> None:
        try:
            if self._main is None:
                self._registered.login = self.board.seal.sealed(self.login) if self.login.principal else None
                # The id must be on disk before the master has a framework of that id.
                with self.board.database.transaction():
                    self.board.database.set_fact(self._fact, self._registered)
                name = f"gpuexec scheduler of {caller()}"
                self._main, self.is_refused = self._subscribe(self._registered.id, name), False
            for job_id in self._old_ids - self._old.keys():
                if (job := self.jobs.get(job_id)) and job.standing.old_framework:
                    self._old[job_id] = self._subscribe(job.standing.old_framework, f"gpuexec ({job_id})")
        except Failure as failure:
            self._give_up_for_now(failure)

    def _give_up_for_now(self, failure: Failure) -> None:
        self.problem, self.is_refused = failure, True
        self._subscribe_at = time.monotonic() + _RESUBSCRIBE_SECONDS

    def take_login(self, login: Login) -> None:
        if login.principal and self.is_refused:
            self.login = login
            self.try_again()

    def try_again(self) -> None:
        """Subscribes at once if the last try has failed for good."""
        if self.is_refused:
            self._subscribe_at, self.is_refused, self.problem = 0, False, None

    @property
    def knows_its_machines(self) -> bool:
        return self.has_listed and not (self._main and self._main.may_be_torn_down)

    def adopt(self, job: ActiveJob) -> None:
        self._revivals.note_new_work()
        self.book.forget_maintenance()
        if self.problem and not job.standing.old_framework:
            self._newcomers.add(job.id)
        if job.standing.old_framework:
            self._old_ids.add(job.id)

    def is_ready_for(self, job: ActiveJob) -> bool:
        """An older job's own framework may have been torn down, which only a subscription can tell."""
        return not job.standing.old_framework or (
            job.id in self._old and self._old[job.id].framework.is_subscribed
        )

    def _tracker_of(self, framework: Framework) -> Tracker:
        return next(
            each for each in (self._main, *self._old.values()) if each and each.framework is framework
        )

    def _is_main(self, framework: Framework) -> bool:
        return self._main is not None and self._main.framework is framework

    def _drop(self, framework: Framework, *, tears_down: bool = False) -> None:
        if self._is_main(framework):
            self._main = None
            self.book.clear()
        self._old = {job_id: each for job_id, each in self._old.items() if each.framework is not framework}
        framework.close(tears_down=tears_down)

    def _jobs_of(self, framework: Framework) -> list[ActiveJob]:
        """Returns the jobs that a teardown of the framework ends."""
        own_id = None if self._is_main(framework) else framework.id
        jobs = (job for job in self.jobs.values() if job.id not in self._newcomers)
        return [job for job in jobs if job.standing.old_framework == own_id]

    def _on_removed(self, framework: Framework) -> None:
        """Ends all the jobs of a framework that has been torn down. Later jobs get a new one."""
        is_main = self._is_main(framework)
        for job in self._jobs_of(framework):
            job.standing.old_framework = None
            end_as_removed(self, job)
        self._drop(framework, tears_down=True)
        if is_main:
            self.problem = Failure("the framework has been removed, and a new one is being made", "")
            self._subscribe_at = float("inf")
            # Until the jobs' ends are on disk, the old id is what tells a later scheduler of them.
            self.board.when_saved(self._start_afresh)

    def _start_afresh(self) -> None:
        self._registered, self._subscribe_at = self._new_registration(), 0
        self.is_stale = True

    def on_subscribed(self, framework: Framework, birth: Birth | None) -> None:
        self._tracker_of(framework).restart(self._jobs_of(framework))
        if not self._is_main(framework):
            framework.call("SUPPRESS")
            for job in self._jobs_of(framework):
                self.board.touch(job)
            return
        before = self._registered.birth
        if birth and before and birth[0] == before[0] and birth != before:
            self._on_removed(framework)
            return
        self._registered.birth, self._newcomers = birth or before, set()
        self.board.set_fact(self._fact, self._registered)
        self.problem, self.has_subscribed, self._is_suppressed, self.is_stale = None, True, False, True
        self.book.clear()
        self._revivals.note_new_work()
        self.list_agents(with_images=True)

    def on_break(self, framework: Framework, failure: Failure, is_final: bool) -> None:
        if self._is_main(framework):
            if not self.problem:
                log.warning("%s", failure.problem)
            self.problem = failure
            self.book.clear()
        if is_final:
            self._drop(framework)
            self._give_up_for_now(failure)

    def on_event(self, framework: Framework, event: SchedulerEvent) -> None:
        self.is_stale = True
        if event.offers and self._is_main(framework):
            self.book.add(event.offers.offers, time.monotonic())
        elif event.offers:
            framework.call(
                "DECLINE", {"offer_ids": [offer.id for offer in event.offers.offers], "filters": _FILTERS}
            )
        elif event.rescind:
            self.book.rescind(event.rescind.offer_id.value)
        elif event.update:
            self._tracker_of(framework).on_update(event.update.status)
        elif event.failure and event.failure.agent_id and not event.failure.executor_id:
            self.book.forget_agent(event.failure.agent_id.value)
        elif event.error:
            framework.is_subscribed, message = False, event.error.message
            # An error has no other field than its message.
            if "has been removed" in message or "Framework removed" in message:
                self._on_removed(framework)
            else:
                refusal = Failure(
                    f"the master refused the framework: {message}", "Ask the cluster's operator."
                )
                self.on_break(framework, refusal, True)

    def list_agents(self, *, with_images: bool = False) -> None:
        """Has the master asked what its agents have and use, unless that is under way."""
        if self._main is None or self._is_listing:
            return
        master, asked_at = self._main.framework.master, time.monotonic()

        def note(answer: AgentsResponse | None, images: Mapping[str, set[str]]) -> None:
            self._is_listing, self.has_listed, self.is_stale = False, True, True
            self._listing_due, self.is_listing_refused = time.monotonic() + _LISTING_SECONDS, answer is None
            if answer:
                self.book.note_listing(answer.get_agents.agents, asked_at)
                self.has_agents_to_come = bool(answer.get_agents.recovered_agents)
            for agent_id, labels in images.items():
                self.book.images[agent_id] |= labels

        def work() -> None:
            answer = None
            with suppress(Failure):
                answer = master.ask({"type": "GET_AGENTS"}, AgentsResponse)
            self.board.post(partial(note, answer, locality.images_by_agent(master) if with_images else {}))

        self._is_listing = True
        threading.Thread(target=work, daemon=True).start()

    def machines(self, now: float) -> list[Machine]:
        return without_bad_gpus(self.book.machines(now), self.live.values())

    def on_bad_gpu(self, job: ActiveJob, instance: Instance, why: str) -> None:
        agent, now = instance.agent, time.monotonic()
        assert agent
        if job.stored.holds_bad_gpu:
            # The agent's executor is too old to know of placeholders.
            job.progress.stop()
            return
        if instance.shared_gpu:
            # The scheduler itself chooses a share's GPU, so it needs no placeholder to avoid one.
            self.book.set_aside(agent.id, instance.shared_gpu, now + SHUN_SECONDS)
        elif placeholder := self._placeholders.needed_after(job.stored, agent, why):
            self.board.post(partial(self.board.add, *placeholder))
        # The job can soon have that agent's other GPUs.
        job.shuns[agent.id] = Shun(now + _PLACEHOLDERS_LEAD_SECONDS, True)

    def launcher(self, stored: StoredJob, job: Job) -> Launcher:
        builder = launching.builder_for(stored, job)

        def launch(active: ActiveJob, agents: Sequence[str]) -> None:
            assert self._main
            framework = self._main.framework
            for agent_id in agents:
                if agent_id not in self._lots:
                    self._lots[agent_id] = Lot.of(self.book.take(agent_id))
                self.book.note_use(agent_id, stored.demand.needs, time.monotonic(), has_ended=False)
            lots, by_name = [self._lots[agent_id] for agent_id in agents], bool(framework.master.access.tls)
            for task in launching.launch_on(lots, active, builder, framework.id, by_name=by_name):
                self._launches[task["agent_id"]["value"]].append(task)

        return launch

    def as_prefetch(self, job: Job, machine: Machine) -> tuple[Job, Demand]:
        here = f"hostname={machine.room.attributes['hostname']}"
        job = msgspec.structs.replace(job, memory=_PREFETCH_MEMORY, constraints=(here,))
        return job, demand_of(job)

    def _answer_offers(self, framework: Framework, decision: Decision) -> None:
        for agent_id, lot in self._lots.items():
            launch = {"type": "LAUNCH", "launch": {"task_infos": self._launches[agent_id]}}
            accept = {
                "offer_ids": [offer.id for offer in lot.offers],
                "operations": [launch],
                "filters": _FILTERS,
            }
            self.board.when_saved(partial(framework.call, "ACCEPT", accept))
            self._revivals.note_launch()
        self._lots, self._launches = {}, defaultdict(list)
        wanted = {agent_id for _, agents in decision.claims for agent_id in agents}
        if not decision.is_cut_short and (
            unwanted := self.book.take_unwanted(wanted, time.monotonic() - self._hold_seconds)
        ):
            framework.call("DECLINE", {"offer_ids": [offer.id for offer in unwanted], "filters": _FILTERS})
            self._revivals.note_filter()

    def after_decision(self, situation: Situation, decision: Decision) -> None:
        if self._main is None:
            return
        framework, launched = self._main.framework, sum(map(len, self._launches.values()))
        self._is_wanted = sum(job.instances for job in situation.waiting) > launched
        # SUPPRESS goes first, so that what the launches leave over is not offered back.
        if not self._is_wanted and not self._is_suppressed:
            self._is_suppressed = True
            framework.call("SUPPRESS")
        self._answer_offers(framework, decision)
        is_lacking = self._is_suppressed or self._revivals.is_due(bool(decision.claims), time.monotonic())
        if self._is_wanted and is_lacking:
            self._is_suppressed = False
            self._revivals.note_revival(time.monotonic())
            self.board.when_saved(partial(framework.call, "REVIVE"))

    def _retire_old_frameworks(self) -> None:
        for job_id, tracker in list(self._old.items()):
            if tracker.framework.is_subscribed and not tracker.has_tasks:
                self._old_ids.discard(job_id)
                del self._old[job_id]
                if job := self.jobs.get(job_id):
                    job.standing.old_framework = None
                    self.board.touch(job)
                tracker.framework.is_closed = True
                self.board.when_saved(partial(tracker.framework.close, tears_down=True))

    def tend(self) -> None:
        if time.monotonic() >= self._subscribe_at and (self.jobs or self._is_patient or not self.is_refused):
            self._subscribe_all()
        for tracker in filter(None, (self._main, *self._old.values())):
            tracker.tend()
        self._retire_old_frameworks()
        if self._is_wanted and not self.problem and time.monotonic() >= self._listing_due:
            self.list_agents()

    def close(self) -> None:
        """Tears the framework down if it has no jobs, so that nothing is left at the master."""
        if self._main and not self.jobs and (framework := self._main.framework).is_subscribed:
            framework.close(tears_down=True)
            if framework.wait_until_closed(_CLOSE_SECONDS):
                with suppress(Failure), self.board.database.transaction():
                    self.board.database.set_fact(self._fact, None)
