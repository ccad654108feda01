"""What a front end asks of the core, and what it gets back.

`gpuexec run`, the Mesos executor and its Aurora side each fill in a TaskRequest. The core acts on the values,
and never asks which of them it serves.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from executor.job import masking
from executor.job.keys.supervision import USUAL_GRACE, Destination, DockerCheck, HealthCheck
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
"""The folder of a Workspace that holds what an ended task wrote in its root, and the list of its files."""


class Workspace(Struct, frozen=True):
    """A folder that whoever started gpuexec provides and keeps, as Mesos does its sandbox.

    The task's own sandbox goes in it. The provider also stores the supervisor's standard output and error
    there."""

    path: str
    on_host: str
    is_the_sandbox: bool = False
    """Whether the task gets the whole folder as its sandbox. Then gpuexec may trust nothing in it."""

    @property
    def is_in_own_rootfs(self) -> bool:
        return self.path != self.on_host


class Confinement(Struct, frozen=True, kw_only=True):
    """Marks a job whose author is not the host's operator.

    The config's policy applies to such a job."""

    open_paths: Sequence[str]
    """The paths that the job may mount whatever the policy. Its relative paths start at the first."""
    view: HostView
    checks_user: bool
    submitter: User | None = None
    """If this is set, the launch must lend the job no right that this user lacks."""
    stays_in_cgroups: bool = True
    """Whether the task must stay in the caller's cgroups, as it must in a Mesos container."""


class Rules(Struct, frozen=True, kw_only=True):
    """The points on which gpuexec supervises a task differently from Thermos or Mesos's own executor.

    The defaults are gpuexec's. docs/aurora.md has Thermos's, and docs/mesos.md those of Mesos."""

    max_runs: int = 0
    """How often any one process may be run. Zero is no limit."""
    forgives_signals: bool = False
    """Whether a process that a signal ends is run again, without that counting as a failure."""
    finals_share_grace: bool = False
    """Whether final processes get only what a stop has left of its grace, and no time of their own."""
    stop_limit: float | None = None
    """The most seconds that all the stages of a stop may take together."""
    health_grace_in_attempts: bool = False
    fails_at_any_oom: bool = False
    """Whether a task fails if any of its processes was killed for lack of memory, even if it exits 0."""
    stop_cancels_deadline: bool = False
    """Whether a task that is being stopped has its whole grace, even past its deadline."""
    expects_announcer: bool = True
    """Whether it is worth a warning that the job announces and the host has no ZooKeeper."""


