"""Which files `--code` takes, as real Git shows, and the archive that holds them."""

import io
import os
import random
import shutil
import stat
import tempfile

import pytest
from support import need
from support.images import put
from support.projects import git

from executor.job import project
from executor.job.project_choice import chosen_entries
from isolators.errors import Invalid

FILES = "train.py a.log data/x lib/data/x lib/a.log lib/deep/b.tmp lib/deep/c.py models/w.pt models/c.json .env é.py"
RULES = "* !*/ !*.py *.log !a.log /data data/ models/** !models/c.json lib/* !lib/deep **/b.tmp deep/ !lib/ ! \\#a"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    need(shutil.which("git"), "git")
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home)), monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in "XDG_CONFIG_HOME", "SUDO_UID", "GIT_CONFIG_GLOBAL":
        monkeypatch.delenv(name, raising=False)
    return home


def make(folder, names, *init):
    for name in names.split():
        put(folder, name, name)
    if init:
        git(folder, *init)
    return folder


def files(folder, *without):
    entries = chosen_entries(str(folder), list(map(str, without)))
    return {entry.path for entry in entries if not stat.S_ISDIR(entry.mode)}


def folders(folder):
    return {entry.path for entry in chosen_entries(str(folder)) if stat.S_ISDIR(entry.mode)}


@pytest.mark.parametrize("count", [15, pytest.param(300, marks=pytest.mark.slow)])
def test_the_files_are_those_that_git_lists(tmp_path, home, count):
    top = make(tmp_path / "p", FILES, "init")
    git(top, "add", "lib/data/x", "a.log")
    for seed in range(count):
        chance = random.Random(seed)
        for file in (
            top / ".gitignore",
            top / "lib/.gitignore",
            top / ".git/info/exclude",
            home / ".config/git/ignore",
        ):
            put(file.parent, file.name, "\n".join(chance.sample(RULES.split(), chance.randint(0, 3))))
        for folder in top, top / "lib":
            assert files(folder) == set(
                git(folder, "ls-files", "-zco", "--exclude-standard").split("\0")[:-1]
            ), seed


def test_submodules_and_nested_repositories_go_by_their_own_rules(tmp_path):
    library = make(tmp_path / "library", "lib.py kept.log", "init")
    put(library, ".gitignore", "*.o"), git(library, "add", "."), git(library, "commit", "-m.")
    top = make(tmp_path / "p", "train.py", "init")
    put(top, ".gitignore", "*.log\n/hidden")
    git(top, "submodule", "add", library, "deps/sub"), git(top, "add", "."), git(top, "commit", "-m.")
    make(top, "deps/sub/new.py deps/sub/a.o"), make(top / "hidden", "a", "init")
    put(make(top / "nested", "a secret", "init"), ".git/info/exclude", "secret")
    own = {"train.py", ".gitignore", ".gitmodules"}
    of_submodule = {f"deps/sub/{name}" for name in ("lib.py", "kept.log", ".gitignore", "new.py")}
    assert files(top) == own | of_submodule | {"nested/a"}
    assert files(top, top / "deps/sub", top / "nested") == own

    git(top, "worktree", "add", other := tmp_path / "other")
    put(top, ".git/info/exclude", "secret"), make(other, "secret new.py")
    assert files(other) == own | {"new.py"} and folders(other) == {"deps", "deps/sub"}


def test_tracked_files_are_sent_as_they_are_now(tmp_path):
    top = make(tmp_path / "p", "gone kept.log was-folder/key was-file", "init")
    git(top, "add", "."), put(top, ".git/info/exclude", "*.log")
    (top / "gone").unlink(), (top / "was-file").unlink(), shutil.rmtree(top / "was-folder")
    (
        (top / "was-folder").symlink_to(make(tmp_path / "elsewhere", "key")),
        make(top, "was-file/a was-file/b.log"),
    )
    assert files(top) == {"kept.log", "was-folder", "was-file/a"}


@pytest.mark.parametrize(
    ("init", "change"),
    [
        ("--object-format=sha256", "status"),
        ("-q", "update-index --split-index"),
        ("-q", "sparse-checkout set --sparse-index lib"),
    ],
)
def test_any_kind_of_index_is_read(tmp_path, init, change):
    top = make(tmp_path / "p", "lib/kept.log far/a", "init", init)
    git(top, "add", "."), git(top, "commit", "-m."), git(top, *change.split())
    put(top, ".git/info/exclude", "*.log"), put(top, "lib/new.log")
    assert files(top) - {"far/a"} == {"lib/kept.log"}


