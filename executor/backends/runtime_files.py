"""Helps to call crun or runc: tells which of them a program is, and handles the JSON that goes each way."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from isolators.base import programs, storage
from isolators.edits import User
from isolators.errors import not_text

_RUNTIMES_OWN_FILES = 64
_ANSWER_SECONDS = 60.0
_MESSAGE = r'"msg"\s*:\s*("(?:[^"\\]|\\.)*")'


def is_crun(program: str) -> bool:
    """Whether a runtime is crun, whatever its file is called. runc refuses the flag that is tried here."""
    return programs.run([program, "--cgroup-manager=disabled", "--version"], _ANSWER_SECONDS).status == 0


def encoded(spec: object) -> bytes:
    try:
        return msgspec.json.encode(spec)
    except UnicodeEncodeError as error:
        raise not_text(error.object) from error


def identity_spec(user: User, granted: Sequence[str], ambient: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the user and capabilities of an OCI process. Root holds every capability in `granted`, and any
    other user those in `ambient`."""
    held = granted if user.uid == 0 else ambient
    passed_on = {"inheritable": ambient, "ambient": ambient} if ambient else {}
    return {
        "user": {"uid": user.uid, "gid": user.gid, "additionalGids": user.groups},
        "capabilities": {"bounding": granted, "effective": held, "permitted": held, **passed_on},
    }


def nofile_of(process: Mapping[str, Any]) -> tuple[int, int] | None:
    """Returns the process's limit on open files, to start the runtime with, or None if the runtime could not
    work within that limit.

    Under a race in runc's exec, a process keeps the limit that runc inherited:
    https://github.com/opencontainers/runc/issues/4195"""
    for limit in process["rlimits"]:
        if limit["type"] == "RLIMIT_NOFILE" and limit["soft"] >= _RUNTIMES_OWN_FILES:
            return limit["soft"], limit["hard"]
    return None


def runtime_errors(log_path: str) -> str:
    """Returns the last messages in a runtime's log. They are only for people to read, since runtimes word
    them as they like. An entry may take one line or several."""
    messages = []
    for quoted in re.findall(_MESSAGE, storage.read_text(log_path)):
        with suppress(msgspec.DecodeError):
            messages.append(msgspec.json.decode(quoted).strip())
    return "; ".join(messages[-3:])
