"""What the team's scheduler fetches while a job waits, on one box and on Mesos, from a real registry."""

import json
import os
import signal
import time

import pytest
from support import eventually, images
from support.host import STATE
from support.services import Registry, password_auth


@pytest.fixture(scope="module")
def registries(_team_site):
    """One registry that anyone may read, and one that wants a password."""
    host = _team_site[0]
    return Registry(host, 5000), Registry(host, 5001, password_auth(host.folder))


@pytest.fixture
def new_image(registries, base_layer, request):
    """Pushes an image that no other test has. Its entry point leaves a mark at /w."""

    def push(word):
        layer = images.tar_of(images.entry("word", f"{word} {request.node.name}\n".encode()))
        config = {"Entrypoint": ["sh", "-c", "cut -d ' ' -f1 /word >>/w/order"]}
        return registries[0].push_layers(f"team/{word}:{time.time_ns()}", [base_layer, layer], config)

    return push


def stored(team):
    return team.host.output("gpuexec", "image", "ls")


def fill_the_gpus(team):
    team.held(team.bob, "hog", "--gpus=4")
    team.wait_for_starts(1)


def submit(team, user, image, *flags):
    argv = "submit", "-d", f"--image={image}", f"--volume={team.shared}:/w", "--gpus=4", *flags
    return user.output("gpuexec", *argv, cwd=user.folder).strip()


def prefetches(team):
    return [line.split()[-6] for line in team.log.read_text().splitlines() if " fetches for " in line]


def wait_until_none_is_left(team):
    eventually(lambda: not any(team.host.path(f"{STATE}/jobs/{each}").exists() for each in prefetches(team)))
    eventually(lambda: len(list(team.host.path(f"{STATE}/tasks").glob("[0-9a-f]*"))) <= 1)


def wait_for_a_prefetch_to_end(team, state):
    def has_ended():
        return any(f"{each}.0.1: {state}" in team.log.read_text() for each in prefetches(team))

    eventually(has_ended, f"a prefetch to be {state}")


def test_a_waiting_jobs_image_is_pulled_with_no_gpu_and_leaves_no_trace(team, registries, new_image):
    fill_the_gpus(team)
    history, image = team.host.json("ps", "--all"), new_image("early")
    job = submit(team, team.ann, image)
    wait_for_a_prefetch_to_end(team, "TASK_FINISHED")
    assert image in stored(team) and team.started() == ["hog"]
    wait_until_none_is_left(team)
    assert [each["id"] for each in team.ann.json("ps", "--jobs", "--all")] == [job]
    assert [each["id"] for each in team.host.json("ps", "--all")] == [each["id"] for each in history]
    downloads = registries[0].blob_downloads()
    team.release("hog")
    assert team.succeed(job) and team.started() == ["hog", "early"]
    assert registries[0].blob_downloads() == downloads and len(prefetches(team)) == 1


def test_code_in_a_registry_is_fetched_too(team, registries, new_image, _team_site):
    if not _team_site[1]:
        pytest.skip("a job on the scheduler's own host has its code there already")
    team.configure(f'submit.code_store = "{registries[0].address}/team/code"')
    (project := team.ann.folder / "project").mkdir()
    (project / "weights").write_bytes(os.urandom(2_000_000))
    fill_the_gpus(team)
    job = submit(team, team.ann, new_image("coded"), "--code=project")
    wait_for_a_prefetch_to_end(team, "TASK_FINISHED")
    assert "team/code" in stored(team)
    team.release("hog")
    assert team.succeed(job)


def test_a_private_image_is_fetched_with_its_own_jobs_login_alone(team, registries, new_image):
    image = new_image("private").replace(":5000", ":5001")
    fill_the_gpus(team)
    stranger = submit(team, team.cy, image)
    wait_for_a_prefetch_to_end(team, "TASK_FAILED")
    assert image not in stored(team) and team.cy.json("ps", stranger)[0]["state"] == "waiting"
    keys = {"registry_auth": {"username": "alice", "password": "secret"}}
    argv = "submit", "-d", f"--volume={team.shared}:/w", "--gpus=4", "job.json"
    (team.ann.folder / "job.json").write_text(json.dumps(keys | {"image": image}))
    owner = team.ann.output("gpuexec", *argv, cwd=team.ann.folder).strip()
    wait_for_a_prefetch_to_end(team, "TASK_FINISHED")
    assert image in stored(team)
    team.release("hog")
    assert team.succeed(owner) and team.cy.gpuexec("wait", stranger).stdout != "0\n"
    assert team.started() == ["hog", "private"]


def test_a_prefetch_outlives_the_scheduler_is_in_no_listing_and_ends_with_its_job(
    team, registries, new_image
):
    image = new_image("stalled")
    fill_the_gpus(team)
    registries[0].send_signal(signal.SIGSTOP)
    try:
        job = submit(team, team.ann, image)
        [prefetch] = eventually(lambda: prefetches(team), "a prefetch")
        eventually(lambda: f"{prefetch}.0.1: TASK_STARTING" in team.log.read_text())
        team.kill(), team.start()
        assert [row["name"] for row in team.host.json("queue")] == ["hog", None]
        assert len(team.host.json("ps", "--jobs")) == 2
        team.ann.output("gpuexec", "kill", job)
        eventually(
            lambda: f"{prefetch}.0.1: TASK_KILLED" in team.log.read_text(), "the prefetch to be stopped"
        )
    finally:
        registries[0].send_signal(signal.SIGCONT)
    eventually(lambda: not team.host.path(f"{STATE}/jobs/{prefetch}").exists())
    assert image not in stored(team) and not prefetches(team)


def test_only_as_many_images_as_the_config_says_are_fetched_ahead_and_none_for_a_held_job(team, new_image):
    team.configure("queue.prefetch = 2")
    fill_the_gpus(team)
    names = [new_image(word) for word in ("held", "first", "second", "third")]
    jobs = [submit(team, team.bob, names[0], "--after=hog")]
    jobs += [submit(team, team.bob, name) for name in (names[1], *names[1:])]
    eventually(lambda: names[2] in stored(team), "the second image")
    time.sleep(3)
    assert [name in stored(team) for name in names] == [False, True, True, False]
    team.release("hog")
    assert team.succeed(*jobs) and team.started() == ["hog", "held", "first", "first", "second", "third"]


def test_an_image_that_was_removed_is_fetched_again_for_the_next_job_that_waits(team, new_image):
    image = new_image("again")
    for round_ in range(2):
        team.held(team.bob, f"hog{round_}", "--gpus=4")
        team.wait_for_starts(1 + 2 * round_)
        job = submit(team, team.bob, image)
        eventually(lambda: image in stored(team), "the prefetch")
        team.release(f"hog{round_}")
        assert team.succeed(job)
        eventually(lambda: team.host.gpuexec("image", "rm", image).returncode == 0, "its removal")
