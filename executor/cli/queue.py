"""`gpuexec queue`: shows everyone's running jobs, and then the waiting ones in their order."""

import argparse
import time

from msgspec.structs import asdict

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.cli.printing.tables import add_json_flag, print_json, print_table
from executor.handles.job.overview import queue
from executor.scheduler.protocol import QueueRow
from isolators.base.units import clock

_HEADINGS = "ID", "NAME", "USER", "PRIORITY", "STATE", "TASKS", "GPUS", "TIME", "EXPECTED", "WHY"


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    add_scheduler_flag(parser)


def _row(row: QueueRow, now: float) -> tuple[object, ...]:
    expected = None
    if moment := row.starts or row.ends:
        form = "%H:%M:%S" if moment - now < 12 * 3600 else "%Y-%m-%d %H:%M"
        expected = f"{'starts' if row.starts else 'ends'} by {time.strftime(form, time.localtime(moment))}"
    size = row.instances, f"{row.instances * row.gpus:.10g}"
    return (
        row.id,
        row.name,
        row.user,
        row.priority,
        row.state,
        *size,
        clock(now - row.since),
        expected,
        row.why,
    )


def main(args: argparse.Namespace) -> int:
    rows, now = queue(where_from(args)), time.time()
    if args.json:
        print_json(list(map(asdict, rows)))
    else:
        print_table(_HEADINGS, (_row(row, now) for row in rows))
    return 0
