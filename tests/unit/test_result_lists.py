"""A list of results is hostile data: nothing lands outside the destination, and one bad entry stops no other."""

import errno
import fcntl
import hashlib
import os
import stat
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.images import put
from support.projects import tree

from executor.results.delivery import deliver
from executor.results.list_reader import FileList, ListedTree
from executor.results.list_writer import Head, write_list
from executor.results.tree import Entry
from isolators.errors import Failure

FILE, FOLDER, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777


class Served:
    """A folder, as an agent serves it."""

    def __init__(self, top):
        self.top = top

    def size(self, path):
        return (self.top / path).stat().st_size

    def read(self, path, offset):
        return (self.top / path).read_bytes()[offset : offset + 50_000]

    def download(self, path):
        yield (self.top / path).read_bytes()


class Forged:
    def __init__(self):
        self.data = b""

    def add(self, data):
        self.data += data
        return len(self.data) - len(data), len(data)

    def file(self, name, content=b"x", **fields):
        known = {"mode": FILE, "size": len(content), "digest": hashlib.sha256(content).digest()}
        return Entry(name, **known | {"place": self.add(content)} | fields)

    def folder(self, name, *entries):
        return Entry(name, FOLDER, place=self.add(msgspec.msgpack.encode((None, entries))))

    def write(self, top, *entries):
        head = Head(self.folder(b"", self.folder(b"output", self.file(b"good"), *entries)), None, "/s")
        length = self.add(msgspec.msgpack.encode(head))[1]
        (top / "list").write_bytes(self.data + length.to_bytes(4))


def fetch(top, out):
    listed = FileList(Served(top), ".")
    return deliver(ListedTree(listed, listed.head.sandbox, "sandbox", ["/s"]), str(out))


HOSTILE = {
    "a parent's name": lambda f, outside: [f.folder(b"..", f.file(b"planted"))],
    "a path": lambda f, outside: [f.file(b"../planted"), f.file(bytes(outside / "planted"))],
    "no name": lambda f, outside: [f.file(b""), f.folder(b".", f.file(b"planted")), f.file(b"a\0b")],
    "a folder after a link": lambda f, outside: [
        Entry(b"d", LINK, link=bytes(outside)),
        f.folder(b"d", f.file(b"planted")),
    ],
    "a device": lambda f, outside: [Entry(b"planted", stat.S_IFBLK | 0o666)],
    "a circle": lambda f, outside: [f.folder(b"d", Entry(b"e", FOLDER, place=(len(f.data), 30)))],
    "a wrong digest": lambda f, outside: [f.file(b"planted", digest=bytes(32))],
    "more than its size": lambda f, outside: [f.file(b"planted", b"xx", size=1, digest=b"")],
    "another's file": lambda f, outside: [Entry(b"planted", FILE, 1, alias="../secret")],
    "impossible numbers": lambda f, outside: [
        Entry(b"planted", FILE, (1 << 64) - 1, extents=[]),
        f.file(b"planted", place=(-5, 1)),
        f.file(b"planted", place=(0, 1 << 40)),
    ],
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_entry_is_named_and_lands_nowhere(tmp_path, kind):
    (agent := tmp_path / "agent").mkdir(), (outside := tmp_path / "outside").mkdir()
    put(tmp_path, "secret", "s")
    (forged := Forged()).write(agent, *HOSTILE[kind](forged, outside), forged.file(b"last"))
    delivery = fetch(agent, tmp_path / "out")
    assert delivery.missing and not delivery.is_complete and not list(tmp_path.rglob("planted"))
    assert tree(tmp_path / "out") == {"good": "x", "last": "x"}


def test_a_file_replaces_a_link_and_never_goes_through_it_or_gets_setuid(tmp_path):
    victim = put(tmp_path, "victim", "mine")
    entries = Entry(b"f", LINK, link=bytes(victim)), (forged := Forged()).file(b"f", mode=FILE | 0o6755)
    forged.write(tmp_path, *entries)
    assert fetch(tmp_path, tmp_path / "out").is_complete and victim.read_text() == "mine"
    assert (tmp_path / "out/f").lstat().st_mode == stat.S_IFREG | 0o755


@given(st.data())
def test_a_damaged_list_gives_a_failure_or_only_true_files(tmp_path_factory, data):
    top = tmp_path_factory.mktemp("agent")
    put(top, "sandbox/output/a", "small"), put(top, "sandbox/output/d/b", "small")
    write_list(str(top), str(top / "sandbox"), "/s", str(top / "root"), 1000)
    content = bytearray((top / "list").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (top / "list").write_bytes(content)
    with suppress(Failure):
        fetch(top, top / "out")
    assert {path.read_text() for path in top.glob("out/**/*") if path.is_file()} <= {"small"}


def test_with_no_unnamed_files_a_killed_copys_partial_goes_and_a_live_ones_stays(tmp_path, monkeypatch):
    def as_on_nfs(path, flags, *rest, real=os.open, **more):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "")
        return real(path, flags, *rest, **more)

    monkeypatch.setattr(os, "open", as_on_nfs)
    (forged := Forged()).write(tmp_path, forged.folder(b"d", forged.file(b"bad", digest=bytes(32))))
    put(tmp_path, "out/d/.gpuexec-partial-dead", "half")
    with open(put(tmp_path, "out/.gpuexec-partial-live", "half")) as live:
        fcntl.flock(live, fcntl.LOCK_EX)
        assert fetch(tmp_path, tmp_path / "out").missing.count == 1
    assert tree(tmp_path / "out") == {"good": "x", ".gpuexec-partial-live": "half"}
