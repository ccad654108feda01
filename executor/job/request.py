"""What a front end asks of the core, and what it gets back."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from executor.job.model import Job
from executor.job.parts import HealthCheck
from isolators.base.host_view import HostView
from isolators.edits import User
from isolators.errors import Cause, Failure
from isolators.gpu.health import Usage

PRIVATE_FOLDER = ".gpuexec"


class AgentContainer(Struct, frozen=True, kw_only=True):
    """The Mesos container that the executor runs in."""

    task_id: str
    sandbox: str
    sandbox_on_host: str
    gpus: int
    """Those of its tasks and of the executor together."""
    mounted: Sequence[str] = ()
    """Where Mesos has mounted the executor's volumes."""
    private: Sequence[str] = ()
    """Folders that are for the executor alone."""
    view: HostView = HostView({})
    health_check: HealthCheck | None = None
    """The TaskInfo's, which ends the task as killed where the job's own ends it as failed."""
    check: HealthCheck | None = None
    """Its result is only reported."""


class ThermosRules(Struct, frozen=True, kw_only=True):
    """An Aurora job keeps Thermos's ways where they differ from ours; docs/aurora.md lists them."""

    user: User | None
    sandbox_path: str
    stop_timeout: float


class TaskRequest(Struct, frozen=True, kw_only=True):
    job: Job
    holder: str
    """Names the task to someone who finds its GPU taken."""
    state_dir: str
    ports: Mapping[str, int] = {}
    has_templates: bool = True
    """False if `{{...}}` in the job's commands and variables is only text."""
    inherited_env: Mapping[str, str] = {}
    """Variables between the image's and the job's."""
    agent: AgentContainer | None = None
    thermos: ThermosRules | None = None
    backend: str | None = None
    wait: float = 0.0
    dry_run: bool = False
    tty: bool = False

    @property
    def kill_grace(self) -> float:
        """By default Mesos's own executors' under Mesos, and Docker's elsewhere."""
        return self.job.kill_grace if self.job.kill_grace is not None else 3.0 if self.agent else 10.0


class Outcome(Struct, frozen=True):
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

    @classmethod
    def of(cls, failure: Failure) -> "Outcome":
        return cls(failure.cause, failure.exit_code, failure.problem, failure.remedy)

    @property
    def message(self) -> str:
        return str(Failure(self.summary, self.remedy)) if self.remedy else self.summary
