"""`gpuexec logs`: what a task has printed."""

import argparse
import os
import re
from collections.abc import Iterator

from executor import cleanup
from executor.cli.log_reader import Log, LogReader, names_in
from executor.cli.references import names_a_job
from executor.config import state_folder
from executor.job.flags import argument_type
from executor.state import records
from executor.state.history import LOG_FILE, LOGS_FOLDER, History, Summary
from isolators.base.child import wait_readable
from isolators.errors import EXIT_USAGE, Failure, Invalid

_CHUNK = 1 << 16
# Writes wake a follower at once. This is for the task's end, and for files in new folders.
_LOOK_SECONDS = 0.25


def _lines(text: str) -> int | None:
    if not re.fullmatch(r"all|-?[0-9]{1,18}", text):
        raise ValueError(f"{text!r} is not a number of lines, or all")
    return None if text == "all" or int(text) < 0 else int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "task", metavar="ID", help="a task of this host, a submitted job, or JOB.INSTANCE[.ATTEMPT]"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    parser.add_argument(
        "-n", "--tail", type=argument_type(_lines), metavar="N", help="only the last N lines of each stream"
    )
    parser.add_argument("-p", "--process", metavar="NAME", help="only this process's")
    parser.add_argument("--executor", action="store_true", help="show gpuexec's own log instead")


def _logs(top: int, task: Summary, args: argparse.Namespace) -> Iterator[Log]:
    if args.executor:
        yield Log((), LOG_FILE)
    elif not task.processes:
        yield from (Log((), name) for name in ("stdout", "stderr"))
    for process in [] if args.executor else [args.process] if args.process else task.processes:
        folders = "sandbox", LOGS_FOLDER, process
        for run in sorted(filter(str.isdecimal, names_in(top, folders)), key=int):
            yield from (Log((*folders, run), name) for name in ("stdout", "stderr"))


def _has_ended(task_id: str, state_dir: str) -> bool:
    """Nobody collects the output of a task that cannot be killed once its supervisor has left."""
    if History(state_dir).is_unkillable(task_id):
        return records.supervisor_is_gone(state_dir, task_id)
    return task_id not in records.live_ids(state_dir)


def main(args: argparse.Namespace) -> int:
    if names_a_job(args.task):
        from executor.cli.jobs import show_logs

        return show_logs(args)
    cleanup.sweep(state_dir := state_folder())
    task = History(state_dir).find(args.task)
    if args.process and args.process not in task.processes:
        raise Invalid(
            f"the task has no process {args.process!r}",
            f"It has: {', '.join(task.processes) or 'none'}.",
            EXIT_USAGE,
        )
    if task.is_forgotten and task.ended and not args.executor:
        raise Failure("the task's logs went when it ended, because of --rm", "Leave that out to keep them.")
    if not os.path.isdir(task.folder):
        raise Failure(
            f"the task's sandbox {task.folder} is gone", "The agent's --gc_delay says how long it keeps one."
        )
    top = os.open(task.folder, os.O_RDONLY)
    reader = LogReader(top, task.output_offsets)
    for log in _logs(top, task, args) if args.tail is not None else ():
        reader.skip_to_last(log, args.tail)
    while True:
        is_over = not args.follow or _has_ended(task.id, state_dir)
        for log in _logs(top, task, args):
            reader.show(log)
        if is_over:
            return 0
        if wait_readable(reader.changes, _LOOK_SECONDS):
            os.read(reader.changes, _CHUNK)
        else:
            cleanup.sweep(state_dir)
