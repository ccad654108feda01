"""Prints the output of a submitted job's instances."""

import signal
from collections.abc import Callable, Sequence

from executor.handles.contract import LogChoice
from executor.handles.job.showing.display import Display
from executor.handles.job.showing.output import Output
from executor.handles.logs.reader import start_of_last
from executor.scheduler.client.files import TaskFiles
from executor.scheduler.client.job import SubmittedJob
from executor.scheduler.policy.instance import FINAL, LIVE, Instance, task_id_of
from executor.state.history import LOG_FILE
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid

_LOOK_SECONDS = 0.5


def _last_lines(files: TaskFiles, name: str, low: int, lines: int) -> int:
    """Returns the offset at which a file's last lines begin.

    If the agent cannot say, this returns `low`, and the read that follows reports the error."""
    try:
        size = files.size(name)
        return (
            start_of_last(lines, lambda n, at: files.read(name, at)[:n], low, size - 1)[0] if lines else size
        )
    except Failure:
        return low


def show(
    job: SubmittedJob,
    latest: Callable[[], Sequence[Instance]],
    choice: LogChoice,
    *,
    is_whole: bool,
    is_attempt: bool,
) -> int:
    """Prints the output of the whole job, of an instance or of one attempt, and returns an exit code.

    `latest` gives the chosen instances as they stand now."""
    if choice.process:
        remedy = f"`gpuexec cp {job.id}:.logs/NAME FOLDER` fetches one process's."
        raise Invalid("--process is for this host's tasks", remedy, EXIT_USAGE)
    display = Display(prefixed=is_whole and job.stored.instances > 1)
    output, shown = Output(display), dict[int, tuple[TaskFiles, bool]]()
    tail = choice.tail
    while True:
        instances = latest()
        goes_on = choice.follows and any(
            i.state in LIVE or not (is_attempt or i.state in FINAL) for i in instances
        )
        for instance in instances:
            earlier, is_done = shown.get(instance.number, (None, False))
            if earlier and earlier.task_id != task_id_of(job.id, instance):
                output.finish(earlier, is_needed=False)
                del shown[instance.number]
            elif is_done:
                continue
            if instance.offsets is not None:
                files, is_done = job.files(instance), instance.state not in LIVE
                offsets = {LOG_FILE: 0} if choice.is_executors else instance.offsets
                if tail is not None:
                    offsets = {name: _last_lines(files, name, low, tail) for name, low in offsets.items()}
                output.follow(files, offsets, instance.number)
                shown[instance.number] = files, is_done
                if is_done or not goes_on:
                    output.finish(files)
            if not choice.follows:
                output.wait()
        if not goes_on or display.error:
            break
        # An instance that starts from now on is shown whole, whatever --tail says.
        tail = None
        job.refresh(_LOOK_SECONDS)
    if display.error:
        return 128 + signal.SIGPIPE if isinstance(display.error, BrokenPipeError) else EXIT_LAUNCH_FAILED
    output.wait()
    return EXIT_LAUNCH_FAILED if output.is_cut_short else 0
