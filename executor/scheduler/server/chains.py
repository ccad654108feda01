"""Holds a job back until the jobs in its `after` have succeeded, and ends it if one has not."""

from collections import defaultdict
from collections.abc import Callable

from executor.scheduler.policy.instance import Ending, Fate
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.database import Row
from isolators.errors import EXIT_LAUNCH_FAILED

Outcome = Callable[[str], ActiveJob | Row | None]
"""Returns a job by its id, from memory or else as it is stored, or None if it has been removed."""


class Chains:
    def __init__(self, look_up: Outcome, touch: Callable[[ActiveJob], None]) -> None:
        self._look_up, self._touch = look_up, touch
        self._followers = defaultdict[str, dict[str, ActiveJob]](dict)

    def _problem_with(self, job_id: str, earlier: ActiveJob | Row | None) -> str | None:
        if earlier is None:
            return f"{job_id} has been removed"
        name = f"{job_id} ({earlier.stored.name})" if earlier.stored.name else job_id
        if code := earlier.standing.exit_code:
            return f"{name} ended with exit code {code}"
        # Results that go to another machine are of no concern to a job that runs here.
        is_lacking = earlier.standing.missing and not earlier.stored.remote_host
        return f"the results of {name} have not come" if is_lacking else None

    def check(self, job: ActiveJob) -> None:
        """Releases the job, ends it, or has it wait for the jobs that it follows."""
        if job.standing.is_released or not job.stored.after or job.progress.is_over:
            return
        is_held = False
        for job_id in (each for each in job.stored.after if each not in job.standing.successes):
            if isinstance(earlier := self._look_up(job_id), ActiveJob) and earlier.is_active:
                self._followers[job_id][job.id], is_held = job, True
            elif problem := self._problem_with(job_id, earlier):
                message = f"it never ran, because it was to run after a success, and {problem}"
                job.progress.cancel(Ending(Fate.INVALID, EXIT_LAUNCH_FAILED, message, cause="after"))
                self._touch(job)
                return
            else:
                job.standing.successes = [*job.standing.successes, job_id]
        job.standing.is_released = not is_held
        self._touch(job)

    def is_followed(self, job_id: str) -> bool:
        return job_id in self._followers

    def note_end(self, job_id: str) -> None:
        for follower in self._followers.pop(job_id, {}).values():
            self.check(follower)
