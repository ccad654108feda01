import os
import re
from pathlib import Path

import pytest
from support.images import link, put

from isolators.base import storage
from isolators.base.rootfs import Root
from isolators.base.users import resolve_user
from isolators.edits import Device, Edits, Limits, Mount, User, merge
from isolators.errors import Failure, Invalid, printable


def test_isolators_never_import_the_executor():
    sources = list((Path(__file__).parents[2] / "isolators").rglob("*.py"))
    assert sources and not [p for p in sources if re.search(r"(?m)^\s*(from|import) executor", p.read_text())]


def test_a_merge_puts_parents_first_and_takes_repeats():
    inner, outer = Mount("/a/b", "/x"), Mount("/a", "/y")
    assert merge({"one": Edits(mounts=[inner, outer]), "two": Edits(mounts=[inner])}).mounts == [outer, inner]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Edits(mounts=[Mount("/a", "/x")]), Edits(mounts=[Mount("/a", "/y")])),
        (Edits(mounts=[Mount("/dev/a", "/x")]), Edits(devices=[Device("/dev/a", 1, 1)])),
        (Edits(env={"A": "1"}), Edits(env={"A": "2"})),
        (Edits(limits=Limits(cpus=1)), Edits(limits=Limits(cpus=2))),
    ],
)
def test_a_merge_refuses_a_conflict(first, second):
    with pytest.raises(Invalid, match="the one and two isolators"):
        merge({"one": first, "two": second})


def test_search_paths_add_no_empty_entry():
    edits = Edits(search_paths={"P": ["/new"]})
    assert [edits.environment(base)["P"] for base in ({}, {"P": ""}, {"P": "/a:/new"})] == [
        "/new",
        "/new",
        "/new:/a",
    ]


def test_no_path_leads_out_of_a_root(tmp_path):
    put(tmp_path, "secret", "outside"), put(inside := tmp_path / "root", "secret", "inside")
    (
        link(inside, "/a/absolute", "/secret"),
        link(inside, "/a/relative", "../../../secret"),
        link(inside, "/loop", "loop"),
    )
    link(inside, "/host", tmp_path), os.mkfifo(inside / "fifo")
    with Root(str(inside)) as root:
        assert {root.read(path) for path in ("/a/absolute", "a/relative", "../secret")} == {b"inside"}
        assert {root.read(path) for path in ("/loop", "/fifo", "/host/secret", "/secret/x", "/a")} == {None}
        root.write("/host/made", b"")
    assert not (tmp_path / "made").exists()


def test_users_resolve_as_in_docker(tmp_path):
    put(tmp_path, "/etc/passwd", "# comment\nbroken\nalice:x:1000:100::/home/alice:/bin/sh\r\n")
    put(tmp_path, "/etc/group", "users:x:100:\nvideo:x:44:bob,alice\n")
    with Root(str(tmp_path)) as root:
        assert (
            resolve_user(root, "alice")
            == resolve_user(root, "1000")
            == User(1000, 100, (44, 100), "/home/alice")
        )
        assert resolve_user(root, "alice:video") == User(1000, 44, (44,), "/home/alice")
        assert (resolve_user(root, "7:8"), resolve_user(root, "root")) == (
            User(7, 8, (8,), "/"),
            User(0, 0, (0,), "/"),
        )
        for spec in ("bob", "alice:staff", "4294967296", "-1"):
            with pytest.raises(Invalid):
                resolve_user(root, spec)


def test_a_record_from_a_later_format_is_refused_and_a_torn_one_is_absent(tmp_path):
    assert storage.read_record(str(put(tmp_path, "torn", '{"form')), storage.Record) is None
    assert storage.read_record(str(put(tmp_path, "grown", '{"format": 1, "new": 1}')), storage.Record)
    with pytest.raises(Failure, match="Upgrade gpuexec"):
        storage.read_record(str(put(tmp_path, "later", '{"format": 2}')), storage.Record)


def test_text_cannot_drive_a_terminal():
    assert printable("é\x1b[2J\r\x9b") == "é\\x1b[2J\\r\\x9b"
