"""Users without root, and root, on one workstation."""

import json
import os
import subprocess

import pytest
from support import assert_refused, eventually

from executor.simulator.scenario import uuid_of
from isolators.leasing.record import ROOTS_FOLDER, SHARED_FOLDER, USERS_FOLDER

NODES = "echo /dev/nvidia[0-9]"
# Takes and releases the one GPU over and over, and fails if it finds that another has it too.
RACER = """import os, sys, types
from isolators.leasing.leases import Busy, Leases
leases, gpu, wins = Leases(os.environ["HOME"]), types.SimpleNamespace(uuid="GPU-0", label="0"), 0
print(flush=True), input()
for _ in range(300):
    task = os.urandom(6).hex()
    try:
        leases.take(task, "a racer", [gpu], 1)
        os.mkdir("/run/race/mine"), os.sched_yield(), os.rmdir("/run/race/mine")
        wins += 1
    except Busy:
        pass
    leases.release(task)
print(wins)"""


@pytest.fixture(scope="module")
def workstation(boot_for_module):
    host = boot_for_module(gpus=3)
    host.sh("echo alice:x:4321:4321::/:/bin/sh >> /etc/passwd")
    return host, host.as_user(4321), host.as_user(4322)


@pytest.fixture
def users(workstation):
    workstation[0].output("gpuexec", "gpus", "share")
    yield workstation
    workstation[0].output("gpuexec", "gpus", "share", "--off")


def start(user, *flags, **options):
    script = f"{NODES}; read _"
    return user.spawn(
        "gpuexec", "run", "-i", *flags, "--", "sh", "-c", script, stdin=subprocess.PIPE, **options
    )


def holders(user):
    return [gpu["holder"] for gpu in user.json("gpus")["gpus"]]


def test_users_and_root_take_turns_unless_the_operator_opts_out(workstation):
    root, alice, bob = workstation
    assert_refused(alice.gpuexec("gpus", "share"), "root")
    root.output("gpuexec", "gpus", "share", "--off")
    first = start(root, "--gpus=1", "--name=secret")
    assert first.stdout.readline() == "/dev/nvidia0\n"
    assert bob.says(None, NODES, "--gpus=1") == ["/dev/nvidia0"]

    root.output("gpuexec", "gpus", "share", umask=0o077)
    second = start(alice, "--gpus=1", umask=0o077)
    assert second.stdout.readline() == "/dev/nvidia1\n"
    assert holders(bob) == ["a task of root's", "a task of alice's", None]
    assert_refused(root.run(None, ":", "--gpus=device=1"), "held by a task of alice's")
    assert_refused(bob.run(None, ":", "--gpus=2"), "held by a task of root's", "held by another user's task")

    waiter = start(bob, "--gpus=2", "--wait=60s")
    assert "waiting" in waiter.stderr.readline()
    assert_refused(root.run(None, ":", "--gpus=1"), "GPU 2 is promised to a task of user 4322's")
    second.communicate("\n")
    assert waiter.stdout.readline() == "/dev/nvidia1 /dev/nvidia2\n"
    waiter.communicate("\n"), first.communicate("\n")
    assert not list(root.path(SHARED_FOLDER).glob("*/[!.]*"))
    root.output("gpuexec", "gpus", "share", "--off")
    assert not root.path(SHARED_FOLDER).exists()


def test_the_lease_of_a_user_whose_processes_were_all_killed_counts_no_more(users):
    root, alice, bob = users
    (task := start(alice, "--gpus=all")).stdout.readline()
    root.sh("mount -o remount,hidepid=2 /proc")
    try:
        assert all(holders(bob))
    finally:
        root.sh("mount -o remount,hidepid=0 /proc")
    [guard] = [pid for pid, line in root.processes().items() if "gpuexec-guard" in line]
    root.sh(f"kill -9 {guard}")
    task.kill(), task.wait()
    eventually(lambda: not any(holders(bob)))
    assert list(root.path(USERS_FOLDER).glob("*.json"))
    assert bob.says(None, NODES, "--gpus=1") == ["/dev/nvidia0"]


def test_a_user_cannot_block_a_launch_or_touch_anothers_lease(users):
    root, alice, bob = users
    (task := start(alice, "--gpus=1")).stdout.readline()
    [lease] = root.path(USERS_FOLDER).glob("*.json")
    hers = f"{USERS_FOLDER}/{lease.name}"
    for attempt in f"rm -f {hers}", f": > {hers}", f"mv {hers} {hers}x", f"cp {hers} {ROOTS_FOLDER}":
        assert bob.call("sh", "-c", attempt).returncode != 0
    record = json.loads(lease.read_text())
    odd = {"later": {"format": 9}, "pid": record | {"process": record["process"] | {"pid": 1 << 70}}}
    odd["copy"] = record | {"held": [uuid_of(2)], "holder": "root", "since": 1e300}
    for name, content in odd.items():
        bob.output("sh", "-c", f"cat > {USERS_FOLDER}/{name}.json", input=json.dumps(content))
    bob.sh(f"cd {USERS_FOLDER}; mkfifo a.json; mkdir b.json; ln -s /dev/zero c.json; truncate -s 1T d.json")
    bob.sh(f"cd {USERS_FOLDER}; yes [ | head -n 30000 > e.json; printf '\\377' > f.json")
    locks = "flock", USERS_FOLDER, "flock", ROOTS_FOLDER, "flock", hers, "sh", "-c", "echo; read _"
    (locker := bob.spawn(*locks, stdin=subprocess.PIPE)).stdout.readline()
    assert holders(root)[::2] == ["a task of alice's", "a task of user 4322's"]
    assert [user.says(None, NODES, "--gpus=1") for user in (root, alice)] == [["/dev/nvidia1"]] * 2
    task.communicate("\n"), locker.communicate("\n")


def test_racing_users_never_hold_one_gpu_together(users):
    users[0].sh("mkdir -m 777 /run/race")
    # The shell stands for the supervisor.
    racers = [user.spawn("sh", "-c", 'python -c "$0"; exit', RACER, stdin=subprocess.PIPE) for user in users]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        os.write(racer.stdin.fileno(), b"\n")
    wins, errors = zip(*(racer.communicate() for racer in racers), strict=True)
    assert not any(errors) and sum(map(int, wins))
