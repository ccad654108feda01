"""The order of the queue: by priority, then the user who has had the least of late, then age."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter

from executor.scheduler.policy.shares import CHARGE_SECONDS
from executor.scheduler.policy.situation import PRIORITIES, Situation, Waiting, weight_of

Serve = Callable[[Waiting, int, int], int]
"""Is given a job, how many of its instances still wait, and how many it may have in this turn. Returns how
many it has given room to."""


def _lines(situation: Situation) -> Iterator[dict[str, list[Waiting]]]:
    """Yields the jobs of each priority by user, with each user's oldest job last."""
    ranks = [defaultdict[str, list[Waiting]](list) for _ in PRIORITIES]
    for job in situation.waiting:
        ranks[job.rank][job.user].append(job)
    for by_user in ranks:
        for jobs in by_user.values():
            # Sorting in reverse would serve jobs that were submitted at the same time newest first.
            jobs.sort(key=attrgetter("submitted"))
            jobs.reverse()
        yield by_user


def take_turns(situation: Situation, serve: Serve, least_turn: float = 1) -> None:
    """Offers each waiting job to `serve`, in order.

    What a job is given counts against its user at once, so the turn may pass to another user in the middle of
    a sweep. A turn is for at least `least_turn` instances."""
    shares, served = defaultdict(float, situation.shares), dict[str, int]()
    for rank, by_user in enumerate(_lines(situation)):
        # A task is charged only from its own priority down. Otherwise the start of a low task could reorder
        # the other jobs so that one of them stops it, which would restore the order, and so on for ever.
        for task in situation.running:
            if task.rank == rank:
                shares[task.user] += weight_of(task.needs) * CHARGE_SECONDS
        heap = [(shares[user], jobs[-1].submitted, user) for user, jobs in by_user.items()]
        heapq.heapify(heap)
        while heap:
            share, _, user = heapq.heappop(heap)
            jobs, lead = by_user[user], heap[0][0] - share if heap else math.inf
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
                # A user who was given nothing keeps the turn, unless only age had decided it.
                if given or not lead:
                    break
            if jobs:
                heapq.heappush(heap, (shares[user], jobs[-1].submitted, user))


def in_order(situation: Situation) -> list[Waiting]:
    """Returns the waiting jobs in the order in which they would start if there were room for all."""
    jobs = []

    def serve(job: Waiting, left: int, turn: int) -> int:
        jobs.append(job)
        return left

    take_turns(situation, serve, math.inf)
    return jobs
