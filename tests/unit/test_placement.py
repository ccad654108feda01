"""Resources, constraints, placement and the offers that a framework holds."""

from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.job.model import Job
from executor.scheduler.policy.amounts import capacity
from executor.scheduler.policy.attributes import constraints_of
from executor.scheduler.policy.decision import decide
from executor.scheduler.policy.placement import Demand, Room, place, shortfall
from executor.scheduler.policy.situation import Situation, Waiting
from executor.scheduler.pools.mesos.api.wire import Offer
from executor.scheduler.pools.mesos.offers import OfferBook
from executor.scheduler.pools.mesos.resending import Revivals
from executor.scheduler.pools.mesos.resources import OfferedResources, port_numbers
from isolators.gpu.requirements import Needs

ONE_GPU = Demand({"gpus": 1})


def scalar(name, value, **more):
    return {"name": name, "scalar": {"value": value}, **more}


def rooms(**gpus):
    return [Room(name, {"gpus": count, "cpus": 8}, {}) for name, count in gpus.items()]


def offer(offer_id, gpus, **more):
    ids = {"id": {"value": offer_id}, "agent_id": {"value": offer_id[0]}, "hostname": offer_id[0]}
    return msgspec.convert(
        ids | more | {"url": {"address": {"port": 1}}, "resources": [scalar("gpus", gpus)]}, Offer
    )


def ids(offers):
    return [each.id.value for each in offers]


def test_reservations_go_first_and_volumes_and_revocable_resources_never():
    reserved = scalar("cpus", 0.3, reservations=[{"role": "ml"}])
    pool = OfferedResources(
        [scalar("cpus", 1), reserved, scalar("cpus", 9, revocable={}), scalar("disk", 9, disk={})]
    )
    assert pool.take({"cpus": 1.1, "gpus": 0}) == [reserved, scalar("cpus", 0.8)]
    assert pool.free == {"cpus": 0.2} and [capacity(pool.free, {"cpus": n}) for n in (0.1, 0.201)] == [2, 0]


def test_no_port_is_given_twice():
    pool = OfferedResources(
        [{"name": "ports", "ranges": {"range": [{"begin": 1, "end": 3}, {"begin": "7", "end": "8"}]}}]
    )
    assert [port_numbers(pool.take({"ports": n})) for n in (2, 2, 1)] == [[1, 2], [3, 7], [8]]
    assert pool.free == {"ports": 0}


def test_packing_keeps_whole_agents_and_spreading_evens_them_out():
    assert place(ONE_GPU, 3, rooms(big=8, used=2, half=4)) == ["used", "used", "half"]
    assert place(Demand({"cpus": 1}), 1, rooms(gpu=1, plain=0)) == ["plain"]
    assert place(ONE_GPU._replace(gang=True), 3, rooms(big=8, used=2, half=4)) == ["half"] * 3
    busy, idle = rooms(busy=8, idle=2)
    assert (
        place(ONE_GPU._replace(spread=True), 4, [busy._replace(occupants=3), idle])
        == ["idle"] * 2 + ["busy"] * 2
    )


