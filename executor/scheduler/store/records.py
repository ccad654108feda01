"""What is stored of a job: what was submitted, the steps of its journal, and how it stands."""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct

from executor.job.keys.program import RegistryAuth
from executor.scheduler.policy.instance import FINAL, Fate, Instance
from executor.scheduler.policy.placement import Demand
from executor.scheduler.policy.progress import Progress
from isolators.edits import User

OWN_USER = "gpuexec"
"""The submitter of the jobs that the scheduler itself makes."""
_MOST_INSTANCES_NAMED = 10


class Destination(Struct, frozen=True, kw_only=True):
    """The cluster that a job goes to. It is stored, so it names the credential's file and holds no secret."""

    master: str
    role: str = "*"
    credential: str | None = None
    tls: bool = False
    ca_file: str | None = None


class Deployment(Struct, frozen=True, kw_only=True):
    """How the executor, and an image that Mesos provides, are to reach the agent."""

    executor_image: str | None = None
    """An image in the agent's registry. If it is set, the executor runs with that as its root filesystem."""
    executor_command: str | None = None
    taskfs: str | None = None
    """An image that the agent provides as the task's filesystem."""


class Login(Struct, frozen=True):
    """The values of GPUEXEC_PRINCIPAL and GPUEXEC_SECRET. They are stored only when sealed."""

    principal: str | None = None
    secret: str | None = None

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> "Login":
        return cls(environ.get("GPUEXEC_PRINCIPAL"), environ.get("GPUEXEC_SECRET"))


NO_LOGIN = Login()


class Secrets(Struct, frozen=True):
    """The values that a job's tasks need and that its record leaves out. They are stored only when sealed."""

    values: dict[str, str] = {}
    registry_auth: RegistryAuth | None = None


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a job names on the machine that submitted it: where its results go, and its secrets come from."""

    output: str | None = None
    job_file: str | None = None
    sources: dict[str, str] = {}
    """The variable or file of each secret that is not written out in `job_file`."""
    withheld: list[str] = []
    """The keys of `job_file` that hold secrets."""

    @property
    def has_secrets(self) -> bool:
        return bool(self.sources or self.withheld)


class Surroundings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a task on the scheduler's own host takes from the command that submitted it."""

    config: list[str] = []
    variables: dict[str, str] = {}
    """The caller's PATH, and the variables by which another scheduler limits its GPUs."""
    umask: int = 0o022


class Prefetch(Struct, frozen=True):
    """What a prefetch is for: the waiting job, the agent, and a key for all that is to be fetched."""

    job_id: str
    agent_id: str
    key: str


