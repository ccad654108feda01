"""The planner and the health rules hold for any job, not only for the recorded ones."""

import base64
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor.aurora.payload import read_assigned_task
from executor.aurora.translate import THERMOS_MAX_RUNS, THERMOS_RULES
from executor.job.keys.supervision import HealthCheck, ProcessSpec, predecessors
from executor.job.request import Rules
from executor.supervisor.health import Judge, ThermosJudge
from executor.supervisor.planner import Planner

CASES = sorted((Path(__file__).parents[1] / "mesos/aurora-cases").glob("*.json"))


def spec(name, **keys):
    return ProcessSpec(name=name, command="true", **keys)


@st.composite
def plans(draw):
    flags = st.sampled_from([False, False, False, True])
    specs = [
        spec(
            f"p{n}",
            daemon=draw(flags),
            ephemeral=n > 0 and draw(flags),
            max_failures=draw(st.integers(0, 3)),
            min_duration=draw(st.integers(0, 3)),
        )
        for n in range(draw(st.integers(1, 6)))
    ]
    legal = [
        (a.name, b.name)
        for i, a in enumerate(specs)
        for b in specs[i + 1 :]
        if not a.daemon and a.ephemeral <= b.ephemeral
    ]
    return specs, draw(st.lists(st.sampled_from(legal), max_size=6)) if legal else []


@settings(max_examples=500)
@given(plans(), st.integers(0, 3), st.integers(0, 3), st.booleans(), st.randoms())
def test_any_plan_keeps_every_rule(plan, max_failures, max_concurrency, thermos, rng):
    specs, order = plan
    by_name = {each.name: each for each in specs}
    planner = Planner(
        specs,
        predecessors(specs, order),
        max_failures=max_failures,
        max_concurrency=max_concurrency,
        rules=THERMOS_RULES if thermos else Rules(),
    )
    now, running, last_end, done, dead, failures = 0, [], {}, set(), set(), dict.fromkeys(by_name, 0)

    def blocked(name):
        return any(b == name and (a in dead or blocked(a)) for a, b in order)

    def may_start(name):
        waits = (
            any(b == name and a not in done for a, b in order)
            or now < last_end.get(name, -99) + by_name[name].min_duration
        )
        return name not in {*running, *done, *dead} and not waits and not 0 < max_concurrency <= len(running)

    for _ in range(60):
        left = [each.name for each in specs if not each.ephemeral and each.name not in done | dead]
        expected = (
            False
            if 0 < max_failures <= len(dead) or (left and all(map(blocked, left)))
            else None
            if left
            else True
        )
        assert planner.succeeded is expected
        if expected is not None:
            assert planner.start_next(now + 99) is None
            return
        while started := planner.start_next(now):
            assert may_start(started.name)
            running.append(started.name)
        assert not any(map(may_start, by_name)), "something could run, and does not"
        if not running:
            assert planner.next_start() > now, "it would wait for ever"
            now = planner.next_start()
            continue
        now += rng.randint(0, 2)
        ended, how = (
            by_name[running.pop(rng.randrange(len(running)))],
            rng.choice(["ok", "ok", "exit", "signal"]),
        )
        planner.ended(ended.name, now, ok=how == "ok", by_signal=how == "signal")
        last_end[ended.name] = now
        failures[ended.name] += how == "exit" or (how == "signal" and not thermos)
        if how == "ok" and not ended.daemon:
            done.add(ended.name)
        elif 0 < ended.max_failures <= failures[ended.name]:
            (done if ended.ephemeral else dead).add(ended.name)


def test_only_thermos_stops_a_process_after_100_runs():
    for thermos in (False, True):
        planner = Planner(
            [spec("a", max_failures=0, min_duration=0)],
            {"a": set()},
            rules=THERMOS_RULES if thermos else Rules(),
        )
        for _ in range(THERMOS_MAX_RUNS):
            planner.ended(planner.start_next(0).name, 0, ok=False)
        assert planner.succeeded is (False if thermos else None)


@pytest.mark.parametrize(
    ("first", "order", "phrase"),
    [
        ({"daemon": True}, "ab", "never finishes"),
        ({"ephemeral": True}, "ab", "ephemeral"),
        ({"final": True}, "ab", "final"),
        ({}, "aba", "cycle"),
        ({}, "ax", "not a process"),
    ],
)
def test_a_plan_that_could_never_finish_is_refused(first, order, phrase):
    with pytest.raises(ValueError, match=phrase):
        predecessors([spec("a", **first), spec("b")], [order])


def verdicts(kind, results, **keys):
    """One result a second; a dot is no news."""
    judge = kind(HealthCheck(command="true", interval=1, **keys), 0)
    return "".join(
        v.name[0] if (v := judge.judge(result == "+", now)) else "." for now, result in enumerate(results)
    )


def test_mesos_health_rules():
    assert verdicts(Judge, "-----", grace=2, failures=2) == "...UF"
    assert verdicts(Judge, "-++-+--", grace=99, failures=2) == ".H.UHUF"
    assert verdicts(Judge, "----", grace=0, failures=0) == ".UUU"


def test_thermos_health_rules():
    assert verdicts(ThermosJudge, "---", grace=1.5, failures=1) == "..F"
    assert verdicts(ThermosJudge, "+--", grace=2, failures=1) == "H.F"
    assert verdicts(ThermosJudge, "-+-++", grace=2, failures=2, successes=2) == "..U.H"
    assert verdicts(ThermosJudge, "-+-+-", grace=2, failures=2, successes=2) == "..U.F"


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_payload_reads_as_auroras_own_classes_read_it(path):
    case = json.loads(path.read_text())
    task, decoded = read_assigned_task(base64.b64decode(case["task_info_data"])), case["decoded"]
    assert (task.task_id, task.ports, task.instance) == (
        decoded["taskId"],
        decoded["assignedPorts"],
        decoded["instanceId"],
    )
    assert len(task.job.task.processes) == len(decoded["task"]["executorConfig"]["data"]["task"]["processes"])


@pytest.mark.parametrize("ok", [True, False])
@pytest.mark.parametrize("is_between_runs", [True, False])
def test_once_restarts_are_ended_the_last_run_is_the_result(ok, is_between_runs):
    planner = Planner([spec("a", max_failures=0, daemon=True)], {"a": set()})
    planner.start_next(0)
    steps = [lambda: planner.end_restarts(1), lambda: planner.ended("a", 1, ok=ok)]
    for step in reversed(steps) if is_between_runs else steps:
        assert planner.succeeded is None
        step()
    assert planner.succeeded is ok and planner.start_next(100) is None