class TaskRequest(Struct, frozen=True, kw_only=True):
    """One task to run, with every decision that belongs to its front end already made."""

    id: str
    job: Job
    """The job, with its templates already filled in."""
    holder: str
    """Names the task to someone who finds its GPU taken."""
    state_dir: str
    external_id: str | None = None
    """The id by which the task's framework knows it."""
    owner: Owner = Owner()
    ports: Mapping[str, int] = {}
    """The host's number for each named port."""
    offered_ports: Sequence[int] | None = None
    """The only host ports that the task may publish. With None it may use any free port."""
    labels: Mapping[str, str] = {}

    # Where it runs
    backend: str | None = None
    rootfs: str | None = None
    """A folder to run in, if the job names no image."""
    rootfs_name: str | None = None
    """The name of the image that `rootfs` was made from, for listings and the ledger."""
    workspace: Workspace | None = None
    confinement: Confinement | None = None
    scheduler: str | None = None
    """The batch scheduler, such as Slurm, that started gpuexec. The task must stay in its cgroup."""
    private_paths: Sequence[str] = ()
    """Further folders that a task with no image must not see."""

    # What it finds there
    code_archive: str | None = None
    """The path of the job's code, if the front end itself has put it there. The policy does not apply to
    it."""
    sandbox_path: str | None = None
    """The path at which the task sees its sandbox, or None if the sandbox is not mounted."""
    mounted_by_others: Sequence[str] = ()
    """The paths, relative to the sandbox, at which whoever started gpuexec has mounted volumes."""
    starts_in_sandbox: bool = False
    """Whether the sandbox is the working folder when neither the job nor the image names one."""
    has_output: bool = False
    """Whether the task gets $GPUEXEC_OUTPUT and the folder that it names. A task that was written for another
    executor does not, because it may use that folder's name itself."""
    checkpoint: "Checkpoint | None" = None
    """The task's place in the job's `resume` folder, or None if the job has no `resume`."""
    resume_wait: float = 0.0
    """How many seconds the task may wait for another task to let go of that checkpoint."""
    base_env: Mapping[str, str] = {}
    """Variables that override the image's, and that the job's own override."""
    passwords: Sequence[str] = ()
    """Secrets in `base_env`, which are hidden wherever the job's own are."""
    account: User | None = None
    """An account of the host's to run as, in place of looking the job's user up in the image."""
    ambient_capabilities: Sequence[str] = ()
    """The capabilities that the task holds even as a user other than root."""
    caller_name: str | None = None
    """If this is set, a task without root has the caller's ids in an image too, unless the job names a user.
    An image that has no entry for those ids gets one with this name."""
    checks_command: bool = True
    """Whether the launcher checks that each program exists. It is False where an earlier process may make a
    later one's program."""

    # Its GPUs
    granted_gpus: int | None = None
    """How many GPUs someone else, such as a Mesos agent, has opened to the supervisor's cgroup. With None,
    the task leases free GPUs."""
    agents_shared_gpus: Sequence[int] = ()
    """The numbers of the GPUs that the agent offers in shares, and so lets every executor open."""
    share_of: int | None = None
    """The number of the GPU that the agent has granted the task a share of."""
    is_placeholder: bool = False
    """Whether the task only holds its GPU while that is bad, so that the agent grants it to no other."""
    wait: float = 0.0
    config_flags: Sequence[str] | None = None
    """Where the config comes from, so that a task which waits learns of a change to `gpu.leasable`."""
    no_driver: tuple[str, str] | None = None
    """The problem and remedy to report if no driver is found, where the front end knows the likely cause."""

    # How it is watched
    rules: Rules = Rules()
    killing_check: HealthCheck | None = None
    """A health check whose failure ends the task as killed. The job's own check ends it as failed."""
    reported_check: HealthCheck | None = None
    """A check whose result is reported, and never ends the task."""
    docker_check: DockerCheck | None = None
    """Settings to lay over the image's HEALTHCHECK, whose result `ps` shows. With None it is not run."""
    is_forgotten: bool = False
    """Whether the task's files, its logs and its line in `ps --all` are removed when it ends."""
    is_detached: bool = False
    """Whether nobody sees the task's output as it comes, so that its logs are the only copy."""
    output: str | None = None
    """The folder on this host that the task's $GPUEXEC_OUTPUT is copied to."""
    log_destination: Destination = "both"
    """Where a process's output goes if neither the job nor the config says."""
    dry_run: bool = False
    only_fetches: bool = False
    """Whether the launch ends once the job's image and code are in the host's store."""
    tty: bool = False
    takes_input: bool = True
    """Whether the command gets the supervisor's standard input. Otherwise it reads /dev/null."""
    first_streams: Sequence[int | None] = ()
    """The standard descriptors of the container's PID 1, which the supervisor fills in for the launcher."""

    @property
    def starts(self) -> bool:
        """Whether the launch makes a container. One that does not leaves no trace in the history."""
        return not (self.dry_run or self.only_fetches)

    @property
    def kill_grace(self) -> float:
        return USUAL_GRACE if self.job.kill_grace is None else self.job.kill_grace

    @property
    def stays_in_cgroups(self) -> bool:
        return self.confinement is not None and self.confinement.stays_in_cgroups

    @property
    def keeps_files(self) -> bool:
        """Whether what the task writes in its root is kept when it ends.

        A task that was written for another executor expects those files to go. A task that is to be forgotten
        keeps them until its results are copied, because the results may link to them."""
        return self.has_output and (not self.is_forgotten or self.output is not None)

    @property
    def volumes_in_sandbox(self) -> list[str]:
        """The paths, relative to the sandbox, at which the task has a volume."""
        paths, top = (volume.container_path for volume in self.job.volumes), f"{self.sandbox_path}/"
        return [*self.mounted_by_others, *(path.removeprefix(top) for path in paths if path.startswith(top))]

    @property
    def has_lasting_state(self) -> bool:
        """Whether the state folder is the host's, and not one that ends with the task's workspace."""
        return not (self.workspace and self.state_dir.startswith(f"{self.workspace.path}/{PRIVATE_FOLDER}/"))

    def masked(self, said: str, shown: slice = slice(None)) -> str:
        """Returns `said[shown]` with the job's secrets hidden, so that a status or a log can repeat it."""
        secrets = (source.partition(":")[2] for source in self.job.secrets.values())
        return masking.masked(said, (*secrets, *self.passwords), shown)

    @property
    def inner_ports(self) -> Mapping[str, int]:
        return inner_ports(self.job, self.ports)

    @property
    def submitter(self) -> User | None:
        """The user whose rights are all that the job may have, if it comes from a team's scheduler."""
        return self.confinement.submitter if self.confinement else None

    @property
    def has_image(self) -> bool:
        return bool(self.job.image or self.rootfs)


class Kept(Struct, frozen=True):
    """What an ended task has left. The defaults describe a task whose files could not be examined."""

    size: int = 0
    has_output: bool = True
    """Whether there are files in the task's $GPUEXEC_OUTPUT."""
    has_more: bool = True
    """Whether the task has made or changed files anywhere else."""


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
    """The name of the signal that ended the task, unless gpuexec sent that signal to stop it."""
    by_shutdown: bool = False
    """Whether the task was stopped only because its executor was shut down or lost its agent."""
    kept: Kept | None = None
    cpu_seconds: float | None = None
    wait_status: int | None = None
    """The command's own exit status, or the negated number of the signal that ended it."""
    process: str | None = None
    """The process whose end failed the task."""

    @classmethod
    def of(cls, failure: Failure) -> "Outcome":
        return cls(failure.cause, failure.exit_code, failure.problem, failure.remedy)

    @property
    def message(self) -> str:
        return str(Failure(self.summary, self.remedy)) if self.remedy else self.summary
