"""What a command and a scheduler say to each other, over a Unix socket or through ssh.

Each frame is a length of four bytes, and that much MessagePack. A request has a number, which its reply
repeats, so several can be under way on one connection. A scheduler outlives an upgrade of the commands, so
the tags and fields here must not change from release to release, though fields with defaults may be added.
"""

import os
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict, replace

from executor.config.submit import SubmitSettings
from executor.scheduler.store.records import (
    Deployment,
    Destination,
    Fetch,
    Login,
    Origin,
    Secrets,
    Standing,
    StoredJob,
    Surroundings,
)
from isolators.errors import Cause, Failure, Invalid

LARGEST_REQUEST = 4 << 20
CHUNK = 2 << 20
"""The most of a file that one request or reply carries."""

_LENGTH_BYTES = 4


class NoSuchFile(Failure):
    """A task's sandbox has no such file, or is gone."""


class Away(Failure):
    """A master, an agent or the scheduler could not serve a call just now. The same call may work later."""


class Request(Struct, tag=True, omit_defaults=True):
    pass


class Hello(Request):
    """Comes first on each connection, and is answered with a Welcome."""

    login: Login = Login()


class Welcome(Struct):
    version: str
    pid: int
    uid: int
    """The caller's user id, as the scheduler sees it."""
    is_teams: bool
    is_privileged: bool
    """Whether the caller has all the rights that the scheduler has."""
    master: str | None
    """Where a job goes that names no master."""
    notices: list[str] = []
    """Warnings for the scheduler's own user."""


class Leave(Request):
    """Asks a user's own scheduler to exit, so that a newer one or the team's can take its place."""


class Choices(Struct, frozen=True, omit_defaults=True):
    """Where and how a job is to run. The scheduler's config supplies whatever is left out."""

    master: str | None = None
    role: str | None = None
    credential: str | None = None
    tls: bool | None = None
    ca_file: str | None = None
    executor_image: str | None = None
    executor_command: str | None = None
    taskfs: str | None = None

    @classmethod
    def of(cls, settings: SubmitSettings) -> "Choices":
        """Returns the choices that a config makes. One that it leaves as it is by default counts as left
        out."""
        role = None if settings.role == "*" else settings.role
        cluster = settings.master, role, settings.credential, settings.tls or None, settings.ca_file
        return cls(*cluster, settings.executor_image, settings.executor_command).with_full_paths()

    def with_full_paths(self) -> "Choices":
        def full(path: str | None) -> str | None:
            return path and os.path.abspath(os.path.expanduser(path))

        return replace(self, credential=full(self.credential), ca_file=full(self.ca_file))

    def laid_over(self, other: "Choices") -> "Choices":
        return replace(other, **{key: value for key, value in asdict(self).items() if value is not None})

    @property
    def destination(self) -> Destination | None:
        if not self.master:
            return None
        files = {"credential": self.credential, "ca_file": self.ca_file}
        return Destination(master=self.master, role=self.role or "*", tls=bool(self.tls), **files)

    @property
    def deployment(self) -> Deployment:
        return Deployment(
            executor_image=self.executor_image, executor_command=self.executor_command, taskfs=self.taskfs
        )


class SendCode(Request):
    """Carries the next part of an archive of code, for the Submit that follows on this connection."""

    offset: int
    data: bytes


class Submit(Request, kw_only=True):
    """Is answered with the StoredJob. The caller chooses the id, so that asking twice makes one job."""

    id: str
    keys: bytes
    """The job as JSON, without its secrets."""
    secrets: Secrets = Secrets()
    origin: Origin = Origin()
    choices: Choices = Choices()
    surroundings: Surroundings = Surroundings()
    submitter: str | None = None
    """The user behind sudo. It is believed only from a caller that is privileged."""
    remote_host: str | None = None
    code_digest: str | None = None
    """The SHA-256 of the archive that SendCode has carried, if there is one."""
    is_session: bool = False
    may_never_fit: bool = False
    """Whether to take the job even if no machine could hold it now."""
    is_dry_run: bool = False


class Find(Request):
    """Is answered with what `JOB`, `JOB.N` or `JOB.N.A` means among the caller's jobs, or with None."""

    text: str


class Found(Struct):
    id: str
    number: int | None
    attempt: int | None
    stamp: float
    is_over: bool


class AboutJob(Request):
    job: str


class Describe(AboutJob):
    pass


class Description(Struct):
    stored: StoredJob
    keys: bytes


class Look(AboutJob):
    """Is answered with a View, once there is a step past `after` or `patience` seconds have passed."""

    after: int = 0
    patience: float = 0.0


class View(Struct):
    steps: list[tuple[int, bytes]]
    has_more: bool
    standing: Standing
    why: str = ""
    """Why the job's waiting instances wait."""
    is_settled: bool = True
    """Whether nothing more of the job is about to start."""
    trouble: str | None = None
    """What keeps the scheduler from hearing of the job's tasks, or from recording them."""
    lacks_secrets: bool = False


