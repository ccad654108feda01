"""Records a task's end in its summary and in the ledger, whether it came in good order or by a crash."""

import time
from collections.abc import Iterable

from executor.state import traces
from executor.state.history import LOST, History, Summary
from executor.state.ledger import Entry, Ledger
from executor.state.usage import GpuUse, Use
from isolators.errors import brief


def entry_of(summary: Summary, ended: float, usage: Use) -> Entry:
    return Entry(
        id=summary.id,
        name=summary.name and brief(summary.name),
        owner=summary.owner,
        mesos_task_id=summary.mesos_task_id,
        image=summary.image,
        driver=summary.driver,
        created=summary.created,
        started=summary.started,
        ended=ended,
        state=summary.state,
        cause=summary.cause or LOST,
        exit_code=summary.exit_code,
        message=summary.message and brief(summary.message),
        signal=summary.signal,
        usage=usage,
    )


def entry_of_ended(summary: Summary) -> Entry:
    """Returns an ended task's entry from its summary alone.

    The first release stored no usage and kept no ledger, so its tasks count from their creation."""
    assert summary.ended is not None
    whole_life = Use(max(summary.ended - summary.created, 0), gpus=list(map(GpuUse, summary.gpus)))
    return entry_of(summary, summary.ended, summary.usage or whole_life)


def entries_with_no_usage(state_dir: str, task_ids: Iterable[str]) -> list[Entry]:
    """Returns those of the tasks that have ended with no usage in their summaries. The ledger is likely to
    lack them."""
    summaries = filter(None, map(History(state_dir).get, task_ids))
    return [entry_of_ended(task) for task in summaries if task.ended is not None and task.usage is None]


def use_so_far(folder: str, summary: Summary, now: float, *, lived_until_now: bool) -> tuple[float, Use]:
    """Estimates the use of a task that has no totals, and returns it after the time until which the task ran.

    The task's samples are its heartbeat. Unless the caller knows that the task has `lived_until_now`, it is
    taken to have ended when its next sample was due."""
    if summary.started is None:
        return now, Use()
    if (last := traces.last_point(folder)) is None:
        began = summary.started
        # A task with GPUs is sampled as soon as it runs, so one with no sample has hardly run.
        ended = began if summary.gpus and not lived_until_now else max(now, began)
        return ended, Use(ended - began, gpus=list(map(GpuUse, summary.gpus)), estimated=not lived_until_now)
    since = max(now - last.at, 0)
    sampled = min(since, last.interval)
    since = since if lived_until_now else sampled
    gpus = [
        GpuUse(
            uuid,
            None if gpu.busy_seconds is None else gpu.busy_seconds + sampled * (gpu.utilization or 0) / 100,
            gpu.peak_memory,
            gpu.part,
            gpu.unmeasured_seconds + since - sampled,
        )
        for uuid, gpu in zip(summary.gpus, last.gpus, strict=False)
    ]
    use = Use(last.seconds + since, last.cpu_seconds, last.peak_memory, gpus, not lived_until_now)
    return last.at + since, use


def record_end(state_dir: str, summary: Summary) -> None:
    """Records an orderly end in the ledger and in the summary.

    The ledger comes first. After a crash in between, the recovery finds the line and does not add another."""
    assert summary.ended and summary.usage
    Ledger(state_dir).add(entry_of(summary, summary.ended, summary.usage))
    History(state_dir).save(summary)


def record_loss(state_dir: str, summary: Summary, *, is_witness: bool) -> None:
    """Records the end of a task whose supervisor did not. `is_witness` says that it has only just ended."""
    history = History(state_dir)
    ended, usage = use_so_far(history.folder_of(summary.id), summary, time.time(), lived_until_now=is_witness)
    summary.state, summary.message = LOST, summary.message or "its supervisor was killed"
    summary.ended, summary.usage, summary.idle_since = ended, usage, None
    Ledger(state_dir).add_once(entry_of(summary, ended, usage))
    history.save(summary)
