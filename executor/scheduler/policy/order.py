"""The order of the queue: by priority, then the user who has had the least of late, then age."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from operator import attrgetter

from executor.scheduler.policy.shares import CHARGE_SECONDS
from executor.scheduler.policy.situation import PRIORITIES, Situation, Waiting, weight_of

PATIENCE_SECONDS = 3600.0
"""A job that later jobs have been passing for this long is overdue, and goes first within its priority. Fair
share alone would not bring its turn, since its own user's small jobs can keep that user's share high."""

Serve = Callable[[Waiting, int, int], int]
"""Is given a job, how many of its instances still wait, and how many it may have in this turn. Returns how
many it has given room to."""


def _lines(situation: Situation, overdue: Container[str]) -> Iterator[dict[str, list[Waiting]]]:
    """Yields the jobs of each priority by user, with each user's next job last."""
    ranks = [defaultdict[str, list[Waiting]](list) for _ in PRIORITIES]
    for job in situation.waiting:
        ranks[job.rank][job.user].append(job)
    for by_user in ranks:
        for jobs in by_user.values():
            # Sorting in reverse would serve jobs that were submitted at the same time newest first.
            jobs.sort(key=attrgetter("submitted"))
            jobs.reverse()
            if overdue:
                jobs.sort(key=lambda job: job.job_id in overdue)
        yield by_user


def take_turns(situation: Situation, serve: Serve, least_turn: float = 1) -> None:
    """Offers each waiting job to `serve`, in order.

    What a job is given counts against its user at once, so the turn may pass to another user in the middle of
    a sweep. A turn is for at least `least_turn` instances."""
    shares, served = defaultdict(float, situation.shares), dict[str, int]()
    # For one turn, an overdue job's wait stands in for its user's share. It is negative, so it comes first.
    waits = ((job_id, since - situation.now) for job_id, since in situation.passed.items())
    overdue = {job_id: wait for job_id, wait in waits if wait <= -PATIENCE_SECONDS}

    def place(user: str, job: Waiting) -> tuple[float, float, str]:
        return overdue.pop(job.job_id, shares[user]), job.submitted, user

    for rank, by_user in enumerate(_lines(situation, overdue)):
        # A task is charged only from its own priority down. Otherwise the start of a low task could reorder
        # the other jobs so that one of them stops it, which would restore the order, and so on for ever.
        for task in situation.running:
            if task.rank == rank:
                shares[task.user] += weight_of(task.needs) * CHARGE_SECONDS
        heap = [place(user, jobs[-1]) for user, jobs in by_user.items()]
        heapq.heapify(heap)
        while heap:
            share, _, user = heapq.heappop(heap)
            jobs, lead = by_user[user], heap[0][0] - share if heap else math.inf
            if share < 0:
                lead = 0
            while jobs:
                left = (job := jobs.pop()).instances
                if left == 1 or job.demand.gang:
                    turn = left
                else:
                    left -= served.get(job.job_id, 0)
                    fair = lead / (weight_of(job.demand.needs) * CHARGE_SECONDS)
                    turn = math.ceil(min(left, max(fair, least_turn)))
                if given := serve(job, left, turn):
                    if given == turn < left:
                        served[job.job_id] = job.instances - left + given
                        jobs.append(job)
                    shares[user] += given * weight_of(job.demand.needs) * CHARGE_SECONDS
                # A user who was given nothing keeps the turn, unless the job itself had earned it.
                if given or not lead:
                    break
            if jobs:
                heapq.heappush(heap, place(user, jobs[-1]))


class _Enough(Exception):
    pass


def in_order(situation: Situation, most: float = math.inf) -> list[Waiting]:
    """Returns the first waiting jobs, in the order in which they would start if there were room for all."""
    jobs = list[Waiting]()

    def serve(job: Waiting, left: int, turn: int) -> int:
        if len(jobs) >= most:
            raise _Enough
        jobs.append(job)
        return left

    with suppress(_Enough):
        take_turns(situation, serve, math.inf)
    return jobs
