"""What a front end asks of the core, and what it gets back.

`gpuexec run`, the Mesos executor and its Aurora side each fill in a TaskRequest. The core acts on the values,
and never asks which of them it serves.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from executor.job import masking
from executor.job.keys.supervision import Destination, DockerCheck, HealthCheck
from executor.job.model import Job
from executor.job.owner import Owner
from executor.job.templates import inner_ports
from isolators.base.host_view import HostView
from isolators.edits import User
from isolators.errors import Cause, Failure
from isolators.gpu.health.judgement import Usage

if TYPE_CHECKING:
    from executor.job.checkpoint import Checkpoint

PRIVATE_FOLDER = ".gpuexec"
KEPT_FOLDER = f"{PRIVATE_FOLDER}/kept"
"""In a workspace. It holds what an ended task wrote in its root, and the list of all its files."""

_DOCKERS_GRACE = 10.0


class Workspace(Struct, frozen=True):
    """A folder that the task's owner provides and keeps, as Mesos does its sandbox. The task's own sandbox
    goes in it, and our standard output and error are kept there by that owner."""

    path: str
    on_host: str
    is_the_sandbox: bool = False
    """The task gets all of it as its sandbox, so nothing that we rely on may be kept there."""

    @property
    def is_in_own_rootfs(self) -> bool:
        return self.path != self.on_host


class Confinement(Struct, frozen=True, kw_only=True):
    """Marks a job whose author is not the host's operator. The config's policy applies to it, and it never
    leaves the caller's cgroups."""

    open_paths: Sequence[str]
    """Those that it may mount whatever the policy. Its relative paths start at the first."""
    view: HostView
    checks_user: bool


class Rules(Struct, frozen=True, kw_only=True):
    """The points on which supervisors differ. The defaults are ours; docs/aurora.md has Thermos's."""

    max_runs: int = 0
    """Of any one process. Zero is no limit."""
    forgives_signals: bool = False
    """A process that a signal ends is run again, and has not failed."""
    finals_share_grace: bool = False
    """Final processes get what the stop has left of its grace, and no time of their own."""
    stop_limit: float | None = None
    """Bounds all the stages of a stop together."""
    health_grace_in_attempts: bool = False
    expects_announcer: bool = True
    """Whether it is worth a warning that the job announces and the host has no ZooKeeper."""


class TaskRequest(Struct, frozen=True, kw_only=True):
    """One task, with every decision that is its front end's already made."""

    id: str
    job: Job
    """With its templates filled in."""
    holder: str
    """Names the task to someone who finds its GPU taken."""
    state_dir: str
    external_id: str | None = None
    """What its framework calls it."""
    owner: Owner = Owner()
    ports: Mapping[str, int] = {}
    """The host's number for each named port."""
    offered_ports: Sequence[int] | None = None
    """The only ports of the host's that it may publish. With None it may have any that is free."""
    labels: Mapping[str, str] = {}

    # Where it runs
    backend: str | None = None
    rootfs: str | None = None
    """A folder to run in, if the job names no image."""
    workspace: Workspace | None = None
    confinement: Confinement | None = None
    scheduler: str | None = None
    """The batch scheduler whose job this is, and whose cgroup the task must not leave."""
    private_paths: Sequence[str] = ()
    """Further folders that a task with no image must not see."""

    # What it finds there
    sandbox_path: str | None = None
    """Where it sees its sandbox, if at all."""
    starts_in_sandbox: bool = False
    """Unless the job or the image has a working folder."""
    has_output: bool = False
    """It gets $GPUEXEC_OUTPUT. A task that was written for another executor may use that name itself."""
    checkpoint: "Checkpoint | None" = None
    """Its place in the job's `resume`, if the job has that."""
    resume_wait: float = 0.0
    """How long it may wait for another task to leave that place."""
    base_env: Mapping[str, str] = {}
    """Variables over the image's, and under the job's."""
    account: User | None = None
    """An account of the host's to run as, in place of looking the job's user up in the image."""
    ambient_capabilities: Sequence[str] = ()
    """Those that it holds even as a user other than root."""
    caller_name: str | None = None
    """If this is set, a task without root has the caller's ids in an image too, unless the job names a user.
    An image that has no entry for those ids gets one with this name."""
    checks_command: bool = True
    """False where an earlier process may make a later one's program."""

    # Its GPUs
    granted_gpus: int | None = None
    """How many someone else has opened to our cgroup. With None, free ones are leased."""
    wait: float = 0.0
    no_driver: tuple[str, str] | None = None
    """The problem and its remedy, where the front end knows better why a driver would be absent."""

    # How it is watched
    rules: Rules = Rules()
    killing_check: HealthCheck | None = None
    """Ends the task as killed, where the job's own check ends it as failed."""
    reported_check: HealthCheck | None = None
    """Its result is only reported."""
    docker_check: DockerCheck | None = None
    """Goes over the image's HEALTHCHECK, whose result `ps` then shows. With None that is not run."""
    is_forgotten: bool = False
    """Whether its files, its logs and its line in `ps --all` go when it ends."""
    is_detached: bool = False
    """Nobody sees its output as it comes, so its logs are the only copy."""
    output: str | None = None
    """The folder of this host's that its $GPUEXEC_OUTPUT is copied to."""
    log_destination: Destination = "both"
    """For processes whose job and config name none."""
    dry_run: bool = False
    tty: bool = False

    @property
    def kill_grace(self) -> float:
        return _DOCKERS_GRACE if self.job.kill_grace is None else self.job.kill_grace

    @property
    def keeps_files(self) -> bool:
        """Whether what it writes in its root outlasts it. One that was written for another executor expects
        that to go. One that is to be forgotten keeps it until its results are copied, as they may link
        there."""
        return self.has_output and (not self.is_forgotten or self.output is not None)

    def masked(self, said: str, shown: slice = slice(None)) -> str:
        """That part of what the task has said, fit to repeat in a status or a log."""
        secrets = (source.partition(":")[2] for source in self.job.secrets.values())
        return masking.masked(said, secrets, shown)

    @property
    def inner_ports(self) -> Mapping[str, int]:
        return inner_ports(self.job, self.ports)

    @property
    def has_image(self) -> bool:
        return bool(self.job.image or self.rootfs)


class Kept(Struct, frozen=True):
    """What an ended task has left. The defaults are for one whose files could not be looked at."""

    size: int = 0
    has_output: bool = True
    """There are files in its $GPUEXEC_OUTPUT."""
    has_more: bool = True
    """It has made or changed files elsewhere."""


class Outcome(Struct, frozen=True):
    """How a task ended, and whose doing that was."""

    cause: Cause
    exit_code: int
    summary: str
    remedy: str = ""
    reason: str | None = None
    """A Mesos reason that says more than the cause does."""
    healthy: bool | None = None
    stderr_tail: str = ""
    gpu_usage: Sequence[Usage] = ()
    notes: Sequence[str] = ()
    """GPU errors that were not the hardware's fault."""
    signal: str | None = None
    """The one that ended it, where no stop of ours sent that."""
    by_shutdown: bool = False
    """The executor was shut down or lost its agent, so nobody asked for this task in particular to stop."""
    kept: Kept | None = None
    wait_status: int | None = None
    """The command's own exit status, or the negated number of the signal that ended it."""

    @classmethod
    def of(cls, failure: Failure) -> "Outcome":
        return cls(failure.cause, failure.exit_code, failure.problem, failure.remedy)

    @property
    def message(self) -> str:
        return str(Failure(self.summary, self.remedy)) if self.remedy else self.summary
