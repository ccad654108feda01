"""Fits a task into offered resources. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

Resource = dict[str, Any]
Amounts = Mapping[str, float]

_UNITS = {"gpus": "GPUs", "cpus": "CPUs", "mem": "MiB of memory", "disk": "MiB of disk", "ports": "ports"}
# Mesos keeps three decimal places.
_PLACES = 3


def _size(resource: Resource) -> float:
    ranges = resource.get("ranges", {}).get("range", ())
    return float(
        resource.get("scalar", {}).get("value", 0) + sum(int(r["end"]) - int(r["begin"]) + 1 for r in ranges)
    )


def amount(resources: Iterable[Resource], name: str) -> float:
    return round(sum(_size(resource) for resource in resources if resource["name"] == name), _PLACES)


def fits(resources: Sequence[Resource], needed: Amounts) -> bool:
    return all(amount(resources, name) >= round(value, _PLACES) for name, value in needed.items())


def take(resources: Sequence[Resource], needed: Amounts) -> tuple[list[Resource], list[Resource]]:
    """Returns what is taken and what is left. One need may be met from several reservations."""
    missing, taken, left = dict(needed), [], []
    for resource in resources:
        offered = resource["scalar"]["value"] if "scalar" in resource else 0
        if share := round(min(offered, missing.get(resource["name"], 0)), _PLACES):
            missing[resource["name"]] -= share
            taken.append({**resource, "scalar": {"value": share}})
            resource = {**resource, "scalar": {"value": round(offered - share, _PLACES)}}
        elif count := int(min(_size(resource), missing.get(resource["name"], 0))):
            numbers = (
                n for r in resource["ranges"]["range"] for n in range(int(r["begin"]), int(r["end"]) + 1)
            )
            missing[resource["name"]] -= count
            taken.append(
                {**resource, "ranges": {"range": [{"begin": n, "end": n} for n in islice(numbers, count)]}}
            )
            continue
        left.append(resource)
    return taken, left


def shortfall(candidates: Sequence[Sequence[Resource]], needed: Amounts, noun: str) -> str:
    """Says why none of the candidates fits."""
    if not candidates:
        return f"there is no {noun}"
    for name, value in needed.items():
        if (most := max(amount(resources, name) for resources in candidates)) < value:
            unit = _UNITS[name].removesuffix("s") if value == 1 else _UNITS[name]
            return f"the task needs {value:g} {unit}; the largest {noun} has {most:g}"
    together = ", ".join(f"{value:g} {_UNITS[name]}" for name, value in needed.items() if value)
    return f"the task needs {together}; no one {noun} has them all"
