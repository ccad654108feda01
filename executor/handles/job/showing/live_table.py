"""A table of instances that stays at the foot of a terminal, under their output."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from executor.handles.job.showing.backlog import Backlog
from executor.handles.job.showing.display import Display
from executor.handles.job.showing.wording import headings, row, tally
from executor.job.model import Job
from executor.scheduler.policy.progress import Progress
from isolators.base import log
from isolators.errors import one_line

_MOST_ROWS = 12
_LAST_REDRAW_SECONDS = 5.0


def _table(job: Job, progress: Progress, note: str, rows: int) -> Group:
    table = Table(*(Column(name, no_wrap=True) for name in headings(job)[:-1]), box=None, pad_edge=False)
    small = len(progress.instances) <= rows
    for instance in progress.instances if small else islice(progress.live.values(), rows):
        table.add_row(*(Text(one_line(cell)) for cell in row(job, instance, time.time())[:-1]))
    return Group(table, Text(one_line(f"{progress.job_id}: {tally(progress)}{note and f' ({note})'}")))


@contextmanager
def live_table(
    job: Job, progress: Progress, display: Display, backlog: Backlog
) -> Iterator[Callable[[str], None]]:
    """Shows the table while the block runs, and yields a function that redraws it with a note."""
    console = Console(file=sys.stderr)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:

        def above(data: bytes) -> None:
            console.print(Text.from_ansi(data.decode(errors="replace").removesuffix("\n")), soft_wrap=True)

        def show(line: str) -> None:
            backlog.add(partial(console.print, Text(line), soft_wrap=True))

        def redraw(note: str) -> None:
            if backlog.is_empty:
                table = _table(job, progress, note, min(_MOST_ROWS, console.height // 2))
                backlog.add(partial(live.update, table, refresh=True))

        display.above_table = above
        try:
            with log.shown_by(show):
                yield redraw
        finally:
            backlog.wait(_LAST_REDRAW_SECONDS)
            display.above_table = None
