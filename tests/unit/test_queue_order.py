"""Worked examples of the queue's order, each small enough to follow by hand."""

import math

import pytest
from support.queue_model import HIGH, LOW, Agent, Job, Pool, Task, World

from executor.scheduler.policy.decision import decide
from executor.scheduler.policy.order import in_order
from executor.scheduler.policy.outlook import Reasons, forecast
from executor.scheduler.policy.placement import Room
from executor.scheduler.policy.prefetching import likely_places
from executor.scheduler.policy.shares import Shares
from executor.scheduler.policy.situation import Machine, Situation


def on(agent_id, job, number=0, started=0, is_leaving=False):
    return Task(job, number, agent_id, started, math.inf, is_leaving).running()


def situation(waiting, running=(), gpus=(4,), shares=None, limits=None, offered=None):
    """Describes machines m0, m1… that have those GPUs, at time 0. `offered` names any on offer."""
    machines = []
    for number, count in enumerate(gpus):
        agent = Agent(f"m{number}", count)
        idle = agent.total
        for task in running:
            idle.subtract(task.needs if task.agent_id == agent.id else {})
        free = dict(idle) if offered is None or agent.id in offered else {}
        machines.append(Machine(Room(agent.id, free, {}), dict(idle), dict(agent.total)))
    return Situation([job.waiting() for job in waiting], running, machines, 0, shares or {}, limits or {})


def names(pairs):
    return [job.job_id for job, _ in pairs]


def reasons(state):
    explained = Reasons(state, decide(state))
    return {job.job_id: explained.why(job) for job in state.waiting}


def starts_told(state):
    return dict(forecast(state, in_order(state)))


def test_priority_comes_first_then_the_lighter_user_then_age():
    jobs = [
        Job("idle", "cy", 0, rank=LOW),
        Job("heavy", "ann", 1),
        Job("second", "bob", 3),
        Job("first", "bob", 2),
        Job("urgent", "ann", 4, rank=HIGH),
    ]
    state, expected = (
        situation(jobs, gpus=[8], shares={"ann": 5000}),
        ["urgent", "first", "second", "heavy", "idle"],
    )
    assert [job.job_id for job in in_order(state)] == names(decide(state).starts) == expected


def test_jobs_that_were_submitted_at_the_same_time_keep_their_order():
    assert names(decide(situation([Job(name) for name in "abcdef"])).starts) == list("abcd")


def test_age_decides_between_equal_users_also_after_a_job_that_does_not_fit():
    jobs = [Job("huge", "ann", 0, gpus=8), Job("older", "bob", 1), Job("newer", "ann", 2)]
    assert names(decide(situation(jobs, gpus=[1])).starts) == ["older"]


def test_two_sweeps_share_the_gpus_that_come_free_at_once():
    jobs = [Job("a", "ann", 0, instances=9), Job("b", "bob", 1, instances=9)]
    assert names(decide(situation(jobs)).starts) == ["a", "b", "a", "b"]


def test_use_counts_for_half_after_a_half_life():
    shares = Shares()
    shares.advance(0, {"ann": 2}, 86400)
    shares.advance(10, {}, 86400)
    assert shares.used == {"ann": pytest.approx(20, rel=1e-3)}
    shares.advance(86410, {}, 86400)
    assert shares.used == {"ann": pytest.approx(10, rel=1e-3)}


@pytest.mark.parametrize(
    ("deadline", "later", "starts"),
    [
        (100, {}, False),
        (100, {"deadline": 90, "grace": 10}, True),
        (100, {"deadline": 91, "grace": 10}, False),
        (100, {"rank": LOW}, True),
        (100, {"gpus": 0}, True),
        (None, {"deadline": 1}, False),
    ],
)
def test_kept_room_is_only_for_a_job_that_ends_in_time_or_is_low(deadline, later, starts):
    running = [on("m0", Job("busy", deadline=deadline))]
    decision = decide(situation([Job("large", gpus=4), Job("later", submitted=1, **later)], running))
    assert (decision.kept.job.job_id, decision.kept.at) == ("large", deadline or math.inf)
    assert names(decision.starts) == ["later"] * starts


def test_later_jobs_share_only_what_the_kept_job_will_leave_over():
    running = [on("m0", Job("busy", gpus=4, deadline=100))]
    jobs = [Job("large", gpus=6), *(Job(f"small{n}", submitted=1 + n) for n in range(4))]
    assert names(decide(situation(jobs, running, gpus=[8])).starts) == ["small0", "small1"]


def test_room_is_kept_for_a_gang_on_no_more_machines_than_it_needs():
    running = [on(f"m{n}", Job("busy", deadline=100 * (n + 1)), n) for n in range(3)]
    jobs = [Job("gang", gpus=4, instances=2, gang=True), Job("later", submitted=1)]
    decision = decide(situation(jobs, running, gpus=[4, 4, 4]))
    assert (decision.kept.at, sorted(decision.kept.spare)) == (200, ["m0", "m1"])
    assert [agents for _, agents in decision.starts] == [["m2"]]


@pytest.mark.parametrize(("now", "starts"), [(3599, ["light"]), (3600, [])])
def test_a_job_that_has_been_passed_for_an_hour_goes_before_fair_share(now, starts):
    running, large = [on("m0", Job("busy"))], Job("large", gpus=4)
    first = decide(situation([large, Job("small", submitted=1)], running, [4, 1]))
    assert first.passed == {"large": 0}
    state = situation([large, Job("light", "bob", 2)], [*running, on("m1", Job("small"))], [4, 1])
    assert names(decide(state._replace(now=now, passed=first.passed)).starts) == starts