class StoredJob(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that the scheduler needs of a job until it launches it. It never changes.

    The job's own keys may be large, so they are stored apart."""

    id: str
    name: str | None = None
    created: float
    stamp: float
    """The job's place in the order of submission. Unlike `created`, it holds if the clock is set back."""
    submitter: str
    account: User
    """The ids of the process that submitted the job. Its uid owns the job."""
    is_confined: bool = False
    """Whether the scheduler has more rights than the submitter, and so must not lend them to the job."""
    priority: str = "normal"
    after: list[str] = []
    instances: int = 1
    gang: bool = False
    retries: int = 0
    demand: Demand
    gpu_memory: int = 0
    """The bytes of each task's share of a GPU, or zero for whole GPUs."""
    stop_seconds: float = 0.0
    """How long a task may take over a stop, as far as the job says."""
    image: str | None = None
    labels: dict[str, str] = {}
    destination: Destination | None = None
    """It is None for a job that runs on the scheduler's own host."""
    deployment: Deployment = Deployment()
    origin: Origin = Origin()
    remote_host: str | None = None
    """The machine that `origin` is on, if that is not the scheduler's."""
    surroundings: Surroundings = Surroundings()
    is_session: bool = False
    """Whether the job is one of `submit -it`, which is stopped once no command holds it."""
    has_own_archive: bool = False
    """Whether the scheduler itself has put the job's code where `code.archive` says."""
    holds_bad_gpu: str | None = None
    """For a placeholder, which the scheduler itself has made, what was wrong with the GPU."""
    prefetch: Prefetch | None = None
    resumes_by_name: bool = True
    """Whether checkpoints go by the job's name. A job that an older gpuexec stored has them in JOB-ID/N."""

    @property
    def is_errand(self) -> bool:
        """Whether the scheduler itself has made the job. Nobody is charged for it, and it leaves no
        record."""
        return bool(self.holds_bad_gpu or self.prefetch)

    @property
    def longest_run(self) -> float:
        return (self.demand.deadline or math.inf) + self.stop_seconds


class Fetch(Struct, frozen=True, omit_defaults=True):
    """How the fetching of one attempt's results stands. If they have not come, and have no problem, they are
    to be tried."""

    number: int
    attempt: int
    has_come: bool = False
    problem: str | None = None
    warnings: list[str] = []


class Step(Struct, omit_defaults=True):
    """One entry of a job's journal. It replaces what earlier steps said of the same instances and fetches."""

    instances: list[Instance] = []
    fetches: list[Fetch] = []


class Standing(Struct, omit_defaults=True):
    """A job in brief, for listings, and the few facts about it that are not in its journal."""

    counts: dict[str, int] = {}
    ended: float | None = None
    exit_code: int | None = None
    size: int | None = None
    """What the job's tasks have left, as far as their executors have said."""
    owes_results: bool = False
    missing: str | None = None
    """Which results have failed to come, and why."""
    is_released: bool = False
    """Whether the jobs in `after` have succeeded."""
    successes: list[str] = []
    """Those of the jobs in `after` that have succeeded so far. They may since have been removed."""
    seen: int = 0
    """The last step whose output the job's user has been shown."""
    is_seen: bool = False
    """Whether the user has been shown the job's end."""
    has_left_more: bool = False
    """Whether an attempt has left files that no `--output` will ever have."""
    framework_id: str | None = None
    """The Mesos framework that the job has last had a task on."""
    old_framework: str | None = None
    """The framework that an older gpuexec made for this job alone, until that is torn down."""


class Journal:
    """A job's instances and results, as its steps tell them."""

    def __init__(self, stored: StoredJob, steps: Iterable[Step] = ()) -> None:
        self.stored, instances = stored, dict[int, Instance]()
        self.fetches: dict[tuple[int, int], Fetch] = {}
        for step in steps:
            instances |= {instance.number: instance for instance in step.instances}
            self.fetches |= {(fetch.number, fetch.attempt): fetch for fetch in step.fetches}
        self.progress = Progress(stored.id, stored, instances)

    def adopt(self, step: Step) -> None:
        for instance in step.instances:
            self.progress.adopt(instance)
        self.fetches |= {(fetch.number, fetch.attempt): fetch for fetch in step.fetches}

    def fetch_of(self, instance: Instance) -> Fetch:
        return self.fetches.get(key := (instance.number, instance.attempt)) or Fetch(*key)

    def is_owed(self, instance: Instance) -> bool:
        ending = instance.ending
        # An instance that was stopped while it waited has an ending with no time, and no results.
        if not (self.stored.origin.output and instance.state in FINAL and ending and ending.at):
            return False
        # A lost agent cannot be asked for results.
        has_any = ending.fate is not Fate.LOST and (instance.has_run or not ending.exit_code)
        return has_any and not self.fetch_of(instance).has_come

    def is_untried(self, instance: Instance) -> bool:
        """Whether the instance's results are owed, and no try to fetch them has failed."""
        return self.is_owed(instance) and not self.fetch_of(instance).problem

    def missing(self, instances: Iterable[Instance]) -> str | None:
        """Says which of the instances' results have failed to come."""
        failed = [
            self.fetch_of(each) for each in instances if self.is_owed(each) and not self.is_untried(each)
        ]
        named = (
            f"the results of instance {fetch.number} have not come: {fetch.problem}"
            for fetch in failed[:_MOST_INSTANCES_NAMED]
        )
        more = [f"nor have those of {len(rest)} more"] if (rest := failed[_MOST_INSTANCES_NAMED:]) else []
        return "; ".join([*named, *more]) or None


def size_of(instances: Iterable[Instance]) -> int | None:
    sizes = [each.ending.kept.size for each in instances if each.ending and each.ending.kept]
    return sum(sizes) if sizes else None


def folder_of(state_dir: str, job_id: str) -> str:
    """Returns the folder with a job's files: its code, and the workspaces of its tasks on this host."""
    return f"{state_dir}/jobs/{job_id}"
