"""Asks Git which files belong to a project.

A checkout's config can name programs for Git to run, such as `core.fsmonitor`, and the checkout may be
another user's while this process is root. So that config is only queried, which runs nothing. The files are
listed in a temporary repository, which reads nobody's config, and borrows the checkout's index and rules.
"""

import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import NamedTuple

from isolators.base import log, userns
from isolators.errors import EXIT_USAGE, Invalid, brief

GIT_FOLDER = ".git"
_SUBMODULE_MODE = "160000"
_NOTHING_FOUND = 1
# A user's config can name files for Git to write traces to.
_ALWAYS_SET = {"LC_ALL": "C", "GIT_TRACE2": "0", "GIT_TRACE2_EVENT": "0", "GIT_TRACE2_PERF": "0"}


class Listing(NamedTuple):
    """What Git lists below a folder, relative to that folder. A tracked file may have been deleted since."""

    files: set[str]
    repositories: set[str]
    """Submodules and nested repositories, whose own files Git does not list."""


def is_installed() -> bool:
    return shutil.which("git") is not None


def is_checkout(folder: str) -> bool:
    """Whether the folder is the top of a checkout. Git too passes over a `.git` that is an empty folder."""
    path = os.path.join(folder, GIT_FOLDER)
    with suppress(OSError):
        return bool(os.listdir(path))
    return os.path.lexists(path)


def checkout_of(folder: str) -> str | None:
    """Returns the top of the checkout that holds `folder`, which must be absolute and have no links."""
    while not is_checkout(folder):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def _home() -> str:
    """Returns the home of the user who gave the command. Under sudo, that is not root's."""
    uid = os.environ.get("SUDO_UID", "")
    if uid.isdecimal() and os.geteuid() == 0 and not userns.is_inside():
        with suppress(KeyError):
            return os.environ.get("SUDO_HOME") or pwd.getpwuid(int(uid)).pw_dir
    return os.path.expanduser("~")


def usual_ignore_file() -> str:
    """Returns the path of the user's global ignore file, for when `core.excludesFile` names no other."""
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or f"{_home()}/.config", "git/ignore")


def _environment(*, with_config: bool) -> dict[str, str]:
    """Returns the variables to run Git with.

    Those such as GIT_DIR, which Git sets for a hook, are about some other checkout and are dropped."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | _ALWAYS_SET
    if with_config:
        config = {name: value for name, value in os.environ.items() if name.startswith("GIT_CONFIG_")}
        return env | config | {"HOME": _home()}
    return env | {"HOME": os.devnull, "XDG_CONFIG_HOME": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def _run(words: Sequence[str], folder: str, env: Mapping[str, str], lines: Iterable[str] = ()) -> str:
    """Runs Git with `lines` as its input, and returns its output.

    Git only warns of a folder or an ignore file that it cannot read, and its answer is then wrong. So a
    warning is an error here."""
    given = b"".join(os.fsencode(line) + b"\0" for line in lines)
    done = subprocess.run(["git", *words], cwd=folder, env=env, input=given, capture_output=True)
    said = done.stderr.decode(errors="backslashreplace").strip()
    if done.returncode not in (0, _NOTHING_FOUND) or re.search(
        r"^(warning|error|fatal):", said, re.MULTILINE
    ):
        raise Invalid(
            f"cannot send the code: in {brief(folder)}, Git says: {brief(said) or done.returncode}",
            "Correct that, so that Git can tell which files to leave out.",
            EXIT_USAGE,
        )
    return os.fsdecode(done.stdout)


class Repository:
    """Git's view of the files below `top`, which is a checkout's top or a folder outside any checkout."""

    def __init__(self, top: str, temporary: str, options: Sequence[str]) -> None:
        self._top, self._options = top, [f"--git-dir={temporary}", f"--work-tree={top}", *options]
        self.temporary = os.path.realpath(temporary)
        """The temporary repository's folder, which is inside the project if $TMPDIR is."""

    def _ask(self, folder: str, *words: str, lines: Iterable[str] = ()) -> list[str]:
        answer = _run([*self._options, *words], folder, _environment(with_config=False), lines)
        return answer.split("\0")[:-1]

    def listing(self, folder: str, skipped: Iterable[str]) -> Listing:
        """Lists what is tracked or not ignored. Git does not search the absolute paths in `skipped`."""
        found = Listing(set(), set())
        for line in self._ask(folder, "ls-files", "-z", "--stage"):
            facts, _, path = line.partition("\t")
            (found.repositories if facts.startswith(_SUBMODULE_MODE) else found.files).add(path)
        patterns = (re.sub(r"([\\*?\[ ])", r"\\\1", os.path.relpath(path, self._top)) for path in skipped)
        excluded = [f"--exclude=/{pattern}" for pattern in patterns]
        for path in self._ask(folder, "ls-files", "-z", "--others", "--exclude-standard", *excluded):
            (found.repositories if path.endswith("/") else found.files).add(path.removesuffix("/"))
        return found

    def ignored(self, folder: str, paths: Sequence[str]) -> set[str]:
        """Returns the paths that an ignore rule matches. All paths are relative to `folder`."""
        if not paths:
            return set()
        # Without the dot, Git would take a leading colon for a pathspec's magic.
        lines = (f"./{path}" for path in paths)
        matched = self._ask(folder, "check-ignore", "-z", "--stdin", "--no-index", lines=lines)
        return {path.removeprefix("./") for path in matched}


