"""A job that the scheduler has in memory, because it still has work to do for it."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from executor.scheduler.policy.instance import Instance
from executor.scheduler.store.records import Fetch, Journal, Standing, Step, StoredJob, size_of


class Shun(NamedTuple):
    """Keeps a job off an agent that has failed it."""

    until: float
    is_absolute: bool
    """If this is False, the agent is still used when no other could run the job."""


class ActiveJob(Journal):
    """A job's journal, and what the scheduler needs to go on writing it."""

    def __init__(
        self, stored: StoredJob, standing: Standing, sealed: bytes | None, steps: Iterable[Step] = ()
    ) -> None:
        super().__init__(stored, steps)
        self.id, self.standing, self.sealed = stored.id, standing, sealed
        self.lacks_secrets = False
        self.shuns: dict[str, Shun] = {}
        self.untried = {each.number for each in self.progress.instances if self.is_untried(each)}
        """The numbers of the instances whose results are to be fetched."""
        self._new_fetches: list[Fetch] = []

    @property
    def is_active(self) -> bool:
        """Whether the scheduler has anything left to do. It cannot fetch results to another machine."""
        return not self.progress.is_over or bool(self.untried and not self.stored.remote_host)

    def note_fetch(self, fetch: Fetch) -> None:
        self.fetches[fetch.number, fetch.attempt] = fetch
        self._new_fetches.append(fetch)

    def _note_what_is_left(self, instance: Instance) -> None:
        if instance.has_run and (ending := instance.ending) and ending.at:
            is_fetched = self.is_owed(instance) or self.fetch_of(instance).has_come
            if not ending.kept or ending.kept.has_more or (ending.kept.has_output and not is_fetched):
                self.standing.has_left_more = True

    def take_step(self) -> Step | None:
        """Returns all that has changed since the last call, or None if nothing has."""
        step, self._new_fetches = Step(self.progress.take_changes(), self._new_fetches), []
        for number in {each.number for each in step.instances} | {each.number for each in step.fetches}:
            instance = self.progress.instances[number]
            (self.untried.add if self.is_untried(instance) else self.untried.discard)(number)
        for instance in step.instances:
            self._note_what_is_left(instance)
        return step if step.instances or step.fetches else None

    def look_back(self, steps: Iterable[Step]) -> None:
        """Works out what the attempts of a job have left, if another gpuexec has written its steps."""
        for instance in (instance for step in steps for instance in step.instances):
            self._note_what_is_left(instance)

    def in_brief(self, now: float) -> Standing:
        """Returns how the job stands. This looks at every instance."""
        progress = self.progress
        ending = progress.deciding().ending if progress.is_over else None
        owed = (
            [each for each in progress.instances if self.is_owed(each)] if self.stored.origin.output else []
        )
        return replace(
            self.standing,
            counts={state.value: count for state, count in progress.counts.items() if count},
            ended=(self.standing.ended or now) if progress.is_over else None,
            exit_code=ending.exit_code if ending else None,
            size=size_of(progress.instances),
            owes_results=bool(owed),
            missing=self.missing(owed),
        )

    @property
    def is_dispensable(self) -> bool:
        """Whether the user has seen the job's output and has all that it wrote.

        Otherwise the job must stay, because it is the only way to its logs and files."""
        standing = self.standing
        if not self.progress.is_over:
            return False
        has_nothing_more = standing.is_seen or not any(each.has_run for each in self.progress.instances)
        return has_nothing_more and not (standing.has_left_more or standing.owes_results)
