"""Speaking to crun or runc: which it is, and the JSON that goes each way."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from isolators.base import storage
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND, not_text

_RUNTIMES_OWN_FILES = 64


def is_crun(program: str) -> bool:
    return "crun" in os.path.basename(os.path.realpath(program))


def encoded(spec: object) -> bytes:
    try:
        return msgspec.json.encode(spec)
    except UnicodeEncodeError as error:
        raise not_text(error.object) from error


def nofile_of(process: Mapping[str, Any]) -> tuple[int, int] | None:
    """The limit to start the runtime with. Under a race in runc's exec, a process keeps the one that runc
    inherited: https://github.com/opencontainers/runc/issues/4195"""
    for limit in process["rlimits"]:
        if limit["type"] == "RLIMIT_NOFILE" and limit["soft"] >= _RUNTIMES_OWN_FILES:
            return limit["soft"], limit["hard"]
    return None


def runtime_errors(log_path: str) -> str:
    messages = []
    for line in storage.read_text(log_path).splitlines():
        with suppress(msgspec.DecodeError, KeyError):
            messages.append(msgspec.json.decode(line)["msg"].strip())
    return "; ".join(messages[-3:])


def exit_code_for(error: str) -> int:
    """Of a process that the runtime could not start. Only its words tell the command's fault from its own."""
    if not any(phrase in error for phrase in ("executable file", "open executable", 'exec: "')):
        return EXIT_LAUNCH_FAILED
    is_refused = error.lower().endswith(("permission denied", "operation not permitted", "is a directory"))
    return EXIT_NOT_EXECUTABLE if is_refused else EXIT_NOT_FOUND
