"""From offers as they arrive to each task's own resources."""

from statistics import median

import msgspec

from bench.common import Figure
from bench.inside import timed
from executor.job.model import Job
from executor.scheduler.policy.decision import decide
from executor.scheduler.policy.situation import Situation, Waiting
from executor.scheduler.pools.mesos.api.wire import Offer
from executor.scheduler.pools.mesos.offers import Lot, OfferBook
from executor.scheduler.pools.mesos.task_builder import demand_of
from isolators.gpu.request import GpuRequest

DEMAND = demand_of(
    Job(gpus=GpuRequest(1), ports=("http",), constraints=("gpu_memory>=40g",), placement="spread")
)


def offer(number):
    amounts = {"gpus": 10 + number % 7, "cpus": 64, "mem": 1 << 19, "disk": 1 << 20}
    resources = [{"name": name, "scalar": {"value": value}} for name, value in amounts.items()]
    resources.append({"name": "ports", "ranges": {"range": [{"begin": 31000, "end": 32000}]}})
    ids = {"id": {"value": f"o{number}"}, "agent_id": {"value": f"a{number}"}, "hostname": f"gpu{number}"}
    attributes = [{"name": "gpu_memory", "scalar": {"value": 81920}}]
    return msgspec.convert(
        ids | {"url": {"address": {"port": 1}}, "resources": resources, "attributes": attributes}, Offer
    )


def seconds(offers):
    def place():
        (book := OfferBook("*")).add(offers, 0)
        job = Waiting.of("job", "ana", 1, 0, DEMAND, tasks := len(offers) * 10)
        [(_, agents)] = decide(Situation([job], [], book.machines(0), 0)).starts
        lots = {agent: Lot.of(book.take(agent)) for agent in set(agents)}
        assert sum(bool(lots[agent].pool.take(DEMAND.needs)) for agent in agents) == tasks

    return timed(place)


def measure(*_):
    few, many = (list(map(offer, range(count))) for count in (1000, 10_000))
    small, large = map(median, zip(*[(seconds(few), seconds(many)) for _ in range(9)], strict=True))
    yield Figure("placing 10,000 tasks on 1,000 offers", "s", small, most=1)
    yield Figure("100,000 tasks on 10,000 offers", "s", large, "a tenth takes", small, most_ratio=12)
