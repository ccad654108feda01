"""What no document may do, in any syntax: be too large or too deep, or give a key twice."""

from collections.abc import Iterable
from typing import Any

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000


class OverLimit(ValueError):
    """The document is too large to use, though it may be well formed."""

    @classmethod
    def check(cls, values: int) -> None:
        if values > MAX_VALUES:
            raise cls(f"it has more than the limit of {MAX_VALUES} values")


def check_size(document: Any) -> None:
    """Raises OverLimit for too many values, and RecursionError for too much depth, as the parsers do."""
    level, total = [document], 0
    for _ in range(MAX_DEPTH + 1):
        groups = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)]
        OverLimit.check(total := total + sum(map(len, groups)))
        if not (level := [value for group in groups for value in group]):
            return
    raise RecursionError


def without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table
