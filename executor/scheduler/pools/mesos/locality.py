"""Which agents probably have an image stored: those where the master has seen it run.

Each task is labelled with its image, so this holds for every submitter and needs no state of ours. It is
only a preference, since the image may have been collected since."""

from contextlib import suppress

from executor.images.reference import Reference, short_digest
from executor.job.keys.program import is_local_image, names_squashfs
from executor.job.model import Job
from executor.scheduler.pools.mesos.api.master import Master
from executor.scheduler.pools.mesos.api.wire import TaskList
from isolators.errors import Failure

_NEWEST_TASKS = 2000
_HAS_STARTED = "TASK_RUNNING", "TASK_FINISHED"


def image_label(job: Job) -> str | None:
    """Returns the value of the label that marks a task with its image, or None if it has no image to store.

    That is a digest of the name, because others who list the tasks have no need to read that."""
    if not (name := job.image) or names_squashfs(name):
        return None
    with suppress(Failure):
        name = name if is_local_image(name) else str(Reference.parse(name))
    return short_digest(name)


def images_by_agent(master: Master) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    with suppress(Failure):
        for task in master.ask(None, TaskList, f"/master/tasks?limit={_NEWEST_TASKS}&order=des").tasks:
            if any(past.state in _HAS_STARTED for past in task.statuses):
                labels = (label.value for label in task.labels if label.key == "gpuexec.image")
                found.setdefault(task.slave_id, set()).update(labels)
    return found
