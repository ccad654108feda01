"""Speaking to crun or runc: which it is, and the JSON that goes each way."""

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
_MESSAGE = re.compile(r'"msg"\s*:\s*("(?:[^"\\]|\\.)*")')


def is_crun(program: str) -> bool:
    """Whatever it is called. runc refuses this flag."""
    return programs.run([program, "--cgroup-manager=disabled", "--version"], _ANSWER_SECONDS).status == 0


def encoded(spec: object) -> bytes:
    try:
        return msgspec.json.encode(spec)
    except UnicodeEncodeError as error:
        raise not_text(error.object) from error


def identity_spec(user: User, granted: Sequence[str], ambient: Sequence[str] = ()) -> dict[str, Any]:
    """Who a process runs as. Root holds every capability that is granted, and another user `ambient`."""
    held = granted if user.uid == 0 else ambient
    passed_on = {"inheritable": ambient, "ambient": ambient} if ambient else {}
    return {
        "user": {"uid": user.uid, "gid": user.gid, "additionalGids": user.groups},
        "capabilities": {"bounding": granted, "effective": held, "permitted": held, **passed_on},
    }


def nofile_of(process: Mapping[str, Any]) -> tuple[int, int] | None:
    """The limit to start the runtime with. Under a race in runc's exec, a process keeps the one that runc
    inherited: https://github.com/opencontainers/runc/issues/4195"""
    for limit in process["rlimits"]:
        if limit["type"] == "RLIMIT_NOFILE" and limit["soft"] >= _RUNTIMES_OWN_FILES:
            return limit["soft"], limit["hard"]
    return None


def runtime_errors(log_path: str) -> str:
    """For people to read: runtimes word these as they like. An entry may take one line or several."""
    messages = []
    for quoted in _MESSAGE.findall(storage.read_text(log_path)):
        with suppress(msgspec.DecodeError):
            messages.append(msgspec.json.decode(quoted).strip())
    return "; ".join(messages[-3:])
