"""Turns samples into the series that charts draw. No I/O."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from executor.state.traces import Point

STEPS = 120
# A busy host may delay a sample by this long.
_LATE_SECONDS = 3


class Span(NamedTuple):
    """A GPU's use over a stretch of time."""

    began: float
    ended: float
    utilization: float | None
    memory: int | None


def _rate(earlier: float | None, later: float | None, seconds: float) -> float | None:
    return None if earlier is None or later is None or seconds <= 0 else max(later - earlier, 0) / seconds


def _utilization(earlier: Point, later: Point, index: int) -> float | None:
    """Returns a GPU's mean utilisation between two points, even if points between them have been dropped."""
    seconds = later.seconds - earlier.seconds
    rate = _rate(earlier.gpus[index].busy_seconds, later.gpus[index].busy_seconds, seconds)
    return (
        later.gpus[index].utilization
        if rate is None or seconds < 2 * later.interval
        else min(100 * rate, 100)
    )


def is_fresh(point: Point, now: float) -> bool:
    """Says whether a sample can stand for the present. It cannot once its sampler has fallen silent."""
    return now <= _fresh_until(point)


def _fresh_until(point: Point) -> float:
    return point.at + 2 * point.interval + _LATE_SECONDS


def quiet_seconds(all_spans: Iterable[Span], below: float, since: float) -> float:
    """Returns for how long a GPU's use has stayed under `below` percent, in the spans after `since`."""
    ordered = sorted((span for span in all_spans if span.began >= since), key=lambda span: -span.ended)
    quiet = list(takewhile(lambda span: span.utilization is not None and span.utilization < below, ordered))
    return quiet[0].ended - min(span.began for span in quiet) if quiet else 0


def spans(points: Sequence[Point], index: int, until: float) -> list[Span]:
    """Returns the use over time of the task's GPU at `index`. The last point stands for as long as it is
    fresh."""
    if not points:
        return []
    last, gpu = points[-1], points[-1].gpus[index]
    return [
        *(Span(a.at, b.at, _utilization(a, b, index), b.gpus[index].memory) for a, b in pairwise(points)),
        Span(last.at, min(until, _fresh_until(last)), gpu.utilization, gpu.memory),
    ]


def summed(all_spans: Iterable[Span]) -> list[Span]:
    """Returns spans in order that do not overlap. Where tasks have shared the GPU, their use is added up."""
    waiting = sorted((span for span in all_spans if span.began < span.ended), key=lambda span: -span.began)
    times = sorted({at for span in waiting for at in (span.began, span.ended)})
    result, active = [], list[Span]()
    for began, ended in pairwise(times):
        active = [span for span in active if span.ended > began]
        while waiting and waiting[-1].began <= began:
            active.append(waiting.pop())
        if active:
            uses = [span.utilization for span in active if span.utilization is not None]
            sizes = [span.memory for span in active if span.memory is not None]
            use = min(sum(uses), 100) if len(uses) == len(active) else None
            result.append(Span(began, ended, use, sum(sizes) if len(sizes) == len(active) else None))
    return result


def in_steps(all_spans: Iterable[Span], since: float, step: float) -> dict[str, list[float | None]]:
    """Returns the mean utilisation and the most memory in each of STEPS steps, or None where they are
    unknown."""
    busy, known = [0.0] * STEPS, [0.0] * STEPS
    memory: list[float | None] = [None] * STEPS
    for span in all_spans:
        first, last = ((at - since) / step for at in (span.began, span.ended))
        for index in range(max(int(first // 1), 0), min(int(last // 1) + 1, STEPS)):
            if span.utilization is not None:
                known[index] += (share := min(last, index + 1) - max(first, index))
                busy[index] += share * span.utilization
            if span.memory is not None:
                memory[index] = max(memory[index] or 0, span.memory)
    means = [round(total / share, 1) if share > 0 else None for total, share in zip(busy, known, strict=True)]
    return {"utilization": means, "memory": memory}


def of_task(points: Sequence[Point]) -> dict[str, Any]:
    if not points:
        return {"at": [], "cpus": [], "memory": [], "gpus": []}
    pairs = list(pairwise([points[0], *points]))
    return {
        # A chart needs its times in order, and the clock may have been set back.
        "at": [round(points[-1].at - points[-1].seconds + point.seconds, 3) for point in points],
        "cpus": [_rate(a.cpu_seconds, b.cpu_seconds, b.seconds - a.seconds) for a, b in pairs],
        "memory": [point.memory for point in points],
        "gpus": [
            {
                "utilization": [_utilization(a, b, index) for a, b in pairs],
                "memory": [point.gpus[index].memory for point in points],
            }
            for index in range(len(points[0].gpus))
        ],
    }
