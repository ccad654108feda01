"""From one queued job to the next on one box: supervisors that start ahead, and GPUs that are given on early."""

import random
import re
import socket

import pytest
from support import eventually, images
from support.host import STATE
from support.services import Registry
from support.team import Team, holding

from executor.scheduler.pools.host import supervisor

MANY_RESULTS = "cd $GPUEXEC_OUTPUT; seq 20000 | xargs touch"


@pytest.fixture(scope="module")
def box(boot_for_module):
    return boot_for_module(gpus=1)


@pytest.fixture
def team(box, rootfs):
    yield (team := Team(box, rootfs))
    team.close()


def spares(host):
    """A supervisor that has a task writes to that task's folder."""
    lines = host.processes()
    supervisors = {pid for pid, line in lines.items() if supervisor.__name__ in line}
    return {pid for pid in supervisors if "/jobs/" not in str(host.path(f"/proc/{pid}/fd/1").readlink())}


def with_one_waiting(team):
    """Returns the waiting job, which notes nothing until it is released, and its spare supervisor."""
    team.held(team.ann, "first", "--gpus=1")
    team.wait_for_starts(1)
    assert not spares(team.host)
    job = team.held(team.bob, "second", "--gpus=1")
    [spare] = eventually(lambda: spares(team.host), "a spare")
    return job, spare


def has_a_task(host, pid):
    return pid in host.processes() and pid not in spares(host)


def test_the_next_job_gets_a_supervisor_that_was_started_while_it_waited(team):
    job, spare = with_one_waiting(team)
    team.release("first"), team.wait_for_starts(2)
    assert has_a_task(team.host, spare)
    team.release("second")
    assert team.succeed(job)


@pytest.mark.parametrize("change", ["killed", "upgraded"])
def test_a_spare_that_is_dead_or_older_than_the_installation_is_not_used(team, change):
    job, spare = with_one_waiting(team)
    if change == "killed":
        team.host.output("kill", "-9", spare)
    else:
        copy = team.host.folder / "supervisor.py"
        team.host.sh(f"cp {supervisor.__file__} {copy}; mount --bind {copy} {supervisor.__file__}")
    team.release("first"), team.wait_for_starts(2)
    assert spare not in team.host.processes()
    team.release("second")
    assert team.succeed(job) and [each["attempts"] for each in team.bob.json("ps", job)] == [1]
    if change == "upgraded":
        team.host.output("umount", supervisor.__file__)


@pytest.mark.parametrize("end", ["its job is withdrawn", "the scheduler is killed"])
@pytest.mark.slow
def test_a_spare_does_not_stay(team, end):
    job, _ = with_one_waiting(team)
    team.kill() if "scheduler" in end else team.bob.output("gpuexec", "kill", job)
    eventually(lambda: not spares(team.host), "the spare to exit")


def events(team, *jobs):
    """The order in which the scheduler has heard of the tasks' starts and ends."""
    said = re.findall(r"(job-\w+)\.0\.1: TASK_(STARTING|FINISHED)", team.log.read_text())
    return [(jobs.index(job), state) for job, state in said]


def test_the_next_job_starts_while_the_last_ones_results_are_listed_and_they_all_arrive(team):
    output = team.ann.folder / "out"
    first = team.detach(
        team.ann, "first", f"{holding('first')}; {MANY_RESULTS}", "--gpus=1", f"--output={output}"
    )
    second = team.quick(team.bob, "second", "--gpus=1")
    team.release("first")
    assert team.succeed(first, second) and len(list(output.iterdir())) == 20000
    order = events(team, first, second)
    assert order.index((1, "STARTING")) < order.index((0, "FINISHED"))


@pytest.mark.parametrize(
    ("flags", "end"), [((), "true"), (["--retries=1"], "[ -e /w/once ] || ! touch /w/once")]
)
@pytest.mark.slow
def test_a_follower_and_a_retry_keep_their_turn_before_a_later_job(team, flags, end):
    first = team.detach(team.ann, "first", f"{holding('first')}; {MANY_RESULTS}; {end}", "--gpus=1", *flags)
    follower = [] if flags else [team.quick(team.ann, "follower", "--gpus=1", f"--after={first}")]
    later = team.quick(team.ann, "later", "--gpus=1")
    team.release("first")
    assert team.succeed(first, *follower, later)
    assert team.started() == ["first", "first" if flags else "follower", "later"]


@pytest.mark.slow
def test_jobs_that_publish_one_port_follow_each_other(team):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = "--gpus=1", f"--publish={probe.getsockname()[1]}:80"
    first = team.detach(team.ann, "first", f"{holding('first')}; {MANY_RESULTS}", *flags)
    rest = [team.quick(team.ann, f"next-{number}", *flags) for number in range(3)]
    team.release("first")
    assert team.succeed(first, *rest)


@pytest.mark.slow
def test_an_image_that_would_crowd_the_disk_is_left_to_its_own_launch(boot, rootfs, base_layer):
    host = boot(gpus=1)
    host.sh(f"mkdir -p {STATE}; mount -t tmpfs -o size=120m,mode=755 none {STATE}")
    large = images.tar_of(images.entry("weights", random.Random(1).randbytes(30 << 20)))
    image, team = Registry(host, 5000).push_layers("team/large:1", [base_layer, large]), Team(host, rootfs)
    team.held(team.ann, "first", "--gpus=1")
    job = team.ann.output("gpuexec", "submit", "-d", f"--image={image}", "--gpus=1", "--", "true").strip()
    eventually(lambda: "so it is not fetched early" in team.log.read_text(), "the prefetch to give up")
    assert image not in host.output("gpuexec", "image", "ls")
    team.release("first")
    assert team.succeed(job)


@pytest.mark.slow
def test_a_prefetch_makes_room_but_not_from_the_images_of_jobs_ahead(boot, rootfs, base_layer):
    host = boot(gpus=1)
    registry, team = Registry(host, 5000), Team(host, rootfs)

    def push(name):
        own = images.tar_of(images.entry("weights", random.Random(name).randbytes(20 << 20)))
        return registry.push_layers(f"team/{name}:1", [base_layer, own])

    names = first, stale, second, third = [push(name) for name in ("first", "stale", "second", "third")]
    host.output("gpuexec", "image", "pull", first, stale)
    host.sh(f"touch -d '2 hours ago' {STATE}/images/names/*")
    team.configure(f"images.max_size = {host.json('image', 'ls')['size'] + (10 << 20)}")
    team.held(team.ann, "hog", "--gpus=1")
    submit = "gpuexec", "submit", "-d", "--gpus=1"
    jobs = [
        team.ann.output(*submit, f"--image={image}", f"--pull={pull}", "--", "true").strip()
        for image, pull in ((first, "never"), (second, "missing"), (third, "missing"))
    ]
    eventually(lambda: "images.max_size" in team.log.read_text(), "the last prefetch to give up")
    stored = host.output("gpuexec", "image", "ls")
    assert [name in stored for name in names] == [True, False, True, False]
    team.release("hog")
    assert team.succeed(*jobs)
