"""Makes the scheduler's lines of the ledger, which cover all its tasks wherever they ran."""

from executor.job.owner import Owner
from executor.scheduler.policy.instance import Fate, Instance, task_id_of
from executor.scheduler.policy.situation import gpus_of
from executor.scheduler.store.records import StoredJob
from executor.state.ledger import Entry
from executor.state.usage import GpuUse, Use
from isolators.errors import brief

_STATES = {Fate.FINISHED: "finished", Fate.KILLED: "killed", Fate.PREEMPTED: "killed", Fate.LOST: "lost"}


def entry_of(stored: StoredJob, instance: Instance, now: float) -> Entry:
    """Returns the line for an attempt that has started. One that still runs is counted until `now`."""
    assert instance.started and instance.launched
    ending, task_id = instance.ending, task_id_of(stored.id, instance)
    seconds = max((ended := ending.at if ending else now) - instance.started, 0)
    measured = {usage.uuid: usage for usage in (ending.gpu_usage if ending else ())}
    part = min(gpus_of(stored.demand.needs), 1)
    gpus = [
        GpuUse(uuid, part=measured[uuid].part if uuid in measured else round(part, 3))
        for uuid in instance.gpus
    ]
    for gpu in gpus:
        if (usage := measured.get(gpu.uuid)) and usage.mean_utilization is not None:
            gpu.busy_seconds, gpu.peak_memory = seconds * usage.mean_utilization / 100, usage.peak_memory
    role = stored.destination.role if stored.destination else None
    return Entry(
        id=task_id,
        name=stored.name,
        owner=Owner(stored.submitter, role, "gpuexec submit", stored.labels),
        created=instance.launched,
        started=instance.started,
        ended=ended,
        state=_STATES.get(ending.fate, "failed") if ending else "running",
        cause=(ending.cause if ending else None) or "unknown",
        usage=Use(
            seconds, ending.cpu_seconds if ending else None, None, gpus, bool(ending and ending.by_mesos)
        ),
        mesos_task_id=task_id,
        image=stored.image,
        exit_code=ending.exit_code if ending else None,
        message=brief(ending.message) if ending else None,
    )
