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
            jobs.sort(key=attrgetter("submitted"), reverse=True)
        yield by_user


def take_turns(situation: Situation, serve: Serve, least_turn: float = 1) -> None:
    """Offers each waiting job to `serve`, in order.

    What a job is given counts against its user at once, so the turn may pass to another user in the middle of
    a sweep. A turn is for at least `least_turn` instances."""
    shares = defaultdict(float, situation.shares)
    for task in situation.running:
        shares[task.user] += weight_of(task.needs) * CHARGE_SECONDS
    served = dict[str, int]()
    for by_user in _lines(situation):
        heap = [(shares[user], jobs[-1].submitted, user) for user, jobs in by_user.items()]
        heapq.heapify(heap)
        while heap:
            user = heapq.heappop(heap)[2]
            jobs, lead = by_user[user], heap[0][0] - shares[user] if heap else math.inf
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
                    if jobs:
                        heapq.heappush(heap, (shares[user], jobs[-1].submitted, user))
                    break


def in_order(situation: Situation) -> list[Waiting]:
    """Returns the waiting jobs in the order in which they would start if there were room for all."""
    jobs = []

    def serve(job: Waiting, left: int, turn: int) -> int:
        jobs.append(job)
        return left

    take_turns(situation, serve, math.inf)
    return jobs
