"""Finds a task's user in the image's own passwd and group files, which are read as text, never by NSS."""

import os
import re

from isolators.base.rootfs import Root
from isolators.edits import User
from isolators.errors import Invalid

_MAX_ID = (1 << 31) - 1


def _is_id(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,10}", text) is not None and int(text) <= _MAX_ID


def _table(rootfs: Root, path: str, width: int) -> list[list[str]]:
    lines = (rootfs.read(path) or b"").decode(errors="replace").splitlines()
    rows = ((line.split(":") + [""] * width)[:width] for line in lines)
    return [row for row in rows if _is_id(row[2])]


def resolve_user(rootfs: Root, spec: str) -> User:
    """Looks up a user in the image. `spec` is USER[:GROUP], each a name or a number, as in Docker."""
    name, _, group = spec.partition(":")
    name = name if name not in ("", "root") else "0"
    accounts = _table(rootfs, "/etc/passwd", 6)
    account = next((row for row in accounts if row[2 if _is_id(name) else 0] == name), None)
    if account is None and not _is_id(name):
        raise Invalid(f"the task's /etc/passwd has no user {name!r}", "Use one that it has, or a number.")
    uid, home = int(account[2] if account else name), (account[5] if account else "") or "/"
    if not group:
        groups = _table(rootfs, "/etc/group", 4)
        gid = int(account[3]) if account and _is_id(account[3]) else 0
        others = {int(row[2]) for row in groups if account and account[0] in row[3].split(",")}
        # The main group is listed too, or a setgid program would let the task shed it.
        return User(uid, gid, tuple(sorted({gid, *others})), home)
    return User(uid, gid := resolve_group(rootfs, group), (gid,), home)


def home_in(passwd: str, uid: int) -> str:
    """Returns the home that a passwd file of the host's gives the user, or / if it gives none."""
    folder, name = os.path.split(os.path.realpath(passwd))
    with Root(folder) as files:
        accounts = _table(files, name, 6) if files.is_file(name) else []
    return next((row[5] for row in accounts if int(row[2]) == uid), "") or "/"


def resolve_group(rootfs: Root, group: str) -> int:
    if _is_id(group):
        return int(group)
    if (row := next((row for row in _table(rootfs, "/etc/group", 3) if row[0] == group), None)) is None:
        raise Invalid(f"the task's /etc/group has no group {group!r}", "Use one that it has, or a number.")
    return int(row[2])


def passwd_with(rootfs: Root, user: User) -> dict[str, bytes]:
    """Returns /etc/passwd and /etc/group with the user added, for each of the two that lacks its id.

    ssh, git and PyTorch break when getpwuid fails."""
    files = {}
    for path, number, rest in (
        ("/etc/passwd", user.uid, f"{user.gid}::{user.home}:/bin/sh"),
        ("/etc/group", user.gid, ""),
    ):
        if all(int(row[2]) != number for row in _table(rootfs, path, 3)):
            name = (user.name or f"user{user.uid}") if number else "root"
            lines = [*(rootfs.read(path) or b"").splitlines(), f"{name}:x:{number}:{rest}".encode()]
            files[path] = b"\n".join(lines) + b"\n"
    return files