def test_kept_room_is_also_kept_within_its_users_limit():
    """If `small` started, the limit would hold `large` back when its machine came free."""
    running = [on("m0", Job("busy", "bob", deadline=100))]
    state = situation([Job("large", gpus=4), Job("small", submitted=1)], running, [4, 2], limits={"ann": 4})
    assert decide(state).starts == []
    assert reasons(state)["small"] == "ann may hold 4 GPUs at once"


@pytest.mark.parametrize(("gpus", "starts"), [([4, 4], ["small"]), ([8, 4], [])])
def test_what_a_limit_leaves_is_saved_for_the_first_job_only_if_that_could_ever_run(gpus, starts):
    jobs = [Job("large", gpus=8), Job("small", submitted=1)]
    assert names(decide(situation(jobs, [on("m0", Job("busy"))], gpus, limits={"ann": 8})).starts) == starts


def victims(state):
    return sorted(task.job_id for task, _ in decide(state).preempted)


def test_the_newest_low_tasks_give_way_and_only_as_many_as_are_needed():
    running = [on("m0", Job(f"low{n}", rank=LOW), started=n - 9) for n in range(4)]
    assert victims(situation([Job("needy", gpus=2)], running)) == ["low2", "low3"]


def test_a_small_low_task_stays_if_a_large_one_must_go_anyway():
    running = [on("m0", Job("large", gpus=3, rank=LOW), started=-9), on("m0", Job("small", rank=LOW))]
    assert victims(situation([Job("needy", instances=2)], running)) == ["large"]


def test_no_low_task_is_stopped_for_a_job_that_would_still_not_fit():
    running = [on("m0", Job("low", gpus=3, rank=LOW)), on("m0", Job("firm"))]
    assert victims(situation([Job("needy", gpus=4)], running)) == []


def test_a_users_own_low_task_gives_up_its_part_of_the_limit():
    running = [on("m0", Job("low", gpus=2, rank=LOW))]
    state = situation([Job("needy")], running, [2, 2], limits={"ann": 2})
    assert (victims(state), decide(state).starts) == (["low"], [])
    assert reasons(state) == {"needy": "the tasks that hold its room are stopping"}


def test_a_low_task_does_not_bring_about_its_own_preemption():
    """If ann's low task put her behind bob, his job would stop it, which would put her before him again."""
    jobs = [
        Job("busy", "cy", 0, work=1000),
        Job("large", "ann", 1, gpus=4),
        Job("small", "bob", 2, gpus=3),
        Job("low", "ann", 3, gpus=3, rank=LOW, grace=10),
    ]
    pool = Pool(World([Agent("m0", 4)], jobs, shares={"bob": 500})).run()
    assert [task.job.id for task in pool.tasks] == ["busy", "low", "large", "small"]


def test_room_that_has_yet_to_be_offered_is_claimed_in_order():
    state = situation([Job("first", gpus=4), Job("second", submitted=1)], offered=[])
    assert names(decide(state).claims) == ["first"]
    assert reasons(state) == {
        "first": "it has room, which it is about to be offered",
        "second": "the jobs before it have the room, and room is kept for it",
    }


def test_a_long_queue_is_started_over_several_decisions_and_nobody_is_told_of_room_meanwhile():
    jobs = [Job(f"j{n}") for n in range(130)]
    assert reasons(situation(jobs, gpus=[60, 60]))["j129"] == "the jobs before it are being started"
    pool = Pool(World([Agent("m0", 60), Agent("m1", 60)], jobs)).run(until=1)
    assert list(pool.first_start) == [job.id for job in jobs[:120]]


def test_the_forecast_looks_past_a_job_that_can_never_start_and_sees_who_slips_in():
    running = [on("m0", Job("long", gpus=2, deadline=100)), on("m0", Job("short", gpus=2, deadline=20))]
    jobs = [
        Job("huge", gpus=8),
        Job("large", submitted=1, gpus=4, deadline=50),
        Job("endless", submitted=2, gpus=4),
        Job("brief", submitted=3, deadline=30),
        Job("untold", submitted=4),
    ]
    assert starts_told(situation(jobs, running)) == {"brief": 20, "large": 100, "endless": 150}


def test_one_users_limit_does_not_put_off_the_forecast_for_another():
    running = [on("m0", Job("mine", deadline=100)), on("m0", Job("theirs", "cy", gpus=3, deadline=20))]
    state = situation([Job("a"), Job("b", "bob")], running, shares={"bob": 5000}, limits={"ann": 1})
    assert starts_told(state) == {"b": 20, "a": 100}


def fetched_ahead(state, most=4):
    """Each job's image is the first letter of its name."""
    return list(likely_places(state, decide(state), lambda job: job.job_id[0], most))


def test_images_are_fetched_to_where_tasks_end_first_and_to_one_agent_more():
    ends = {"m0": 300, "m1": 100, "m2": 200, "m3": 400}
    running = [on(agent, Job(agent, "cy", 0, gpus=4))._replace(ends=end) for agent, end in ends.items()]
    state = situation([Job("b", "ann", 2, gpus=4), Job("a", "ann", 1, gpus=4)], running, gpus=[4] * 4)
    assert fetched_ahead(state) == [("m1", "a"), ("m2", "a"), ("m2", "b"), ("m0", "b")]
    assert fetched_ahead(state, most=1) == [("m1", "a"), ("m2", "a"), ("m0", "b")]
    assert not fetched_ahead(state, most=0)


def test_nothing_is_fetched_for_a_job_that_starts_or_to_an_agent_that_is_too_small():
    jobs = [Job("now", "ann", 1), Job("large", "ann", 2, gpus=8), Job("larger", "ann", 3, gpus=16)]
    assert fetched_ahead(situation(jobs, [on("m1", Job("old", "cy", 0, gpus=8))], gpus=[4, 8])) == [
        ("m1", "l")
    ]
