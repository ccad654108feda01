"""Decides which GPUs a request may have, and which of them it gets. No I/O."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from math import comb
from typing import Literal, NamedTuple

from isolators.base.units import Size
from isolators.errors import Cause, Failure, Invalid
from isolators.gpu.callers_gpus import CallersGpus
from isolators.gpu.model import Gpu, Link
from isolators.gpu.request import GpuRequest

_PCIE_SCORES = {"SYS": 10, "NODE": 20, "PHB": 30, "PXB": 40, "PIX": 50}
_NVLINK_SCORE = 100
_MAX_SETS_TRIED = 15_000

Unmet = Callable[[Gpu], Failure | None]
"""Says why a GPU does not meet a task's requirements, or returns None if it does."""


class Pool(NamedTuple):
    """The GPUs that would do for a request, and how many of them the request needs."""

    gpus: list[Gpu]
    needed: int


def _plural(count: int) -> str:
    return f"{count} GPU{'' if count == 1 else 's'}"


def objection(gpu: Gpu, unmet: Unmet) -> Failure | None:
    """Returns why a task cannot use this GPU, or None if it can."""
    if gpu.fault:
        return Failure(
            f"{gpu} has a hardware fault: {gpu.fault}",
            f"Once it is reset or replaced, run `gpuexec gpus clear {gpu.uuid or gpu.label}` or reboot.",
            Cause.GPU_FAULT,
        )
    if gpu.drained:
        return Failure(
            f"{gpu} is drained: {gpu.drained}",
            f"`gpuexec gpus clear {gpu.label}` returns it to use.",
            Cause.GPU_FAULT,
        )
    if gpu.mig_enabled:
        return Failure(
            f"{gpu} is in MIG mode, so it cannot be used whole",
            f"Ask `gpuexec run` for an instance, as in --gpus device={gpu.index}:0, or turn MIG off.",
        )
    if not gpu.fabric_ready:
        return Failure(
            f"{gpu} has not joined its NVLink fabric, so CUDA would fail with error 802",
            "Start the fabric manager: `systemctl start nvidia-fabricmanager`.",
        )
    return unmet(gpu)


def large_enough(memory: int, unmet: Unmet) -> Unmet:
    """Adds the need of a share to a task's requirements."""

    def too_small(gpu: Gpu) -> Failure | None:
        if memory <= gpu.memory:
            return unmet(gpu)
        remedy = "Ask for less, or for whole GPUs with --gpus."
        return Failure(f"the task needs {Size(memory)} of one GPU, and {gpu} has {Size(gpu.memory)}", remedy)

    return too_small


def check_fit(gpus: Iterable[Gpu], unmet: Unmet) -> None:
    for gpu in gpus:
        if failure := objection(gpu, unmet):
            raise failure


def _named(
    ids: Iterable[str], gpus: Sequence[Gpu], leasable: Sequence[Gpu], callers: CallersGpus | None
) -> list[Gpu]:
    found = []
    for name in ids:
        if (gpu := next((gpu for gpu in gpus if gpu.is_called(name)), None)) is None:
            labels = ", ".join(gpu.label for gpu in gpus) or "none"
            raise Invalid(
                f"this host has no GPU {name} that this process may open, only {labels}",
                "`gpuexec gpus` lists their indices and UUIDs.",
            )
        if callers and gpu.uuid not in callers.uuids:
            raise Failure(
                f"{gpu} is not among those that the caller was given by {callers.source}",
                "Ask for a count or for all, which keep to them.",
            )
        if gpu not in leasable:
            raise Failure(f"{gpu} is not in the config's gpu.leasable", "Ask for another GPU, or add it.")
        found.append(gpu)
    return list(dict.fromkeys(found))


def leasable_gpus(
    gpus: Sequence[Gpu], allowed: Literal["all"] | Sequence[str], callers: CallersGpus | None = None
) -> list[Gpu]:
    """Returns the GPUs that the config allows, less any that the caller's own scheduler has not given it."""
    if allowed != "all":
        boards = {gpu.uuid for gpu in gpus if any(map(gpu.is_called, allowed))}
        gpus = [gpu for gpu in gpus if gpu.uuid in boards or gpu.board_uuid in boards]
    return [gpu for uuid in callers.uuids for gpu in gpus if gpu.uuid == uuid] if callers else list(gpus)


def eligible(
    request: GpuRequest,
    gpus: Sequence[Gpu],
    allowed: Literal["all"] | Sequence[str],
    unmet: Unmet,
    callers: CallersGpus | None = None,
    memory: int = 0,
) -> Pool:
    """Returns the GPUs that would do, held or not. Raises if waiting could never help.

    With `memory`, the request is for a share of that size."""
    leasable = leasable_gpus(gpus, allowed, callers)
    unmet = large_enough(memory, unmet)
    if request.ids:
        check_fit(named := _named(request.ids, gpus, leasable, callers), unmet)
        return Pool(named, len(named))
    # A CUDA process sees one MIG instance at most, and a slice is no stand-in for a whole GPU.
    pool = [gpu for gpu in leasable if not gpu.mig and not gpu.mig_enabled]
    if memory or (not pool and request.count in (1, None)):
        pool += [gpu for gpu in leasable if gpu.mig]
    least = request.count or 1
    if len(pool) < least:
        where = "this host has" if allowed == "all" else "the config's gpu.leasable allows"
        remedy = "Ask for fewer; `gpuexec gpus` lists them."
        if callers:
            limit = "" if allowed == "all" else ", within the config's gpu.leasable,"
            where = f"the caller's {callers.source}{limit} allows"
            remedy = "Ask for fewer, or ask the scheduler that set it for more."
        aside = " outside MIG mode" if any(gpu.mig_enabled for gpu in leasable) else ""
        raise Failure(f"the task needs {_plural(least)}, but {where} {len(pool)}{aside}", remedy)
    fit = [gpu for gpu in pool if objection(gpu, unmet) is None]
    if len(fit) < least:
        check_fit(pool, unmet)
    return Pool(fit, request.count or len(fit))


def best_connected(free: Sequence[Gpu], count: int, links: Iterable[Link]) -> list[Gpu]:
    """Returns the `count` GPUs with the best links between them. In a tie, the lowest indices win."""
    scores = {}
    for link in links:
        score = _PCIE_SCORES[link.pcie] + _NVLINK_SCORE * link.nvlinks
        scores[link.first, link.second] = scores[link.second, link.first] = score

    def total(gpus: Sequence[Gpu]) -> int:
        return sum(scores.get((a.uuid, b.uuid), 0) for a, b in combinations(gpus, 2))

    def grown_from(seed: Gpu) -> list[Gpu]:
        chosen = [seed]
        while len(chosen) < count:
            others = (gpu for gpu in free if gpu not in chosen)
            chosen.append(max(others, key=lambda g: sum(scores.get((g.uuid, c.uuid), 0) for c in chosen)))
        return sorted(chosen, key=free.index)

    if not scores:
        return list(free[:count])
    if comb(len(free), count) <= _MAX_SETS_TRIED:
        return list(max(combinations(free, count), key=total))
    return max(map(grown_from, free), key=total)
