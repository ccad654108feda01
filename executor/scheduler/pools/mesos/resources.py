"""Counts and divides offered resources. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Any

from executor.mesos.gpu_shares import gpu_of
from executor.scheduler.policy.amounts import GPU_MEMORY, PLACES, Amounts

Resource = dict[str, Any]

# A resource with one of these fields is no plain share of the agent: it is a volume, a whole disk, or
# revocable.
_SPECIAL = frozenset(("disk", "revocable", "shared", "provider_id"))


def _ranges(resource: Resource) -> list[tuple[int, int]]:
    return [(int(span["begin"]), int(span["end"])) for span in resource.get("ranges", {}).get("range", ())]


def _with_ranges(resource: Resource, spans: Iterable[tuple[int, int]]) -> Resource:
    return {**resource, "ranges": {"range": [{"begin": begin, "end": end} for begin, end in spans]}}


def _size(resource: Resource) -> float:
    if "scalar" in resource:
        return float(resource["scalar"]["value"])
    return sum(end - begin + 1 for begin, end in _ranges(resource))


def _is_unreserved(resource: Resource) -> bool:
    return not resource.get("reservations") and resource.get("role", "*") == "*"


def port_numbers(resources: Iterable[Resource]) -> list[int]:
    spans = (span for resource in resources if resource["name"] == "ports" for span in _ranges(resource))
    return [number for begin, end in spans for number in range(begin, end + 1)]


def _is_open_to(role: str, resource: Resource) -> bool:
    """A role may use what is reserved for it, or for a role above it."""
    reserved = (resource.get("reservations") or [resource])[-1].get("role", "*")
    return reserved in ("*", role) or role.startswith(f"{reserved}/")


def with_largest_share(amounts: Amounts) -> Amounts:
    """Adds the largest share of a GPU that these resources hold, if they have any."""
    shares = [size for name, size in amounts.items() if gpu_of(name) is not None]
    return {**amounts, GPU_MEMORY: max(shares)} if shares else amounts


def open_to(role: str, resources: Iterable[Resource]) -> Amounts:
    """Counts those of an agent's resources that could be offered to the role."""
    return OfferedResources(each for each in resources if _is_open_to(role, each)).by_name


class OfferedResources:
    """What one agent has offered. Reservations are spent first, which leaves the rest to other roles."""

    def __init__(self, resources: Iterable[Resource]) -> None:
        self._by_name: dict[str, list[Resource]] = {}
        for resource in sorted((r for r in resources if _SPECIAL.isdisjoint(r)), key=_is_unreserved):
            self._by_name.setdefault(resource["name"], []).append(resource)

    @property
    def free(self) -> Amounts:
        return with_largest_share(self.by_name)

    @property
    def by_name(self) -> Amounts:
        return {name: round(sum(map(_size, parts)), PLACES) for name, parts in self._by_name.items()}

    def _fullest_gpu_with(self, mebibytes: float) -> str:
        shared = ((size, name) for name, size in self.by_name.items() if gpu_of(name) is not None)
        return min(each for each in shared if each[0] >= mebibytes)[1]

    def take(self, needed: Amounts) -> list[Resource]:
        """Removes `needed` from the pool, and returns it as Mesos resources.

        The caller must have checked that it fits. One need may be met from several reservations."""
        taken = []
        for name, value in needed.items():
            missing = round(value, PLACES)
            name = self._fullest_gpu_with(missing) if name == GPU_MEMORY else name
            while missing > 0:
                parts = self._by_name[name]
                if share := min(missing, _size(parts[0])):
                    part, parts[0] = _split(parts[0], share)
                    taken.append(part)
                    missing = round(missing - share, PLACES)
                else:
                    del parts[0]
        return taken


def _split(resource: Resource, share: float) -> Sequence[Resource]:
    if "scalar" in resource:
        rest = round(_size(resource) - share, PLACES)
        return {**resource, "scalar": {"value": share}}, {**resource, "scalar": {"value": rest}}
    first, others, count = [], [], int(share)
    for begin, end in _ranges(resource):
        cut = min(begin + count, end + 1)
        count -= cut - begin
        if cut > begin:
            first.append((begin, cut - 1))
        if cut <= end:
            others.append((cut, end))
    return _with_ranges(resource, first), _with_ranges(resource, others)
