"""A submitted job as a command sees it: a copy of its journal, and the means to act on it."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

import msgspec

from executor import documents
from executor.config import state_folder
from executor.job.model import Job
from executor.results.delivery import ResultsMissing
from executor.scheduler import protocol
from executor.scheduler.client.connection import Scheduler
from executor.scheduler.client.fetching import fetch_all
from executor.scheduler.client.files import TaskFiles
from executor.scheduler.policy.instance import FINAL, Instance
from executor.scheduler.protocol import View
from executor.scheduler.store import secrets
from executor.scheduler.store.records import Fetch, Journal, Origin, Secrets, Standing, Step, StoredJob
from isolators.base import storage
from isolators.base.caller import sudo_user
from isolators.errors import Failure, step

_HOLDS_FOR_EACH_TIMEOUT = 4


class _Sent(storage.Record):
    origin: Origin


def _notes_of(job_id: str) -> str:
    return f"{state_folder()}/sent/{job_id}"


def note_sent(job_id: str, origin: Origin) -> None:
    """Records what a job that goes to another machine names on this one. That machine is then never believed
    about which folder to write to here, or which files to read."""
    with step(f"use the state folder {state_folder()}"):
        storage.make_folder(state_folder())
        storage.write_record(f"{storage.make_folder(_notes_of(job_id))}/origin.json", _Sent(origin))


def forget_sent(job_id: str) -> None:
    storage.remove_tree(_notes_of(job_id))


class SubmittedJob(Journal):
    def __init__(self, scheduler: Scheduler, stored: StoredJob, keys: bytes) -> None:
        super().__init__(stored)
        self.scheduler, self.id, self._keys = scheduler, stored.id, keys
        self.view = View([], False, Standing())
        """The latest view, without its steps."""
        self.last_step, self.is_withdrawn = 0, False
        self.attempts: dict[int, dict[int, Instance]] = {}
        """Each instance as it was at the end of each attempt, by instance and attempt number."""
        self.ended_at: dict[int, int] = {}
        """The step in which each instance came to its end."""

    @classmethod
    def described(cls, scheduler: Scheduler, job_id: str) -> "SubmittedJob":
        description = scheduler.ask(protocol.Describe(job_id), protocol.Description)
        (job := cls(scheduler, description.stored, description.keys)).refresh()
        return job

    @cached_property
    def keys(self) -> Job:
        return documents.convert(msgspec.json.decode(self._keys), Job, self.id)

    @cached_property
    def origin(self) -> Origin | None:
        """What the job names on this machine, or None if it is not from this user on this machine."""
        if self.scheduler.host:
            sent = storage.read_record(f"{_notes_of(self.id)}/origin.json", _Sent)
            return sent.origin if sent else None
        is_own = self.stored.account.uid == self.scheduler.welcome.uid and not self.stored.remote_host
        return self.stored.origin if is_own else None

    def look(self, after: int, patience: float) -> View:
        """Asks for the steps past `after`. This changes nothing here, so any thread may call it."""
        return self.scheduler.ask(protocol.Look(self.id, after, patience), View)

    def take(self, view: View) -> list[Step]:
        """Brings this copy up to date with a view, and returns its steps."""
        steps = []
        for self.last_step, encoded in view.steps:
            steps.append(each := msgspec.json.decode(encoded, type=Step))
            self.adopt(each)
            for instance in each.instances:
                self._note(instance)
        self.view = msgspec.structs.replace(view, steps=[])
        return steps

    def _note(self, instance: Instance) -> None:
        if instance.state in FINAL:
            self.ended_at[instance.number] = self.last_step
        else:
            self.ended_at.pop(instance.number, None)
        earlier = (own := self.attempts.setdefault(instance.number, {})).get(instance.attempt)
        # Stopping an instance that waits for its next attempt leaves an ending with no time.
        has_ended = earlier and earlier.ending and instance.ending and not instance.ending.at
        if instance.attempt and not has_ended:
            own[instance.attempt] = instance

    def refresh(self, patience: float = 0) -> None:
        self.take(self.look(self.last_step, patience))
        while self.view.has_more:
            self.take(self.look(self.last_step, 0))

    def files(self, instance: Instance, *, may_search: bool = True) -> TaskFiles:
        return TaskFiles(self.scheduler, self.id, instance, may_search=may_search)

    def stop(self, number: int | None = None, grace: float | None = None) -> None:
        self.scheduler.tell(protocol.Stop(self.id, number, grace, sudo_user()))

    def withdraw(self) -> bool:
        """Removes the job if nothing of it has been launched, and returns whether it has."""
        if not self.is_withdrawn and self.scheduler.ask(protocol.Withdraw(self.id), bool):
            self.is_withdrawn = True
            forget_sent(self.id)
        return self.is_withdrawn

    def remove(self) -> int:
        size = self.scheduler.ask(protocol.Remove(self.id), int, may_take_long=True)
        forget_sent(self.id)
        return size

    def secrets(self) -> Secrets | None:
        """Reads the job's secrets again from where they came. Only their own user can, on their machine."""
        return secrets.read_again(self.origin) if self.origin and self.origin.has_secrets else None

    def resume(self) -> None:
        """Gives the scheduler the job's secrets if it has lost them, and has missing results tried again."""
        if self.view.lacks_secrets and (found := self.secrets()):
            self.scheduler.tell(protocol.GiveSecrets(self.id, found))
        if self.missing(self.progress.instances):
            self.scheduler.tell(protocol.FetchAgain(self.id))
        self.refresh()

    @property
    def is_fetched_here(self) -> bool:
        """Whether the results are for this command to fetch, because the scheduler is on another machine."""
        return bool(self.scheduler.host and self.origin and self.origin.output)

    def awaited(self, instances: Iterable[Instance]) -> list[Instance]:
        """Returns the instances whose results are yet to be fetched, by the scheduler or by this command."""
        will_come = self.is_fetched_here or not self.stored.remote_host
        return list(filter(self.is_untried, instances)) if will_come and self.stored.origin.output else []

    def fetch_here(self, instances: Sequence[Instance]) -> None:
        """Fetches results from another machine's scheduler. Commands that do so at once take turns."""

        def report(fetch: Fetch) -> None:
            try:
                self.scheduler.tell(protocol.NoteFetch(self.id, fetch))
            except Failure as failure:
                failures.append(failure)

        assert self.origin and self.origin.output
        failures = list[Failure]()
        with storage.locked(notes := _notes_of(self.id), patience=float("inf")):
            latest = SubmittedJob.described(self.scheduler, self.id)
            due = latest.awaited(latest.progress.instances[each.number] for each in instances)
            fetch_all(self.scheduler, self.stored, due, self.origin.output, notes, report)
        if failures:
            raise failures[0]

    def failure(self, instances: Sequence[Instance], *, untried_too: bool = True) -> Failure | None:
        """Says which of the instances' results are not where `--output` promised them."""
        remedy = f"`gpuexec attach {self.id}` tries again."
        if missing := self.missing(instances):
            return ResultsMissing(missing, remedy)
        if not (untried_too and any(map(self.is_untried, instances))):
            return None
        if self.stored.remote_host and not self.is_fetched_here:
            remedy = f"Run `gpuexec attach {self.id}` there, or use `gpuexec cp`."
            return ResultsMissing(f"the results have not been fetched to {self.stored.remote_host}", remedy)
        return ResultsMissing("the results have not come yet", remedy)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the scheduler from ending a job of `submit -it` while the block runs."""

        def hold() -> None:
            timeout = 0.0
            while not is_over.wait(timeout / _HOLDS_FOR_EACH_TIMEOUT):
                timeout = timeout or _HOLDS_FOR_EACH_TIMEOUT
                with suppress(Failure):
                    timeout = self.scheduler.ask(protocol.Hold(self.id), float)

        is_over = threading.Event()
        if self.stored.is_session:
            threading.Thread(target=hold, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
