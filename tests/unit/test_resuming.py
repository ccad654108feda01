"""Which checkpoint is whose, the locks that keep two tasks apart, and where Docker finds a mount."""

import base64
import errno
import fcntl
import json
import os
import re
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor import api
from executor.job.checkpoint import KEY
from executor.job.model import Job
from executor.job.resuming import Checkpoints
from executor.launch.resume import locks
from isolators.base import mount_table
from isolators.errors import Failure

TEXT = st.text("aA_/ .=,é", min_size=1, max_size=3) | st.text("ab", max_size=2).map(
    lambda end: "x" * 59 + end
)
IDENTITY = st.tuples(TEXT, st.dictionaries(st.sampled_from("xy"), TEXT))


def place(instance=0, **job):
    checkpoint = Checkpoints(Job(**job), "own-id").of(instance)
    return checkpoint.key, checkpoint.leaf


@given(
    st.lists(IDENTITY, min_size=2, max_size=30, unique_by=lambda each: (each[0], *sorted(each[1].items())))
)
def test_different_names_or_values_never_share_a_folder_on_any_executor(identities):
    checkpoints = [Checkpoints(Job(name=name, params=(values,)), "id").of(0) for name, values in identities]
    assert len({(each.key, each.leaf) for each in checkpoints}) == len(identities)
    older_keys = {each.older_key or each.key for each in checkpoints}
    assert len(older_keys) == len(identities)
    assert all(re.fullmatch(KEY, key) and len(key.encode()) < 256 for key in older_keys)


def test_the_order_and_the_extent_of_a_sweep_do_not_matter():
    small = {place(n, name="e", params={"x": ("1", "2"), "y": ("a",)}) for n in range(4)}
    large = {place(n, name="e", params={"y": ("b", "a"), "x": ("2", "3", "1")}) for n in range(12)}
    assert len(small) == 4 and len(large) == 12 and small < large


def test_instances_with_equal_values_differ_unless_they_are_a_gang():
    assert len({place(n, name="e", params={"x": ("1", "2", "1")}) for n in range(9)}) == 9
    assert {place(n, name="e", gang=True, instances=3) for n in range(3)} == {place(name="e")}


def test_the_key_is_the_resume_key_or_else_the_name_or_else_the_id():
    assert [place(**job)[0] for job in ({"name": "n", "resume_key": "k"}, {"name": "n"}, {})] == [
        "k",
        "n",
        "own-id",
    ]


def test_a_task_info_has_no_job_key_that_the_release_lacks():
    resources = [{"name": name, "type": "SCALAR", "scalar": {"value": 2048}} for name in ("cpus", "mem")]
    offer = {"id": {"value": "o"}, "agent_id": {"value": "a"}, "hostname": "h", "resources": resources}
    offer["url"] = {"address": {"port": 5051}}
    job = api.load_job({"command": "true", "name": "e", "resume": "/r", "params": {"x": ["1"]}})
    info = api.task_info(job, offer, "t")
    data = json.loads(base64.b64decode(info["data"]))
    assert data.keys() == {"command", "name", "resume", "resume_key", "env"}
    [label] = info["labels"]["labels"]
    assert json.loads(label["value"])["older_key"] == data["resume_key"] != "e"


@pytest.fixture
def opened(tmp_path):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(open(tmp_path / "lock", "a+"))


@pytest.mark.parametrize(("party", "other"), [(0, 1), (1, 0), (5, 2**60 - 1), (2**60 - 1, 5)])
def test_a_party_holds_together_until_its_last_member_leaves(opened, party, other):
    first, second, stranger = opened(), opened(), opened()
    assert locks.try_to_hold(first.fileno(), party)
    assert not locks.try_to_hold(stranger.fileno(), other)
    with locks.gate(first.fileno(), "lock"):
        assert locks.try_to_hold(second.fileno(), party)
    first.close()
    assert not locks.try_to_hold(stranger.fileno(), other)
    second.close()
    assert locks.try_to_hold(stranger.fileno(), other)


def test_storage_without_shared_locks_is_refused(opened, monkeypatch):
    locks.check_options(["rw", "vers=4.2", "local_lock=none", "flock"])
    for option in ("nolock", "local_lock=posix", "localflock"):
        with pytest.raises(Failure, match=f"mounted with {option}.*Lustre with flock"):
            locks.check_options(["rw", option])

    def as_lustre_with_noflock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "fcntl", as_lustre_with_noflock)
    with pytest.raises(Failure, match=r"has no locks.*Lustre with flock"):
        locks.try_to_hold(opened().fileno(), 1)


def table(*mounts):
    return [mount_table.Mounted(0, *text.split()[:3], text.endswith(" ro"), "ext4", []) for text in mounts]


@pytest.mark.parametrize(
    ("path", "ours", "hosts", "expected"),
    [
        ("/data/a", [], ["root /data /other"], "/data/a"),
        ("/pin/a", ["nfs /team /pin"], ["nfs / /read ro", "nfs / /shared"], "/shared/team/a"),
        ("/pin", ["nfs /team /pin"], ["nfs / /shared", "tmp / /shared/team"], "/pin"),
        ("/pin", ["root /x /pin", "tmp / /pin/sub"], ["root /x /data", "tmp / /data/sub"], "/data"),
        ("/pin", ["private / /pin"], [], "/pin"),
    ],
)
def test_a_mount_is_found_by_its_filesystem_in_another_namespace(path, ours, hosts, expected):
    assert mount_table.translated(path, table("root / /", *ours), table("root / /", *hosts)) == expected
