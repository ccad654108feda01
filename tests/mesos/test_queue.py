"""The team's queue, on one box and on real Mesos at its default allocation interval. Each has four GPUs."""

import shutil
import time

import pytest
from support import assert_refused
from support.team import holding


def test_priority_comes_first_then_the_user_who_has_had_the_least_and_then_age(team):
    team.configure('queue.may_use_high = ["2001"]')
    team.held(team.ann, "hog", "--gpus=4")
    team.wait_for_starts(1)
    jobs = [
        team.quick(user, name, "--gpus=4", f"--priority={priority}")
        for user, name, priority in [
            (team.bob, "idle", "low"),
            (team.ann, "first", "normal"),
            (team.ann, "second", "normal"),
            (team.bob, "bobs", "normal"),
            (team.ann, "urgent", "high"),
        ]
    ]
    assert_refused(team.submit(team.bob, ":", "--priority=high"), "may not use the priority high", code=2)
    order = ["urgent", "bobs", "first", "second", "idle"]
    team.wait_for_reason("urgent", "room is kept for it")
    assert list(team.waiting()) == order
    team.release("hog")
    assert team.succeed(*jobs) and team.started() == ["hog", *order]


@pytest.mark.parametrize("size", [["--gpus=4"], ["--gpus=2", "--instances=2", "--gang"]], ids=["one", "gang"])
@pytest.mark.slow
def test_room_is_kept_for_a_large_job_but_for_what_ends_in_time(team, size):
    team.held(team.ann, "long", "--gpus=1", "--deadline=1h")
    team.wait_for_starts(1)
    large = team.quick(team.ann, "large", *size)
    small = team.quick(team.ann, "small", "--gpus=1")
    assert team.succeed(team.quick(team.ann, "brief", "--gpus=1", "--deadline=1m"))
    team.wait_for_reason("small", f"room is kept for {large}")
    assert 3500 < team.waiting()["large"]["starts"] - time.time() < 3700
    team.release("long")
    assert team.succeed(large, small)
    assert team.started() == ["long", "brief", *["large"] * (1 + ("--gang" in size)), "small"]


def test_a_low_job_gives_way_with_its_grace_and_goes_on_from_its_checkpoint(team):
    script = """cd $GPUEXEC_RESUME; [ -e saved ] && exec cat saved
        trap 'sleep 4; echo step 7 >saved; exit 143' TERM; echo low >>/w/order; sleep 1000 & wait"""
    (checkpoints := team.ann.folder / "checkpoints").mkdir(), shutil.chown(checkpoints, 2001)
    low = team.detach(team.ann, "low", script, "--gpus=4", "--priority=low", f"--resume={checkpoints}")
    team.wait_for_starts(1)
    team.held(team.bob, "needy", "--gpus=1")
    assert team.wait_for_starts(2) == ["low", "needy"]
    [instance] = team.ann.json("ps", low)
    assert (instance["state"], instance["cause"]) == ("waiting", "preempted")
    team.release("needy")
    result = team.ann.gpuexec("attach", low)
    assert (result.returncode, result.stdout) == (0, "step 7\n"), result.stderr
    assert [(each["attempts"], each["retries"]) for each in team.ann.json("ps", low)] == [(2, 0)]


def test_a_job_runs_after_a_success_and_ends_with_the_reason_after_a_failure(team):
    team.held(team.ann, "train")
    bad = team.detach(team.ann, "bad", f"{holding('bad')}; exit 3")
    good, never = team.quick(team.ann, "eval", "--after=train"), team.quick(team.ann, "never", "--after=bad")
    nor = team.quick(team.ann, "nor", "--after=never", "--after=train")
    assert_refused(team.submit(team.bob, ":", "--after=train"), "not a job of yours", code=2)
    team.wait_for_starts(2), team.wait_for_reason("eval", "it runs after job-")
    team.release("bad", "train")
    assert team.ann.gpuexec("wait", good).stdout == "0\n"
    for job, culprit in (never, bad), (nor, never):
        assert team.ann.gpuexec("wait", job).stdout == "125\n"
        [instance] = team.ann.json("ps", job)
        assert instance["cause"] == "after" and culprit in instance["message"]
    assert sorted(team.started()) == ["bad", "eval", "train"]


