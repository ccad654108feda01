"""Works out whom a Mesos task belongs to."""

from executor.job.model import Job
from executor.job.owner import LONGEST, Owner, labels_to_keep
from executor.mesos import wire
from isolators.edits import User

SUBMITTER = "gpuexec.submitter"
"""The label, of a task or else of its framework, that names the user who submitted the task."""
OWN_RIGHTS = "gpuexec.own_rights"
"""The label of a task that may name only those paths of the agent's that its own user can read."""
BAD_GPU = "gpuexec.bad_gpu"
"""The label of a placeholder, which holds its GPU for as long as that is bad. It says what was wrong."""
PREFETCH = "gpuexec.prefetch"
"""The label of a task that only fetches its image and code. It names the job that will need them."""

# These labels are for the executor, and are not the user's own.
_OURS = SUBMITTER, OWN_RIGHTS, BAD_GPU, PREFETCH, "gpuexec.checkpoint"


def _pairs(labels: wire.Labels | None) -> dict[str, str]:
    return {label.key: label.value for label in labels.labels} if labels else {}


def is_placeholder(task: wire.TaskInfo) -> bool:
    return BAD_GPU in _pairs(task.labels)


def is_prefetch(task: wire.TaskInfo) -> bool:
    return PREFETCH in _pairs(task.labels)


def submitter_of(task: wire.TaskInfo, job: Job) -> User | None:
    """Returns the ids of a task that has the label OWN_RIGHTS. Raises ValueError if they are not numbers."""
    if OWN_RIGHTS not in _pairs(task.labels):
        return None
    uid, gid = map(int, (job.user or "").split(":"))
    return User(uid, gid, (gid, *map(int, job.groups)))


def owner_of(
    task: wire.TaskInfo, executor: wire.ExecutorInfo, framework: wire.FrameworkInfo, job: Job
) -> Owner:
    labels = _pairs(task.labels)
    submitter = labels.get(SUBMITTER) or _pairs(framework.labels).get(SUBMITTER)
    user = submitter or (executor.command and executor.command.user) or framework.user
    return Owner(
        user=user[:LONGEST] or None,
        role=task.role,
        framework="gpuexec submit" if submitter else framework.name[:LONGEST] or None,
        labels=labels_to_keep(job.labels | {k: v for k, v in labels.items() if k not in _OURS}, job.secrets),
    )
