"""Prints the output of a submitted job's instances, from their agents."""

import signal
import time
from collections.abc import Callable, Sequence

from executor.framework.access import Access
from executor.framework.agent_files import AgentFiles
from executor.framework.display import Display
from executor.framework.instance import FINAL, LIVE, Instance, task_id_of
from executor.framework.output import Output
from executor.framework.record import Target
from executor.handles.contract import LogChoice
from executor.handles.logs.reader import start_of_last
from executor.state.history import LOG_FILE
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid

_LOOK_SECONDS = 0.5


def _last_lines(files: AgentFiles, name: str, low: int, lines: int) -> int:
    """Returns the offset at which a file's last lines begin.

    If the agent cannot say, this returns `low`, and the read that follows reports the error."""
    try:
        size = files.size(name)
        return (
            start_of_last(lines, lambda n, at: files.read(name, at)[:n], low, size - 1)[0] if lines else size
        )
    except Failure:
        return low


def show(target: Target, latest: Callable[[], Sequence[Instance]], access: Access, choice: LogChoice) -> int:
    """Prints the target's output, and returns an exit code. `latest` gives its instances as they stand
    now."""
    record, number, attempt = target
    if choice.process:
        remedy = f"`gpuexec cp {record.id}:.logs/NAME FOLDER` fetches one process's."
        raise Invalid("--process is for this host's tasks", remedy, EXIT_USAGE)
    display = Display(prefixed=number is None and record.job.instances > 1)
    output, shown = Output(display), dict[int, tuple[AgentFiles, bool]]()
    tail = choice.tail
    while True:
        # The client is looked for first, because a client that has left has recorded all that it will.
        has_client, instances = record.has_client, latest()
        goes_on = choice.follows and any(
            i.state in LIVE or (has_client and attempt is None and i.state not in FINAL) for i in instances
        )
        for instance in instances:
            earlier, is_done = shown.get(instance.number, (None, False))
            if earlier and earlier.task_id != task_id_of(record.id, instance):
                output.finish(earlier, is_needed=False)
                del shown[instance.number]
            elif is_done:
                continue
            if instance.offsets is not None:
                files, is_done = AgentFiles(record, instance, access), instance.state not in LIVE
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
        time.sleep(_LOOK_SECONDS)
    if display.error:
        return 128 + signal.SIGPIPE if isinstance(display.error, BrokenPipeError) else EXIT_LAUNCH_FAILED
    output.wait()
    return EXIT_LAUNCH_FAILED if output.is_cut_short else 0
