"""Fetches the $GPUEXEC_OUTPUT of ended instances, for a job that was given `--output`.

A folder of notes has the file `N.A.provisional` for attempt A of instance N, if a later attempt must take
that attempt's files back.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from msgspec.structs import replace

from executor.job.keys.program import OUTPUT_FOLDER
from executor.results.delivery import Delivery, deliver
from executor.results.provisional import Provisional
from executor.scheduler.client import trees
from executor.scheduler.client.connection import Scheduler
from executor.scheduler.client.files import TaskFiles
from executor.scheduler.policy.instance import Fate, Instance
from executor.scheduler.store.records import Fetch, StoredJob
from isolators.errors import Failure, as_failure

_AT_ONCE = 4
_AGENT_SECONDS = 60.0


class _Fetcher:
    def __init__(self, scheduler: Scheduler, stored: StoredJob, output: str, notes: str) -> None:
        self._scheduler, self._stored, self._output, self._notes = scheduler, stored, output, notes

    def _provisional(self, number: int, attempt: int) -> str:
        return f"{self._notes}/{number}.{attempt}.provisional"

    def _take_back_earlier(self, instance: Instance, folder: str) -> Iterator[str]:
        """Removes from `folder` what earlier attempts of the instance delivered, and yields any warnings.

        Files that their agent no longer has are the only copy, so those are only moved aside."""
        for attempt in range(1, instance.attempt):
            if os.path.exists(path := self._provisional(instance.number, attempt)):
                aside = None
                try:
                    TaskFiles(self._scheduler, self._stored.id, replace(instance, attempt=attempt)).entries(
                        "sandbox"
                    )
                except Failure:
                    aside = f"attempt-{attempt}.gpuexec"
                    yield f"the only results of attempt {attempt} are now in {folder}/{aside}"
                Provisional(path, folder).take_back(aside)

    def _deliver(self, instance: Instance, folder: str, warnings: list[str]) -> Delivery:
        assert instance.ending
        if self._stored.instances > 1 and os.path.islink(folder):
            raise Failure(f"{folder} is a link, which is never followed", "")
        provisional = Provisional(self._provisional(instance.number, instance.attempt), folder)
        has_finished = instance.ending.fate is Fate.FINISHED
        # A member of a gang runs again with the rest, even if it has finished.
        is_final = has_finished and not self._stored.gang
        files = TaskFiles(self._scheduler, self._stored.id, instance)
        tree = trees.opened(files, patience=_AGENT_SECONDS)
        warnings += self._take_back_earlier(instance, folder)
        with nullcontext(lambda *_: None) if is_final else provisional.noting() as on_placing:
            delivery = deliver(tree, folder, on_placing)
        if isinstance(tree, trees.UnlistedTree):
            unchecked = Failure(
                "its executor did not list them, so links may be lacking and nothing is verified", ""
            )
            if has_finished and instance.ending.kept:
                delivery.fail(OUTPUT_FOLDER, unchecked)
            else:
                warnings.append(
                    f"the results of instance {instance.number} are as they were found: {unchecked}"
                )
        return delivery

    def fetch(self, instance: Instance) -> Fetch:
        folder = f"{self._output}/{instance.number}" if self._stored.instances > 1 else self._output
        delivery, warnings = Delivery(os.fsencode(folder)), list[str]()
        try:
            delivery = self._deliver(instance, folder, warnings)
        except Exception as error:
            delivery.fail(OUTPUT_FOLDER, as_failure(error, "fetch it"))
        problem = None if delivery.is_complete else delivery.problem
        return Fetch(instance.number, instance.attempt, delivery.is_complete, problem, warnings)


def fetch_all(
    scheduler: Scheduler,
    stored: StoredJob,
    instances: Sequence[Instance],
    output: str,
    notes: str,
    report: Callable[[Fetch], None],
) -> None:
    """Fetches the instances' results, a few at a time, and reports on each from one of several threads."""
    fetcher, left = _Fetcher(scheduler, stored, output, notes), iter(instances)

    def work() -> None:
        for instance in left:
            report(fetcher.fetch(instance))

    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(_AT_ONCE, len(instances)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
