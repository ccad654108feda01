"""`image pull --master` warms the agents, and `submit` goes where its image has run."""

import random
import re

import pytest
from support import assert_refused, images
from support.images import entry, tar_of
from support.storage import storage


@pytest.fixture
def served(fleet, folder, base_layer):
    with storage(
        fleet.host, images.oci_layout(folder, [base_layer, tar_of(entry("which", folder.name))])
    ) as served:
        yield served


def pull(fleet, *argv):
    return fleet.host.gpuexec("image", "pull", "--master", fleet.address, *argv)


def test_every_agent_is_warmed_although_all_gpus_are_busy(fleet, folder):
    busy = fleet.start("--gpus", "2", "--instances", "2", "--", "sh", "-c", "echo up; sleep 1000")
    assert busy.stdout.readline() and busy.stdout.readline()
    # It has no program at all.
    with storage(fleet.host, images.oci_layout(folder, [tar_of(entry("data", "x"))])) as served:
        result = pull(fleet, served.image)
    busy.terminate(), busy.wait()
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == [f"agent-{name} has {served.image}" for name in "ab"]
    assert f"{served.image}:latest" in [
        each["reference"] for each in fleet.host.json("image", "ls")["images"]
    ]


@pytest.mark.parametrize(("rack", "agent"), [("r1", "a"), ("r2", "b")])
def test_submit_prefers_the_agent_that_has_the_image_whoever_put_it_there(fleet, served, folder, rack, agent):
    assert (
        pull(fleet, "--constraint", f"rack={rack}", served.image).stdout
        == f"agent-{agent} has {served.image}\n"
    )
    env = {"GPUEXEC_STATE_DIR": str(folder / "another-user")}
    result = fleet.submit("--image", f"{served.image}:latest", "--gpus", "1", "--", "true", env=env)
    assert result.returncode == 0, result.stderr
    attempts = fleet.host.output("gpuexec", "ps", re.search(r"job-\w+", result.stderr)[0] + ".0", env=env)
    assert set(re.findall("agent-.", attempts)) == {f"agent-{agent}"}


def test_an_agent_that_fails_or_has_no_room_is_named(fleet, served):
    busy = fleet.start("--cpus", "7.5", "--constraint", "rack=r2", "--", "sh", "-c", "echo up; sleep 1000")
    assert busy.stdout.readline()
    result = pull(fleet, "--wait", "3s", f"{served.image}@sha256:{'0' * 64}")
    busy.terminate(), busy.wait()
    assert (result.returncode, result.stdout) == (125, "")
    assert "agent-a: " in result.stderr and "agent-b: no offer fitted within 3 s" in result.stderr


def test_what_no_agent_could_do_is_refused_at_once(fleet):
    assert_refused(pull(fleet, "--gpus", "3", "app"), "no active agent with 3 GPUs")
    assert_refused(pull(fleet, "Not A Name"), "not an image reference")
    assert_refused(fleet.host.gpuexec("image", "pull", "--gpus", "1", "app"), "--master", code=2)


def test_large_layers_are_pulled_within_the_executors_own_memory(fleet, folder, base_layer):
    noise = random.Random(1).randbytes(150 << 20)
    layout = images.oci_layout(
        folder, [base_layer, *(tar_of(entry(n, noise)) for n in "abcd")], compression="zstd"
    )
    with storage(fleet.host, layout) as served:
        result = fleet.submit("--image", served.image, "--memory", "6m", "--", "true")
    assert result.returncode == 0, result.stderr
