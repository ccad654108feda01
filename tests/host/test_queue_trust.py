"""The team's scheduler is root, and lends none of its rights to those who submit to it."""

import os
import random
import shutil
import socket
import subprocess

import msgspec
import pytest
from support import assert_refused, eventually
from support.host import STATE
from support.team import Team, holding

from executor.scheduler import protocol
from executor.scheduler.whereabouts import TEAMS_SOCKET


@pytest.fixture(scope="module")
def team(boot_for_module, rootfs):
    yield (team := Team(boot_for_module(gpus=2), rootfs))
    team.close()


@pytest.fixture
def bobs(team):
    """A folder that only Bob can enter, within the host paths that the policy opens to jobs."""
    (folder := team.bob.folder / "private").mkdir(0o700, exist_ok=True)
    (folder / "notes").write_text("bob's notes")
    shutil.chown(folder, 2002)
    return folder


def test_a_job_has_its_submitters_ids_and_can_gain_no_others(team):
    script = "id -u; id -G; grep -E '^(CapEff|NoNewPrivs)' /proc/self/status | cut -f2"
    result = team.submit(team.ann, script, env={"SUDO_USER": "root", "SUDO_UID": "0", "USER": "root"})
    assert result.stdout.split() == ["2001", "2001", "0" * 16, "1"], result.stderr
    assert team.ann.json("ps", "--jobs", "--all")[0]["submitter"] == "2001"
    assert team.submit(team.host, "id -u", "--user=2002").stdout == "2002\n"


@pytest.mark.parametrize(
    ("flag", "phrase"),
    [
        ("--user=0", "only root may name another user"),
        ("--user=2001:0", "only root may name a group"),
        ("--group-add=6", "only root may name a group"),
        ("--cap-add=SYS_ADMIN", "policy.capabilities"),
        ("--device=/dev/fuse", "policy.devices"),
        ("--volume=/etc/ssl:/e:ro", "policy.host_paths"),
        ("--volume=theirs:/e", "policy.volumes"),
        ("--ipc=host", "policy.host_ipc"),
        ("--security-opt=seccomp=unconfined", "policy.unconfined"),
        ("--security-opt=no-new-privileges=false", "only root may let setuid"),
        ("--executor-command=id", "only root may choose another"),
        ("--role=other", "queue.roles"),
        ("--taskfs=private", "policy.host_credentials"),
    ],
)
def test_a_job_that_asks_for_more_is_refused_before_it_is_stored(team, flag, phrase):
    before = team.host.json("ps", "--jobs", "--all")
    result = team.submit(team.ann, ":", flag)
    assert result.returncode in (2, 125) and phrase in result.stderr, result.stderr
    assert team.host.json("ps", "--jobs", "--all") == before


def test_no_path_is_read_with_roots_rights(team, bobs, rootfs):
    shutil.copytree(rootfs, bobs / "image", symlinks=True)
    (bobs / "open").mkdir(), (bobs / "open/notes").write_text("bob's notes")
    (link := team.ann.folder / "link").symlink_to(bobs / "open")
    for flag in (
        f"--volume={bobs}/open:/b:ro",
        f"--volume={link}:/b:ro",
        f"--image={bobs}/image",
        f"--code={bobs}/open",
        f"--file={bobs}/notes",
        f"--secret=NOTES=file:{bobs}/notes",
        f"--env-file={bobs}/notes",
        f"--resume={bobs}/open",
    ):
        result = team.submit(team.ann, "echo ran", flag)
        assert result.returncode in (2, 125) and not result.stdout and "bob's" not in result.stderr, flag
    assert sorted(os.listdir(bobs / "open")) == ["notes"]


def test_results_are_not_written_with_roots_rights(team, bobs):
    script = f"{holding('writer')}; echo mine >$GPUEXEC_OUTPUT/notes"
    job = team.detach(team.ann, "writer", script, f"--output={team.ann.folder}/out")
    shutil.rmtree(team.ann.folder / "out", ignore_errors=True)
    (team.ann.folder / "out").symlink_to(bobs)
    team.release("writer")
    assert team.host.gpuexec("wait", job).returncode != 0 and team.ann.gpuexec("wait", job).returncode != 0
    assert (bobs / "notes").read_text() == "bob's notes"


def test_no_secret_is_stored_or_shown_and_nobody_enters_anothers_task(team):
    env = {"TOKEN": (secret := "t0ps3cret-of-ann")}
    script = f"{holding('secretive')}; echo ${{#TOKEN}}"
    first = team.detach(team.ann, "secretive", script, "--secret=TOKEN", "--gpus=2", env=env)
    second = team.detach(team.ann, "later", script, "--secret=TOKEN", "--gpus=2", env=env)
    eventually(lambda: "secretive" in team.started())
    assert (
        team.host.call("grep", "-rlF", "-D", "skip", secret, f"{STATE}/scheduler", f"{STATE}/jobs").stdout
        == ""
    )
    assert not any(secret in line for line in team.host.processes().values())
    assert team.ann.output("gpuexec", "exec", first, "id", "-u") == "2001\n"
    assert team.ann.gpuexec("exec", "--user=0", first, "id", "-u").stdout == ""
    for argv in ("exec", first, "env"), ("cp", f"{first}:/etc/passwd", "-"), ("logs", first):
        result = team.bob.gpuexec(*argv)
        assert result.returncode and not result.stdout, argv
    assert team.bob.call("ls", f"{STATE}/jobs/{first}").returncode
    team.release("secretive")
    assert team.ann.output("gpuexec", "attach", second) == f"{len(secret)}\n"