class Stop(AboutJob):
    number: int | None = None
    grace: float | None = None
    sudo_user: str | None = None


class Withdraw(AboutJob):
    """Removes a job if nothing of it has been launched. Is answered with whether it has."""


class Retry(AboutJob):
    numbers: list[int]
    secrets: Secrets | None = None


class GiveSecrets(AboutJob):
    secrets: Secrets


class Hold(AboutJob):
    """Keeps the job of `submit -it` from being stopped. Is answered with the seconds for which it does."""


class FetchAgain(AboutJob):
    """Marks the results that have failed to come as untried."""


class NoteFetch(AboutJob):
    fetch: Fetch


class NoteSeen(AboutJob):
    step: int
    has_seen_the_end: bool


class Remove(AboutJob):
    """Is answered with the bytes freed."""


class Enter(AboutJob):
    """Asks for a connection to the supervisor of an instance on the scheduler's host. The reply comes with
    the descriptor, so this must be the only request under way."""

    number: int


class ListJobs(Request):
    ended_too: bool = False
    only_own: bool = False
    """Whether to leave out other users' jobs, which only root would be shown."""


class Listed(Struct):
    id: str
    name: str | None
    submitter: str
    created: float
    stamp: float
    priority: str
    master: str | None
    output: str | None
    standing: Standing
    is_attached: bool = False
    """Whether a command is following the job."""


class ListQueue(Request):
    pass


class QueueRow(Struct, array_like=True):
    """A job's running or waiting instances, as everyone may see them."""

    id: str
    name: str | None
    user: str
    priority: str
    state: str
    instances: int
    gpus: int | float
    """The GPUs of each instance. A share is a fraction."""
    since: float
    master: str | None
    why: str | None = None
    starts: float | None = None
    ends: float | None = None
    is_held_back: bool = False
    """Whether the instances wait for something other than room, such as another job."""


class ListShares(Request):
    """Is answered with the fraction of recent use that fair share counts against each user. A caller who is
    not privileged is told only their own."""


class ListUsage(Request):
    """Is answered with some lines of the ledger, each with its number. The last page is empty, and `after`
    of -1 asks for the tasks that still run."""

    since: float
    after: int


class ReadFile(AboutJob):
    """Reads in the folder of one attempt. `size` is answered with a number, `entries` with FileEntries, and
    the other two with a Chunk."""

    number: int
    attempt: int
    verb: Literal["size", "entries", "read", "download"]
    path: bytes
    offset: int = 0
    may_search: bool = True


class ReadOn(Request):
    """Asks for the next Chunk of a download, or gives the download up."""

    download: int
    gives_up: bool = False


class Chunk(Struct):
    data: bytes
    download: int | None = None
    """What to give ReadOn, if there is more."""


class FileEntry(Struct, array_like=True):
    name: bytes
    mode: int
    size: int
    modified: int
    link: bytes = b""


AnyRequest = (
    Hello
    | Leave
    | SendCode
    | Submit
    | Find
    | Describe
    | Look
    | Stop
    | Withdraw
    | Retry
    | GiveSecrets
    | Hold
    | FetchAgain
    | NoteFetch
    | NoteSeen
    | Remove
    | Enter
    | ListJobs
    | ListQueue
    | ListShares
    | ListUsage
    | ReadFile
    | ReadOn
)

_KINDS: dict[str, type[Failure]] = {"absent": NoSuchFile, "away": Away}


class Refusal(Struct):
    """A Failure, on its way to the command."""

    problem: str
    remedy: str
    cause: Cause
    exit_code: int
    kind: str | None = None

    @classmethod
    def of(cls, failure: Failure) -> "Refusal":
        kind = next((name for name, each in _KINDS.items() if isinstance(failure, each)), None)
        problem = failure.problem.encode(errors="backslashreplace").decode()
        return cls(problem, failure.remedy, failure.cause, failure.exit_code, kind)

    def as_failure(self) -> Failure:
        if self.cause is Cause.INVALID:
            return Invalid(self.problem, self.remedy, self.exit_code)
        return _KINDS.get(self.kind or "", Failure)(self.problem, self.remedy, self.cause, self.exit_code)


class Asking(Struct, array_like=True):
    number: int
    request: Raw


class Reply(Struct, array_like=True):
    number: int
    refusal: Refusal | None
    answer: Raw


def framed(*parts: object) -> bytearray:
    frame = bytearray(_LENGTH_BYTES)
    msgspec.msgpack.Encoder().encode_into(parts, frame, _LENGTH_BYTES)
    frame[:_LENGTH_BYTES] = (len(frame) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES)
    return frame


def read_frame(read: Callable[[int], bytes], largest: int) -> bytes:
    """Returns the next frame's content. Raises EOFError at the end, and ValueError for a frame too large."""
    if len(head := read(_LENGTH_BYTES)) < _LENGTH_BYTES:
        raise EOFError
    if (length := int.from_bytes(head)) > largest:
        raise ValueError(f"a message has {length} bytes, and the limit is {largest}")
    if len(content := read(length)) < length:
        raise EOFError
    return content
