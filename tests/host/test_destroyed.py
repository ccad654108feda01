"""What is left when a supervisor and its guard are both killed, and a process with another view cleans up."""

import json
import os
import signal

import pytest
from support import eventually
from support.host import STATE

from isolators.base.cgroups.host_cgroups import TOP

GPUS = ("--gpus", "all")
# gpuexec mounts v1 hierarchies for itself, so only v2 needs a mount that fits the new namespace.
IN_OWN_VIEW = f"""box={TOP}/freezer/$0; [ -d {TOP}/freezer ] || box={TOP}/$0
mkdir $box; echo 0 > $box/cgroup.procs
exec unshare --cgroup --mount sh -ec '
  [ -d {TOP}/freezer ] || {{ umount {TOP}; mount -t cgroup2 none {TOP}; }}; exec "$@"' - "$@"
"""
ELSEWHERE = {
    "the-host": (),
    "another-view": ("sh", "-ec", IN_OWN_VIEW, "second"),
    "another-view-and-pid-namespace": (
        *("unshare", "--pid", "--fork", "--mount-proc"),
        *("sh", "-ec", IN_OWN_VIEW, "second"),
    ),
}


def pid_of(host, text):
    return min(pid for pid, line in host.processes().items() if text in line)


def holders(host, *prefix):
    return [gpu["holder"] for gpu in json.loads(host.output(*prefix, "gpuexec", "gpus", "--json"))["gpus"]]


@pytest.fixture(scope="module")
def user(_shared_host):
    return _shared_host.as_user(4321)


@pytest.fixture
def orphan(host, rootfs):
    """A task in a cgroup namespace of its own, which lives on because its init is stopped."""
    command = "gpuexec", "run", "--image", rootfs, *GPUS, "--", "sh", "-c", "echo ready; exec sleep 1000"
    supervisor = host.spawn("sh", "-ec", IN_OWN_VIEW, "first", *command)
    assert supervisor.stdout.readline() == "ready\n", supervisor.stderr.read()
    init = pid_of(host, "/dev/init -- ")
    host.sh(f"kill -9 {pid_of(host, 'gpuexec-guard')}; kill -STOP {init}")
    supervisor.kill(), supervisor.wait()
    eventually(lambda: "sleep 1000 " in host.processes().values())
    yield init
    for box in (path for path in host.cgroups() if os.path.basename(path) in ("first", "second")):
        os.rmdir(box)


@pytest.mark.parametrize("view", ["the-host", "another-view"])
def test_a_task_from_another_cgroup_namespace_is_ended_and_its_gpus_freed(host, orphan, view):
    assert holders(host, *ELSEWHERE[view]) == [None, None]
    assert "sleep 1000 " not in host.processes().values()
    assert not [path for path in host.cgroups() if "/gpuexec-" in path] and not host.snapshot()["files"]


def test_a_task_that_can_be_neither_seen_nor_killed_keeps_its_gpus(host, orphan):
    assert None not in holders(host, *ELSEWHERE["another-view-and-pid-namespace"])
    assert "sleep 1000 " in host.processes().values()
    assert holders(host) == [None, None]


def test_a_namespace_number_that_is_used_again_proves_nothing(host, orphan):
    """The record is cut to what the first release wrote, and given the number of the host's namespace."""
    [path] = host.path(f"{STATE}/tasks").glob("*/record.json")
    record = json.loads(path.read_text())
    del record["folder"]
    cgroups = record["cgroups"]
    cgroups["namespace"] = os.stat(f"/proc/{host.pid}/ns/cgroup").st_ino
    # In this hierarchy the task's path leads nowhere from the host's view.
    parents = {name: parent for name, parent in cgroups["parents"].items() if name in ("freezer", "")}
    others = [path for path in host.cgroups() if "/gpuexec-" in path and "/first/" not in path]
    path.write_text(json.dumps(record | {"cgroups": cgroups | {"parents": parents}}))
    assert holders(host) == [None, None]
    assert "sleep 1000 " not in host.processes().values()
    for folder in others:
        os.rmdir(folder)


def test_without_root_the_gpus_are_held_until_the_init_has_exited(host, user):
    """An init that has let go of its lock cannot exit while a dead process of its namespace is unreaped."""
    task = user.spawn("gpuexec", "run", *GPUS, "--", "sh", "-c", "echo ready; sleep 1000")
    assert task.stdout.readline() == "ready\n", task.stderr.read()
    init = pid_of(host, "/dev/init -- ")
    visitor = host.spawn("nsenter", "--pid", "--target", init, "sh", "-c", "echo in; sleep 1000")
    assert visitor.stdout.readline() == "in\n"
    visitor.send_signal(signal.SIGSTOP)
    host.sh(f"kill -9 {pid_of(host, 'gpuexec-guard')}")
    task.kill(), task.wait()
    try:
        assert None not in holders(user)
    finally:
        visitor.send_signal(signal.SIGCONT), visitor.wait()
    assert holders(user) == [None, None]
