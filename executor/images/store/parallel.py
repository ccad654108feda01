"""Fetches and unpacks layers in several processes at once."""

import mmap
import os
import select
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from executor.config.images import ImageSettings
from executor.images.model import ImageError, TooLarge
from executor.images.source import LayerSource
from executor.images.store.connection_shares import shares
from executor.images.store.image_store import ImageStore
from executor.images.store.turn import Turn, patience_with_a_process
from isolators.base import log
from isolators.base.child import Child, Message, Send
from isolators.errors import Failure, step

_REPORT_SECONDS = 0.1
# Waits for the network have bounds of their own. This bound is for a disk or a mount that hangs.
_STANDSTILL_SECONDS = 1800.0

ShowProgress = Callable[[LayerSource, int], None]


class _Progress(Message):
    position: int
    done: bool = False


class _Running(NamedTuple):
    child: Child
    layer: LayerSource
    connections: mmap.mmap
    """One byte that is shared with the child, and says how many connections the child may have."""


def take_layer(turn: Turn, layer_id: str, timeout: float) -> None:
    if not turn.take(what := f"the layer {layer_id[7:19]}", timeout):
        raise Failure(
            f"another process is storing {what}, and has come to a stop",
            "Resume or end that pull, and try again.",
        )


def _add(add: Callable[[LayerSource], None], layer: LayerSource, connections: mmap.mmap) -> None:
    if layer.open_ranges:
        with closing(layer.open_ranges(lambda: connections[0])) as ranges:
            try:
                return add(layer._replace(open=lambda: ranges))
            except ImageError as error:
                # A cache or a proxy may spoil ranges, and yet pass a whole blob on rightly.
                if not ranges.were_served or isinstance(error, TooLarge):
                    raise
                log.warning("%s; fetching it again as one stream", error.problem)
    return add(layer)


def _work(
    store: ImageStore, layer: LayerSource, settings: ImageSettings, connections: mmap.mmap, send: Send
) -> None:
    position, moved = 0, time.monotonic()

    def advance(to: int) -> None:
        nonlocal position, moved
        position, moved = to, time.monotonic()

    def report(turn: Turn) -> None:
        """Shows the parent, and whoever waits for the layer, that this child lives. It runs in a thread."""
        with suppress(OSError):
            while True:
                if not turn.is_ours or time.monotonic() - moved < _STANDSTILL_SECONDS:
                    turn.show_life()
                    send(_Progress(position))
                time.sleep(_REPORT_SECONDS)

    with step(f"unpack a layer into {store.folder}"), Turn(store.layer_folder(layer.diff_id)) as turn:
        threading.Thread(target=report, args=[turn], daemon=True).start()
        take_layer(turn, layer.diff_id, settings.timeout)
        advance(0)
        _add(lambda source: store.add_layer(source, settings.max_size, advance), layer, connections)
    send(_Progress(layer.size, done=True))


@contextmanager
def _progress_bars(layers: Sequence[LayerSource]) -> Iterator[ShowProgress]:
    if not layers or not os.isatty(2):
        yield lambda layer, position: None
        return
    from rich import progress
    from rich.console import Console

    columns = "{task.description}", progress.BarColumn(), progress.DownloadColumn(binary_units=True)
    # The display is refreshed by hand, because a thread of its own would not survive the forks.
    options: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with progress.Progress(
        *columns, progress.TransferSpeedColumn(), console=Console(stderr=True), **options
    ) as bars:
        rows = {layer.diff_id: bars.add_task(layer.diff_id[7:19], total=layer.size) for layer in layers}
        bars.console.show_cursor(True)
        yield lambda layer, position: bars.update(rows[layer.diff_id], completed=position, refresh=True)


def _share_out(running: Sequence[_Running], spare: int) -> None:
    sizes = [each.layer.size if each.layer.open_ranges else 0 for each in running]
    for each, share in zip(running, shares(sizes, [r.connections[0] for r in running], spare), strict=True):
        each.connections[0] = share


def add_layers(
    store: ImageStore,
    layers: Sequence[LayerSource],
    settings: ImageSettings,
    on_life: Callable[[], None],
    keep_fds: Sequence[int] = (),
    connections: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Stores the layers, each in a child. Together they open no more than `connections` connections.

    `on_life` is called while the children live, and `on_progress` only while their bytes move."""
    # The largest start first, so that none of them runs alone at the end.
    waiting = sorted(layers, key=lambda layer: layer.size)
    running: dict[int, _Running] = {}
    heard: dict[int, float] = {}
    positions: dict[str, int] = {}

    def close_all() -> None:
        for each in running.values():
            each.child.close()

    def spare() -> int:
        return (connections or settings.parallel) - sum(each.connections[0] for each in running.values())

    with ExitStack() as stack:
        show = stack.enter_context(_progress_bars(layers))
        stack.callback(close_all)
        while waiting or running:
            while waiting and len(running) < settings.parallel and spare():
                layer, share = waiting.pop(), mmap.mmap(-1, 1)
                share[0] = 1
                work = partial(_work, store, layer, settings, share)
                child = Child(work, "unpack a layer", _Progress, keep_fds)
                running[child.fd], heard[child.fd] = _Running(child, layer, share), time.monotonic()
            _share_out(list(running.values()), spare())
            asked, ready = time.monotonic(), select.select(list(running), [], [], 1)[0]
            for fd in running.keys() - ready:
                if asked - heard[fd] > patience_with_a_process(settings.timeout):
                    raise Failure(
                        f"the unpacking of {running[fd].layer.diff_id[7:19]} has come to a stop",
                        "Check the disks that hold the image and the state folder, and try again.",
                    )
            for fd in ready:
                on_life()
                (child, layer, _), heard[fd] = running[fd], time.monotonic()
                try:
                    reports = list(child.read())
                except EOFError as error:
                    remedy = "Look for an out-of-memory kill in `dmesg`; images.parallel lowers the need."
                    raise Failure(f"the unpacking of {layer.diff_id[7:19]} was killed", remedy) from error
                for report in reports:
                    show(layer, report.position)
                    if report.position != positions.get(layer.diff_id, 0):
                        positions[layer.diff_id] = report.position
                        on_progress()
                    if report.done:
                        running.pop(fd).child.close()
                        break