@given(
    st.lists(st.integers(0, 8), max_size=6),
    st.integers(1, 3),
    st.integers(1, 12),
    st.booleans(),
    st.booleans(),
)
def test_placement_fills_what_fits_and_never_overfills(sizes, gpus, count, spread, gang):
    demand, offered = (
        Demand({"gpus": gpus}, (), spread, gang),
        rooms(**{str(n): s for n, s in enumerate(sizes)}),
    )
    chosen, slots = place(demand, count, offered), sum(size // gpus for size in sizes)
    assert len(chosen) == (0 if gang and slots < count else min(slots, count))
    assert all(taken * gpus <= sizes[int(name)] for name, taken in Counter(chosen).items())
    assert (shortfall(demand, count, offered, "offer") is None) == bool(chosen)


@pytest.mark.parametrize(
    ("text", "holds"),
    {
        "gpu_model~a100": True,
        "gpu_model=NVIDIA A100 SXM4": True,
        "gpu_memory>=40g": True,
        "gpu_memory > 40GiB": False,
        "gpu_cuda>=12.9": True,
        "gpu_cuda=12.1": False,
        "rack=r1|r2": True,
        "rack!=r2": False,
        "zone!=z": True,
        "zone=z": False,
        "rack>3": False,
    }.items(),
)
def test_constraints(text, holds):
    agent = {"gpu_model": "NVIDIA-A100-SXM4", "gpu_memory": "40960", "gpu_cuda": "v12.10", "rack": "r2"}
    [constraint] = constraints_of(Job(constraints=(text,)))
    assert constraint.holds(agent) is holds


def test_requires_passes_over_only_agents_that_say_they_fall_short():
    [hint] = constraints_of(Job(gpus=Job().gpus.parse(1), requires=Needs(driver="550")))
    assert [hint.holds(agent) for agent in ({}, {"gpu_driver": "v535.1"}, {"gpu_driver": "v560.1"})] == [
        1,
        0,
        1,
    ]


def test_the_reason_names_what_is_short():
    assert shortfall(Demand({"gpus": 4}), 1, rooms(a=2, b=1), "offer").endswith(
        "needs 4 GPUs; the largest offer has 2"
    )
    mixed = [Room("a", {"gpus": 1, "cpus": 1}, {}), Room("b", {"cpus": 9}, {})]
    assert shortfall(Demand({"gpus": 1, "cpus": 2}), 1, mixed, "offer").endswith("with enough GPUs has 1")


def chosen_for(demand, count, book, date=0):
    waiting = Waiting.of("job", "ana", 1, 0, demand, count)
    decision = decide(Situation([waiting], [], book.machines(date), date))
    return "".join(agent for _, agents in decision.starts for agent in agents)


def test_one_agents_offers_are_combined_and_a_rescinded_one_is_not_used():
    (book := OfferBook("*")).add([offer("a1", 1), offer("b1", 2), offer("a2", 1), offer("c1", 1)], 0)
    book.rescind("b1")
    assert chosen_for(Demand({"gpus": 2}), 5, book) == "a" and ids(book.take("a")) == ["a1", "a2"]
    assert ids(book.take_unwanted((), 0)) == ["c1"]


def test_a_gang_holds_offers_only_briefly():
    (book := OfferBook("*")).add([offer("a1", 1), offer("b1", 0)], 10)
    assert chosen_for(ONE_GPU._replace(gang=True), 2, book) == ""
    assert ids(book.take_unwanted({"a"}, held_before=9)) == ["b1"]
    assert ids(book.take_unwanted({"a"}, held_before=11)) == ["a1"]


def test_filters_are_lifted_only_for_new_work_or_room_and_ever_less_often():
    (revivals := Revivals()).note_revival(0)
    revivals.note_filter()
    assert not revivals.is_due(False, 600)
    times = []
    for now in range(100):
        if revivals.is_due(True, now):
            times.append(now), revivals.note_revival(now), revivals.note_filter()
    assert times == [1, 3, 7, 15, 31, 61, 91]
    revivals.note_new_work()
    assert revivals.is_due(False, 92)


@pytest.mark.parametrize(
    ("start", "duration", "deadline", "chosen"),
    [
        (-60, None, None, "bb"),
        (-60, 120, 5, "bb"),
        (-60, 30, None, "abb"),
        (300, 60, None, "bb"),
        (300, 60, 200, "abb"),
        (7200, 60, None, "bba"),
        (7200, 60, 8000, "bb"),
    ],
)
def test_an_agent_is_avoided_as_its_maintenance_nears(start, duration, deadline, chosen):
    date, nanoseconds = 1.7e9, lambda seconds: {"nanoseconds": int(seconds * 1e9)}
    window = {"start": nanoseconds(date + start), "duration": duration and nanoseconds(duration)}
    (book := OfferBook("*")).add([offer("a1", 1, unavailability=window), offer("b1", 2)], 0)
    assert chosen_for(ONE_GPU._replace(deadline=deadline), 3, book, date) == chosen


def test_an_agent_that_has_the_image_comes_first_unless_that_would_split_a_gang_or_crowd_a_spread():
    rooms = [
        Room("cold", {"gpus": 2}, {}),
        Room("warm", {"gpus": 4}, {}, is_cold=False),
        Room("big", {"gpus": 8}, {}),
    ]
    one = Demand({"gpus": 1})
    assert place(one, 5, rooms) == ["warm"] * 4 + ["cold"]
    assert place(one._replace(spread=True), 3, rooms) == ["warm", "big", "cold"]
    assert place(one._replace(gang=True), 6, rooms) == ["big"] * 6
    assert place(one, 1, [rooms[0], rooms[1]._replace(is_suspect=True)]) == ["cold"]