def test_folders_are_sent_unless_they_are_ignored_or_left_out(tmp_path):
    top = make(tmp_path / "p", "logs/a.log data/x dist/app.log dist/a.tmp [o]ut/a out/a", "init")
    (
        put(top, ".gitignore", "*.log\ndata/\ndist"),
        put(top, "dist/.gitignore", "*.tmp"),
        (top / ":a/b").mkdir(parents=True),
    )
    git(top, "add", "[[]o]ut/a")
    assert folders(top) == {"logs", ":a", ":a/b", "[o]ut", "out"}
    assert files(top, top / "[o]ut") == {".gitignore", "out/a"}
    assert files(top / "dist") == {".gitignore", "app.log"}


def test_a_folder_that_is_no_checkout_is_read_as_if_it_were(tmp_path, home):
    top = make(tmp_path / "p", "a.py a.log .env")
    put(top, ".gitignore", "*.log"), put(home, "ignored", ".env"), (top / ".git").mkdir()
    put(home, ".gitconfig", "[core]\nexcludesFile = ~/ignored")
    assert files(top) == {"a.py", ".gitignore"} and not os.listdir(top / ".git")


def test_a_project_that_holds_tmpdir_gets_none_of_our_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(top := make(tmp_path / "p", "a", "init")))
    assert (files(top), folders(top), sorted(os.listdir(top))) == ({"a"}, set(), [".git", "a"])


def test_no_program_that_a_config_names_is_run(tmp_path, home, monkeypatch):
    top, hook = (
        make(tmp_path / "p", "a .env", "init"),
        put(tmp_path, "hook", f"#!/bin/sh\ntouch {tmp_path}/ran"),
    )
    git(top, "add", "a"), git(top, "config", "core.excludesFile", put(tmp_path, "ignored", ".env"))
    git(top, "config", "core.fsmonitor", hook)
    put(home, ".gitconfig", f"[core]\nfsmonitor = {hook}\n[trace2]\nnormalTarget = {tmp_path}/ran")
    with monkeypatch.context() as patch:
        patch.setenv("GIT_INDEX_FILE", str(hook))
        assert files(top) == {"a"} and not (tmp_path / "ran").exists()
    put(home, ".gitconfig"), git(top, "ls-files")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [(".git/index", "broken" * 9), (".git/config", "[broken"), ("lib/.git", "gitdir: /gone")],
)
def test_a_checkout_that_git_cannot_read_is_refused(tmp_path, name, content):
    put(top := make(tmp_path / "p", "lib/a", "init"), name, content)
    with pytest.raises(Invalid, match=r"cannot send the code: in .*, Git says: "):
        files(top / "lib")


@pytest.mark.parametrize(
    "rules", ["p/lib/.gitignore", "p/lib/.git/HEAD", ".git/HEAD", "home/.config/git/ignore"]
)
def test_without_git_only_a_folder_with_no_ignore_rules_is_sent(tmp_path, monkeypatch, rules):
    top = make(tmp_path / "p", "a lib/b out/.gitignore")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert files(top, top / "out") == {"a", "lib/b"}
    put(tmp_path, rules, "b")
    with pytest.raises(Invalid, match=r"git is not installed.* Install git"):
        files(top, top / "out")


def test_the_archive_changes_with_the_files_and_not_with_their_times(tmp_path):
    def archive():
        project.write_archive(str(top), chosen_entries(str(top)), buffer := io.BytesIO())
        return buffer.getvalue()

    top = make(tmp_path / "p", "a/b")
    first = archive()
    os.utime(top / "a/b", (1, 1))
    assert archive() == first
    (top / "a/b").chmod(0o700)
    assert archive() != first


def test_a_folder_past_the_limit_is_refused_before_it_is_read(tmp_path):
    os.truncate(put(tmp_path, "data/big"), 2 << 30)
    with pytest.raises(Invalid, match=r"over the limit of 1 GiB, with data \(2 GiB\)"):
        chosen_entries(str(tmp_path))
