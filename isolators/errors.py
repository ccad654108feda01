"""The one kind of error that users see: what went wrong, whose fault it was, and what to do."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

EXIT_USAGE = 2
EXIT_LAUNCH_FAILED = 125
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127
EXITS_OF_A_BAD_COMMAND = EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND

LOOK_IN_DMESG = "Something killed it; look for an out-of-memory kill in `dmesg`."
ASK_DOCTOR = "`gpuexec doctor` checks this host."


class Cause(StrEnum):
    """Why a task ended or could not start. A scheduler decides from this whether to try elsewhere."""

    TASK = "task"
    KILLED = "killed"
    OOM = "oom"
    GPU_FAULT = "gpu_fault"
    HOST = "host"
    INVALID = "invalid"


class Failure(Exception):
    """An error to show the user: the problem, its remedy, its cause and an exit code."""

    def __init__(
        self, problem: str, remedy: str, cause: Cause = Cause.HOST, exit_code: int = EXIT_LAUNCH_FAILED
    ) -> None:
        super().__init__(f"{problem.rstrip('. ')}. {remedy}".strip())
        self.problem = problem
        self.remedy = remedy
        self.cause = cause
        self.exit_code = exit_code


class Invalid(Failure):
    """The request is at fault, so it would fail on any host."""

    def __init__(self, problem: str, remedy: str, exit_code: int = EXIT_LAUNCH_FAILED) -> None:
        super().__init__(problem, remedy, Cause.INVALID, exit_code)


_REMEDIES = {
    errno.ENOSPC: "Free some space, or set GPUEXEC_STATE_DIR to a folder on a larger disk.",
    errno.EDQUOT: "Raise the quota, or set GPUEXEC_STATE_DIR to a folder on another disk.",
    errno.EROFS: "Use a writable filesystem.",
    errno.EACCES: "Check the permissions, or run as root. GPUEXEC_STATE_DIR moves the state folder.",
    errno.EPERM: "Run as root; inside a container, that container must be privileged.",
    errno.ENOENT: "Check the path.",
    errno.ENOSYS: "gpuexec needs pidfd_open and the other system calls of Linux 5.3. Upgrade the kernel, or "
    "a sandbox that stands in for it, such as gVisor.",
    errno.EMFILE: "Raise the hard limit on open files, which `ulimit -Hn` shows.",
}


def describe_os_error(error: OSError) -> str:
    is_named = isinstance(error.filename, str | bytes | os.PathLike)
    where = f" ({os.fsdecode(error.filename)})" if is_named else ""
    return f"{error.strerror or error}{where}"


def not_text(value: str) -> Invalid:
    """Returns the error for a value that is not UTF-8, which records and OCI specs, being JSON, cannot hold.

    Only a path is quoted, because anything else may be a secret."""
    shown = os.fsencode(value).decode(errors="backslashreplace")
    what = f"the path {brief(shown)}" if value.startswith("/") else "a name or variable of the task"
    return Invalid(f"{what} is not UTF-8 text", "Rename it, or bind-mount it under a name that is.")


def _has_current_folder() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False


def as_failure(error: Exception, doing: str) -> Failure:
    """Turns any exception into a Failure with a remedy. `doing` completes the words "cannot ..."."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, FileNotFoundError) and error.filename is None and not _has_current_folder():
        return Failure(f"cannot {doing}: the current folder has been removed", "Go to one that exists.")
    if isinstance(error, OSError):
        remedy = _REMEDIES.get(error.errno or 0, ASK_DOCTOR)
        return Failure(f"cannot {doing}: {describe_os_error(error)}", remedy)
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        return not_text(error.object)
    if isinstance(error, ModuleNotFoundError):
        remedy = "Install gpuexec again with its dependencies; if this is a bundle, then build it again."
        return Failure(f"cannot {doing}: the Python module {error.name} is not installed", remedy)
    return Failure(f"cannot {doing}: {error!r}", "This is a bug in gpuexec; please report it.")


@contextmanager
def step(doing: str) -> Iterator[None]:
    """Turns an OSError in the block into a Failure that says "cannot `doing`", and gives a remedy."""
    try:
        yield
    except OSError as error:
        raise as_failure(error, doing) from error


@contextmanager
def blamed_on_the_host() -> Iterator[None]:
    """Turns Invalid in the block into a failure of the host, for work on what the operator wrote.

    A mistake there is not the job's, so the job may run elsewhere."""
    try:
        yield
    except Invalid as error:
        raise Failure(error.problem, error.remedy, Cause.HOST, error.exit_code) from error


def require_root(purpose: str, remedy: str = "Use sudo.") -> None:
    if os.geteuid() != 0:
        raise Failure(f"gpuexec needs root to {purpose}", remedy)


def printable(text: str) -> str:
    """Escapes control characters, so that text from a job or an image cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """Escapes control characters and line ends, so that a name in a listing cannot pass for another entry."""
    return printable(text).replace("\n", "\\n")


def brief(text: str, limit: int = 600) -> str:
    """Cuts text to one short line for a message. The middle goes, since the end often has the advice."""

    def cut(whole: str) -> str:
        return whole if len(whole) <= limit else f"{whole[: limit // 2]}...{whole[-limit // 2 :]}"

    return cut(one_line(cut(text)))
