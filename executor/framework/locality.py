"""Which agents probably have a job's image stored: those where the master has seen it run.

Each task is labelled with its image, so this holds for every submitter and needs no state of ours. It is
only a preference, since the image may have been collected since."""

from contextlib import suppress

from executor.framework.master_api import Master
from executor.framework.wire import TaskList
from executor.images.reference import Reference, short_digest
from executor.job.keys.program import is_local_image, names_squashfs
from executor.job.model import Job
from executor.mesos.wire import Labels
from isolators.base import log
from isolators.errors import Failure

_NEWEST_TASKS = 2000
_HAS_STARTED = "TASK_RUNNING", "TASK_FINISHED"


def image_labels(job: Job) -> Labels | None:
    """Returns the label that marks a task with its image, or None if the job has no image to store.

    The label is a digest of the name, because others who list the tasks have no need to read that."""
    if not (name := job.image) or names_squashfs(name):
        return None
    with suppress(Failure):
        name = name if is_local_image(name) else str(Reference.parse(name))
    return Labels.of({"image": short_digest(name)})


def agents_with_image(master: Master, job: Job) -> set[str]:
    if (wanted := image_labels(job)) is None:
        return set()
    try:
        listed = master.ask(None, TaskList, f"/master/tasks?limit={_NEWEST_TASKS}&order=des")
    except Failure as failure:
        log.info("cannot tell which agents have the image: %s", failure.problem)
        return set()
    return {
        task.slave_id
        for task in listed.tasks
        if wanted.labels[0] in task.labels and any(past.state in _HAS_STARTED for past in task.statuses)
    }