def test_callers_that_stall_or_talk_nonsense_hold_up_nobody(team):
    def connect(data):
        (connection := socket.socket(socket.AF_UNIX)).connect(str(team.host.path(TEAMS_SOCKET)))
        connection.sendall(data)
        return connection

    dice = random.Random(1)
    nonsense = [
        b"",
        b"\0\0",
        b"\0\0\1\0half a request",
        b"\xff" * 8,
        (100_001).to_bytes(4) + b"\x91" * 100_000 + b"\0",
        protocol.framed(1, {"type": "Stop", "job": 7}),
        protocol.framed(1, protocol.ListQueue()) * 2000,
        *((20).to_bytes(4) + dice.randbytes(20) for _ in range(50)),
    ]
    connections = list(map(connect, nonsense))
    assert team.submit(team.ann, "echo served").stdout == "served\n"
    reply = protocol.read_frame(connections[3].makefile("rb").read, 1 << 20)
    assert "the limit is 4194304" in msgspec.msgpack.decode(reply, type=protocol.Reply).refusal.problem
    for connection in connections:
        connection.close()


def test_one_user_who_opens_every_connection_locks_out_only_themselves(team):
    script = f"""import socket
held = [socket.socket(socket.AF_UNIX) for _ in range(400)]
for each in held: each.connect({TEAMS_SOCKET!r})
print(len(held[-1].recv(1)), flush=True); input()"""
    flood = team.bob.spawn("python", "-c", script, stdin=subprocess.PIPE)
    assert flood.stdout.readline() == "0\n"
    assert team.submit(team.ann, "echo served").stdout == "served\n"
    flood.communicate("\n")


_RAW = """import sys, msgspec
from functools import partial
from executor.scheduler import protocol, whereabouts
from executor.scheduler.client.connection import Scheduler, dial
from isolators.errors import Failure
try:
    Scheduler(partial(dial, whereabouts.TEAMS_SOCKET), "it").tell(msgspec.json.decode(input(), type=protocol.Submit))
except Failure as failure:
    print(failure.problem)"""


def refusal_of(user, keys, job_id="job-0123456789ab", **fields):
    """Sends a request that `submit` would never make."""
    request = protocol.Submit(id=job_id, keys=msgspec.json.encode({"command": "true"} | keys), **fields)
    return user.output("python", "-c", _RAW, input=msgspec.json.encode(request).decode())


def test_a_caller_other_than_submit_gains_nothing(team, bobs):
    assert "broken off" in refusal_of(team.ann, {"code": {"archive": f"{bobs}/notes"}}, code_digest="")
    swelling = {"params": {"a": ["x" * 100_000, "a b"]}, "env": {"A": "{{params.a}}" * 1000}}
    assert "4 MiB with them filled in" in refusal_of(team.ann, swelling)
    removed = team.quick(team.bob, "removed")
    assert team.succeed(removed) and team.bob.gpuexec("rm", removed).returncode == 0
    assert "not a job of yours" in refusal_of(team.ann, {}, removed)
    assert refusal_of(team.ann, {"image": f"{team.shared}/x\ngpuexec: forged", "name": "forger"}) == ""
    assert team.ann.output("gpuexec", "wait", "forger") == "125\n"
    assert "\\ngpuexec: forged" in team.log.read_text() and "\ngpuexec: forged" not in team.log.read_text()


def test_an_image_cannot_choose_the_ids_of_a_user_with_a_large_number(team, own_rootfs):
    user = team.host.as_user(uid := 3_000_000_000)
    (own_rootfs / "etc/passwd").write_text(f"{uid}:x:0:0::/:/bin/sh\n")
    (own_rootfs / "etc/group").write_text(f"{uid}:x:0:\n")
    shutil.copytree(own_rootfs, image := user.folder / "image", symlinks=True)
    assert_refused(team.submit(user, "id", f"--image={image}"), "other ids than its submitter's")


def test_roots_prune_leaves_others_jobs_unless_it_is_told(team):
    assert team.submit(team.cy, "echo model >$GPUEXEC_OUTPUT/model", "--name=kept").returncode == 0
    team.host.output("gpuexec", "prune"), team.ann.output("gpuexec", "prune", "--all-users")
    assert team.cy.output("gpuexec", "cp", "kept:output/model", "-") == "model\n"
    team.host.output("gpuexec", "prune", "--all-users")
    assert team.cy.json("ps", "--jobs", "--all") == []


def test_only_root_is_the_teams_scheduler(team):
    assert_refused(team.ann.gpuexec("scheduler"), "root")
    assert_refused(team.host.gpuexec("scheduler"), "running already")
