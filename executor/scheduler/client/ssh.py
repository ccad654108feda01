"""Reaches another machine's scheduler through the user's own ssh.

There, `gpuexec scheduler --relay` joins its standard streams to that machine's scheduler. So the scheduler
knows the caller as the user who has logged in, and gpuexec adds no port or login of its own.
"""

import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from executor.config.submit import SubmitSettings
from executor.scheduler.client.choosing import dial_own
from executor.scheduler.client.connection import Link, NotThere, Scheduler, dial
from executor.scheduler.whereabouts import TEAMS_SOCKET, Where, has_teams_scheduler
from isolators.errors import EXIT_USAGE, Failure, Invalid, brief

# A login script may print something first, so the relay says where its own bytes begin.
_READY = b"gpuexec-relay-ready\n"
_ALIVE = "-o", "ServerAliveInterval=15"
_PIECE = 1 << 16


class Address(NamedTuple):
    """The parts of ssh://[USER@]HOST[:PORT][/PATH/TO/gpuexec]."""

    destination: str
    options: list[str]
    program: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        with suppress(ValueError):
            url = urlsplit(text)
            user, host = f"{url.username}@" if url.username else "", url.netloc.rpartition("@")[2]
            host = (host.rpartition(":")[0] if url.port else host).strip("[]")
            is_bare = not (url.password or url.query or url.fragment)
            if url.scheme == "ssh" and is_bare and re.fullmatch(r"(\w[\w.-]*@)?[\w:][\w.:-]*", user + host):
                program = unquote(url.path) if url.path.strip("/") else "gpuexec"
                return cls(user + host, ["-p", str(url.port)] if url.port else [], shlex.quote(program))
        remedy = (
            "Write it as ssh://[USER@]HOST[:PORT], and add /PATH/TO/gpuexec if a login does not find that."
        )
        raise Invalid(
            f"{brief(text.rpartition('@')[2], 80)!r} is not a scheduler's address", remedy, EXIT_USAGE
        )


def start_ssh(
    settings: SubmitSettings, options: Sequence[str], host: str, remote: str, stream: int | None = None
) -> "subprocess.Popen[bytes]":
    """Starts ssh to run `remote` on a host. `stream` is its standard input and output, by default ours."""
    try:
        return subprocess.Popen([*settings.ssh, *options, "--", host, remote], stdin=stream, stdout=stream)
    except OSError as error:
        remedy = "Install OpenSSH's client, or set submit.ssh in the config."
        raise Failure(f"cannot run {settings.ssh[0]}: {error.strerror}", remedy) from error


def _dial(settings: SubmitSettings, address: Address, has_answered: list[bool]) -> Link:
    remote = f"{address.program} scheduler --relay"
    ssh = start_ssh(settings, ["-T", *_ALIVE, *address.options], address.destination, remote, subprocess.PIPE)
    to, back = ssh.stdin, ssh.stdout
    assert to and back

    def write(frame: bytearray) -> None:
        to.write(frame)
        to.flush()

    def close() -> None:
        ssh.terminate()
        ssh.wait()

    if not any(line.endswith(_READY) for line in back):
        problem = f"cannot reach the scheduler on {address.destination}: ssh exited {ssh.wait()}"
        # A first login that fails is not repeated, since each could ask for a password.
        raise (NotThere if has_answered else Failure)(
            problem, f"Make `ssh {address.destination} gpuexec queue` work."
        )
    has_answered.append(True)
    return Link(back.read, write, close)


def through_ssh(where: Where) -> Scheduler:
    address = Address.parse(where.address() or "")
    name = f"the scheduler on {address.destination}"
    return Scheduler(
        partial(_dial, where.settings(), address, []), name, host=where.address(), remedy="Try again."
    )


def relay(where: Where) -> None:
    """Joins standard input and output to this machine's scheduler, until either side closes."""
    link = dial(TEAMS_SOCKET) if has_teams_scheduler() else dial_own(where)

    def pass_requests_on() -> None:
        with suppress(OSError):
            while data := os.read(0, _PIECE):
                link.write(bytearray(data))
        link.close()

    threading.Thread(target=pass_requests_on, daemon=True).start()
    frame = _READY
    with suppress(OSError):
        while frame:
            sys.stdout.buffer.write(frame)
            sys.stdout.buffer.flush()
            frame = (head := link.read(4)) + link.read(int.from_bytes(head))
