"""Works out whom a Mesos task belongs to, for the ledger."""

import re

from executor.job.masking import masked
from executor.job.model import Job
from executor.job.owner import Owner
from executor.mesos import wire

_SUBMITTER = "gpuexec.submitter"
_MOST_LABELS, _LONGEST = 32, 256
# A framework may keep a credential in a label, and the ledger is kept for long and shown to many.
_SOUNDS_SECRET = "secret|passw|token|credential|auth(?!or)|key$|cert"


def _pairs(labels: wire.Labels | None) -> dict[str, str]:
    return {label.key: label.value for label in labels.labels} if labels else {}


def owner_of(
    task: wire.TaskInfo, executor: wire.ExecutorInfo, framework: wire.FrameworkInfo, job: Job
) -> Owner:
    submitter = _pairs(framework.labels).get(_SUBMITTER)
    user = submitter or (executor.command and executor.command.user) or framework.user
    secrets = [source.partition(":")[2] for source in job.secrets.values()]
    labels = _pairs(task.labels)
    # This label is for the executor, and differs from task to task.
    labels.pop("gpuexec.checkpoint", None)
    return Owner(
        user=user[:_LONGEST] or None,
        role=task.role,
        # Each submitted job is a framework with a name of its own.
        framework="gpuexec submit" if submitter else framework.name[:_LONGEST] or None,
        labels={
            key[:_LONGEST]: "***"
            if re.search(_SOUNDS_SECRET, key.lower())
            else masked(value, secrets, slice(_LONGEST))
            for key, value in list(labels.items())[:_MOST_LABELS]
        },
    )