@pytest.mark.slow
def test_each_user_keeps_within_the_limits(team):
    team.configure(
        'queue = {gpus_per_user = 2, waiting_per_user = 1, default_deadline = "1h", longest_deadline = "2h"}'
    )
    assert_refused(team.submit(team.ann, ":", "--gpus=3"), "may hold 2", code=2)
    assert_refused(team.submit(team.ann, ":", "--deadline=3h"), "the longest is 7200 s", code=2)
    sweep = team.held(team.ann, "sweep", "--gpus=1", "--instances=3")
    team.wait_for_starts(2), team.wait_for_reason("sweep", "may hold 2 GPUs")
    assert_refused(team.submit(team.ann, ":"), "has 1 jobs waiting already")
    assert team.succeed(team.quick(team.bob, "bobs", "--gpus=2"))
    [running] = [row for row in team.cy.json("queue") if row["state"] == "running"]
    assert running["instances"] == 2 and 3500 < running["ends"] - time.time() < 3700
    team.release("sweep")
    assert team.succeed(sweep) and team.started() == ["sweep", "sweep", "bobs", "sweep"]


def test_a_limit_holds_across_the_host_and_the_roles(team):
    team.configure('queue = {gpus_per_user = 1, roles = ["ml"]}')
    team.held(team.host, "first", "--gpus=1")
    team.wait_for_starts(1)
    second = team.quick(team.host, "second", "--gpus=1", "--role=ml")
    team.wait_for_reason("second", "may hold 1 GPUs")
    team.release("first")
    assert team.succeed(second)


def test_nothing_is_lost_or_run_twice_when_the_scheduler_is_killed(team):
    script = "echo {{params.n}} >>/w/order; sleep 0.3; echo {{params.n}} $TOKEN >$GPUEXEC_OUTPUT/result"
    flags = "--gpus=1", "--param=n=0,1,2,3,4,5,6,7,8,9", "--output=out", "--secret=TOKEN"
    options = {"cwd": team.ann.folder, "env": {"TOKEN": "t0ps3cret"}}
    follower = team.ann.spawn("gpuexec", "submit", *team.argv(script, *flags), **options)
    for count in 1, 3, 5, 8, 10:
        team.wait_for_starts(count)
        team.kill(), team.start()
    assert follower.wait(100) == 0, follower.stderr.read()
    assert sorted(team.started()) == list("0123456789")
    results = sorted(team.ann.folder.glob("out/*/result"))
    assert [path.read_text() for path in results] == [f"{n} t0ps3cret\n" for n in range(10)]
    assert {path.stat().st_uid for path in results} == {2001}


@pytest.mark.slow
def test_root_can_stop_any_job_and_its_user_is_told(team):
    follower = team.ann.spawn("gpuexec", "submit", *team.argv(holding("mine"), "--name=mine", "--gpus=1"))
    team.wait_for_starts(1)
    [row] = team.bob.json("queue")
    assert (row["name"], row["user"], row["gpus"]) == ("mine", "2001", 1)
    for verb in "kill", "logs", "attach", "wait", "rm", "retry", "ps":
        result = team.bob.gpuexec(verb, row["id"])
        assert result.returncode and row["id"] in result.stderr and not result.stdout, verb
    assert team.host.gpuexec("kill", row["id"], env={"SUDO_UID": "2003", "SUDO_GID": "2003"}).returncode == 0
    assert follower.wait(60) == 143 and "stopped by 2003, as root" in follower.stderr.read()


@pytest.mark.slow
def test_usage_has_each_users_labels_and_shows_a_user_only_their_own(team):
    for user, label in (team.ann, "nlp"), (team.bob, "vision"):
        assert team.submit(user, "sleep 0.2", "--gpus=2", f"--label=team={label}").returncode == 0

    def labels(user):
        table = user.output("gpuexec", "usage", "--by=label:team")
        return [label for label in ("nlp", "vision") if label in table]

    assert (labels(team.host), labels(team.ann), labels(team.cy)) == (["nlp", "vision"], ["nlp"], [])
