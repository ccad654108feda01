"""Runs the host's helper programs with a fixed environment and a time limit."""

import os
import resource
import signal
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from isolators.base import linux
from isolators.base.child import close_all_but, end_process, wait_readable
from isolators.errors import Failure

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OUTPUT_SHOWN = 2000
_EXEC_SECONDS = 2.0

Stdio = Sequence[int | None]
"""A program's three standard descriptors. None stands for /dev/null."""
Enter = Callable[[], None]


class Completed(NamedTuple):
    """How a helper program ended, and what it printed."""

    argv: Sequence[str]
    status: int | None
    output: str
    limit: float

    def __str__(self) -> str:
        import shlex

        ended = f"exited with status {self.status}"
        if self.status is None:
            ended = f"did not finish within {self.limit:g} s"
        return f"`{shlex.join(self.argv)}` {ended}: {self.output or 'no output'}"

    def check(self, doing: str, remedy: str) -> None:
        if self.status != 0:
            raise Failure(f"cannot {doing}: {self}", remedy)


def search_path() -> list[str]:
    """Returns the absolute folders of PATH, and then the system's folders, which sudo and Mesos may omit."""
    folders = f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}".split(":")
    return [folder for folder in dict.fromkeys(folders) if folder.startswith("/")]


def find_program(name: str, folders: Sequence[str] | None = None) -> str | None:
    paths = (os.path.join(folder, name) for folder in folders or search_path())
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def allow_more_files(count: int) -> None:
    """Raises this process's soft limit on descriptors by that many, as far as its hard limit lets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))


def _prepare(stdio: Sequence[int | None], keep: Collection[int], parent: int | None, enter: Enter) -> None:
    os.setsid()
    enter()
    if parent is not None:
        linux.die_with_parent(parent)
    null = os.open(os.devnull, os.O_RDWR)
    # The descriptors are copied first, in case one of them is itself 0, 1 or 2.
    for target, fd in enumerate([os.dup(null if fd is None else fd) for fd in stdio]):
        os.set_inheritable(os.dup2(fd, target), True)
    close_all_but({*keep, *range(len(stdio))})
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def spawn(
    argv: Sequence[str],
    stdio: Stdio,
    enter: Enter,
    passed: Collection[int] = (),
    nofile: tuple[int, int] | None = None,
    open_fourth: Callable[[], int] | None = None,
    *,
    outlives_us: bool = False,
) -> int:
    """Starts a program that dies with this process, in a session of its own, after calling `enter`.
    `subprocess` would do the same, but takes longer to import than the runtime takes to run.

    `open_fourth` is called in the child, and gives the program's descriptor 3. With `outlives_us`, the caller
    must arrange the program's end."""
    parent, (reader, writer) = None if outlives_us else os.getpid(), os.pipe()
    with open(reader, "rb") as failure:
        try:
            if (pid := os.fork()) == 0:
                try:
                    for fd in passed:
                        os.set_inheritable(fd, True)
                    _prepare(
                        [*stdio, open_fourth()] if open_fourth else stdio, {writer, *passed}, parent, enter
                    )
                    if nofile:
                        resource.setrlimit(resource.RLIMIT_NOFILE, nofile)
                    os.execve(argv[0], list(argv), {"PATH": SYSTEM_PATH})
                except OSError as error:
                    os.write(writer, b"%d" % (error.errno or 0))
                finally:
                    os._exit(1)
        finally:
            os.close(writer)
        # A child that is held up before its exec is left to the caller's limit on the program.
        if wait_readable(reader, _EXEC_SECONDS) and (code := os.read(failure.fileno(), 16)):
            end_process(pid)
            raise OSError(int(code), os.strerror(int(code)), argv[0])
    return pid


def run(
    argv: Sequence[str],
    limit: float,
    stdio: Stdio | None = None,
    cwd: str = "/",
    meanwhile: Callable[[], None] = lambda: None,
) -> Completed:
    """Runs a program for at most `limit` seconds, and returns how it ended and the end of its output.

    With `stdio` the program gets those three descriptors, and no output is collected. `meanwhile` is called
    once the program has started."""
    with open(os.memfd_create("output"), "rb") as output:
        pid = spawn(argv, stdio or (None, output.fileno(), output.fileno()), lambda: os.chdir(cwd))
        pidfd, status = os.pidfd_open(pid), None
        try:
            meanwhile()
        finally:
            if wait_readable(pidfd, limit):
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            else:
                os.killpg(pid, signal.SIGKILL)
                end_process(pid)
            os.close(pidfd)
        output.seek(max(os.fstat(output.fileno()).st_size - _OUTPUT_SHOWN, 0))
        text = output.read(_OUTPUT_SHOWN).decode(errors="replace").strip()
    return Completed(argv, status, text, limit)
