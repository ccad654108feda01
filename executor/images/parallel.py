"""Fetches and unpacks layers in several processes at once."""

import os
import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from executor.images.source import LayerSource
from executor.images.store import ImageStore
from isolators.base.child import Child, Message, Send
from isolators.errors import Failure

_REPORT_SECONDS = 0.1

ShowProgress = Callable[[LayerSource, int], None]


class _Progress(Message):
    position: int
    done: bool = False


def _work(store: ImageStore, layer: LayerSource, max_bytes: int, send: Send) -> None:
    reported = 0.0

    def report(position: int) -> None:
        nonlocal reported
        if (now := time.monotonic()) - reported > _REPORT_SECONDS:
            reported = now
            send(_Progress(position))

    store.add_layer(layer, max_bytes, report)
    send(_Progress(layer.size, done=True))


@contextmanager
def _progress_bars(layers: Sequence[LayerSource]) -> Iterator[ShowProgress]:
    if not layers or not os.isatty(2):
        yield lambda layer, position: None
        return
    from rich import progress
    from rich.console import Console

    columns = "{task.description}", progress.BarColumn(), progress.DownloadColumn(binary_units=True)
    # It is refreshed by hand, because a thread of its own would not survive the forks.
    options: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with progress.Progress(
        *columns, progress.TransferSpeedColumn(), console=Console(stderr=True), **options
    ) as bars:
        rows = {layer.diff_id: bars.add_task(layer.diff_id[7:19], total=layer.size) for layer in layers}
        bars.console.show_cursor(True)
        yield lambda layer, position: bars.update(rows[layer.diff_id], completed=position, refresh=True)


def add_layers(
    store: ImageStore,
    layers: Sequence[LayerSource],
    parallel: int,
    max_bytes: int,
    keep_fds: Sequence[int] = (),
) -> None:
    # The largest start first, so that none of them runs alone at the end.
    waiting = sorted(layers, key=lambda layer: layer.size)
    running: dict[int, tuple[Child, LayerSource]] = {}

    def close_all() -> None:
        for child, _ in running.values():
            child.close()

    with ExitStack() as stack:
        show = stack.enter_context(_progress_bars(layers))
        stack.callback(close_all)
        while waiting or running:
            while waiting and len(running) < parallel:
                layer = waiting.pop()
                child = Child(partial(_work, store, layer, max_bytes), "unpack a layer", _Progress, keep_fds)
                running[child.fd] = child, layer
            for fd in select.select(list(running), [], [])[0]:
                child, layer = running[fd]
                try:
                    reports = list(child.read())
                except EOFError as error:
                    remedy = "Look for an out-of-memory kill in `dmesg`; images.parallel lowers the need."
                    raise Failure(f"the unpacking of {layer.diff_id[7:19]} was killed", remedy) from error
                for report in reports:
                    show(layer, report.position)
                    if report.done:
                        running.pop(fd)[0].close()
