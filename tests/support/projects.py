"""A project with odd names and modes, and a script with which a task describes its copy of it."""

import os
import subprocess

from support.images import put

_FILES = {
    "private": 0o600,
    "read-only": 0o444,
    "setuid": 0o4750,
    os.fsdecode(b"caf\xe9/\xff"): 0o644,
    "two\nlines": 0o640,
    ":(icase) *\\": 0o644,
    ".wh.file": 0o644,
    ".wh..wh..opq": 0o644,
    ".wh." + "w" * 251 + "/.wh.inner": 0o600,
    "/".join(["n" * 255] * 12): 0o644,
}
DESCRIBE = "{ find . -mindepth 1 -exec stat -c '%a %n' {} +; find . -type f -exec md5sum {} +; readlink link; } | LC_ALL=C sort | md5sum"


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def git(folder, *words):
    settings = "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "protocol.file.allow=always"
    done = subprocess.run(["git", *settings, *map(str, words)], cwd=folder, check=True, capture_output=True)
    return os.fsdecode(done.stdout)


def odd_project(folder, ballast=0):
    """Makes a checkout with that many bytes that cannot be compressed. Returns what DESCRIBE must print."""
    for name, mode in _FILES.items():
        put(folder, name, os.fsencode(name), mode & 0o777)
    put(folder, "ballast", os.urandom(ballast)), put(folder, ".gitignore", "*.log\n")
    (folder / "empty").mkdir(0o700), os.symlink(b"caf\xe9/\xff", os.fsencode(folder / "link"))
    expected = subprocess.check_output(["busybox", "sh", "-c", DESCRIBE], cwd=folder, text=True)
    (folder / "setuid").chmod(_FILES["setuid"]), put(folder, "ignored.log"), os.mkfifo(folder / "fifo")
    git(folder, "init"), git(folder, "add", "private", "link")
    return expected