def _query(git_folder: str, top: str, *words: str) -> str:
    """Runs a Git command that only reads the checkout's own repository or config.

    Git refuses another user's checkout only when it has had to search for it, so the checkout is named."""
    options = f"--git-dir={git_folder}", f"--work-tree={top}"
    return _run([*options, *words], top, _environment(with_config=True)).removesuffix("\n")


def _create(temporary: str, *options: str) -> None:
    _run(["init", "--quiet", "--bare", "--template=", *options], temporary, _environment(with_config=False))


def _borrow(git_folder: str, top: str, temporary: str) -> None:
    """Makes a repository in `temporary` that has the checkout's index, objects and `info/exclude`."""
    is_sha256 = _query(git_folder, top, "rev-parse", "--show-object-format") == "sha256"
    _create(temporary, *(["--object-format=sha256"] if is_sha256 else []))
    shutil.rmtree(f"{temporary}/objects")
    own, shared = (_query(git_folder, top, "rev-parse", flag) for flag in ("--git-dir", "--git-common-dir"))
    # A split index keeps most of its entries in files named sharedindex.HASH.
    for name in os.listdir(os.path.join(top, own)):
        if name == "index" or name.startswith("sharedindex."):
            os.symlink(os.path.join(top, own, name), f"{temporary}/{name}")
    for name in ("objects", "info"):
        os.symlink(os.path.join(top, shared, name), f"{temporary}/{name}")


def _ignore_file(git_folder: str, top: str) -> str:
    usual = usual_ignore_file()
    path = _query(git_folder, top, "config", "--path", f"--default={usual}", "core.excludesFile")
    if path == usual and os.path.isdir(home := _home()) and not os.access(home, os.X_OK):
        log.warning("%s cannot be read, so no global ignore file of Git's applies to the code", home)
        return os.devnull
    return path


@contextmanager
def opened(top: str) -> Iterator[Repository]:
    """Yields Git's view of `top`. A folder that is no checkout is seen as it would be after `git init`."""
    with TemporaryDirectory(prefix="gpuexec-git-") as temporary:
        if is_checkout(top):
            _borrow(git_folder := os.path.join(top, GIT_FOLDER), top, temporary)
        else:
            _create(git_folder := temporary)
        ignores_case = _query(git_folder, top, "config", "--bool", "--default=false", "core.ignoreCase")
        settings = f"core.excludesFile={_ignore_file(git_folder, top)}", f"core.ignoreCase={ignores_case}"
        options = [word for setting in settings for word in ("-c", setting)]
        yield Repository(top, temporary, options)
