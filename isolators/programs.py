"""Runs the host's helper programs with a fixed environment and a time limit."""

import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from isolators import linux
from isolators.child import end_process, wait_readable
from isolators.errors import Failure

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OUTPUT_SHOWN = 2000


class Result(NamedTuple):
    argv: Sequence[str]
    status: int | None
    output: str
    limit: float

    def __str__(self) -> str:
        ended = f"exited with status {self.status}"
        if self.status is None:
            ended = f"did not finish within {self.limit:g} s"
        return f"`{shlex.join(self.argv)}` {ended}: {self.output or 'no output'}"

    def check(self, doing: str, remedy: str) -> None:
        if self.status != 0:
            raise Failure(f"cannot {doing}: {self}", remedy)


def search_path() -> list[str]:
    """The caller's PATH, less relative entries, then the system's folders, which sudo and Mesos may omit."""
    folders = f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}".split(":")
    return [folder for folder in dict.fromkeys(folders) if folder.startswith("/")]


def find_program(name: str, folders: Sequence[str] | None = None) -> str | None:
    paths = (os.path.join(folder, name) for folder in folders or search_path())
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def run(argv: Sequence[str], limit: float, stdio: Sequence[int] | None = None) -> Result:
    """With `stdio` the program gets those three descriptors, and no output is collected."""
    parent = os.getpid()
    with open(os.memfd_create("output"), "rb") as output:
        stdin, stdout, stderr = stdio or (subprocess.DEVNULL, output.fileno(), output.fileno())
        process = subprocess.Popen(
            argv,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env={"PATH": SYSTEM_PATH},
            cwd="/",
            start_new_session=True,
            preexec_fn=lambda: linux.die_with_parent(parent),
        )
        # Popen.wait would poll.
        pidfd = os.pidfd_open(process.pid)
        finished = wait_readable(pidfd, limit)
        os.close(pidfd)
        if not finished:
            os.killpg(process.pid, signal.SIGKILL)
            end_process(process.pid)
            process.returncode = -signal.SIGKILL
        output.seek(0)
        text = output.read()[-_OUTPUT_SHOWN:].decode(errors="replace").strip()
    return Result(argv, process.wait() if finished else None, text, limit)
