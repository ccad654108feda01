"""What a front end asks of the core, and what it gets back."""

from collections.abc import Sequence

from msgspec import Struct

from executor.job import Job
from isolators.errors import Cause, Failure
from isolators.gpu.health import Usage

PRIVATE_FOLDER = ".gpuexec"


class AgentContainer(Struct, frozen=True, kw_only=True):
    """The Mesos container that the executor runs in."""

    sandbox: str
    sandbox_on_host: str
    gpus: int
    """Those of the task and of the executor together."""
    mounted: Sequence[str] = ()
    """Where Mesos has mounted the executor's volumes."""
    private: Sequence[str] = ()
    """Volumes that are for the executor alone."""


class TaskRequest(Struct, frozen=True, kw_only=True):
    job: Job
    holder: str
    """Names the task to someone who finds its GPU taken."""
    state_dir: str
    agent: AgentContainer | None = None
    backend: str | None = None
    wait: float = 0.0
    dry_run: bool = False


class Outcome(Struct, frozen=True):
    cause: Cause
    exit_code: int
    summary: str
    remedy: str = ""
    gpu_usage: Sequence[Usage] = ()
    notes: Sequence[str] = ()
    """GPU errors that were not the hardware's fault."""
    reason: str | None = None
    """A Mesos reason that says more than the cause does."""

    @classmethod
    def of(cls, failure: Failure) -> "Outcome":
        return cls(failure.cause, failure.exit_code, failure.problem, failure.remedy)

    @property
    def message(self) -> str:
        return str(Failure(self.summary, self.remedy)) if self.remedy else self.summary
