"""A job's `params`: the sets of values that its instances run with."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

MAX_INSTANCES = 100_000

Params = dict[str, tuple[str, ...]] | tuple[dict[str, str], ...]
"""Either a grid, which gives each name its values, or a list of sets of values."""

PARAM_TEMPLATE = r"\{\{\s*params\.([\w.\[\]-]{1,193})\s*\}\}"
VARIABLE_PREFIX = "GPUEXEC_PARAM_"
_SHELL_KEYWORDS = r"case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while"


def size_of(params: Params) -> int:
    return prod(map(len, params.values())) if isinstance(params, dict) else len(params) or 1


def variable_of(name: str) -> str:
    return VARIABLE_PREFIX + name.upper().replace("-", "_").replace(".", "_")


def is_plain(value: str) -> bool:
    """Whether a shell takes the value as one word of text, with or without quotes."""
    return bool(re.fullmatch(r"[A-Za-z0-9_./:+@%-]+", value)) and not re.fullmatch(_SHELL_KEYWORDS, value)


def check_params(params: Params) -> None:
    names = list(params if isinstance(params, dict) else params[0] if params else ())
    for name in names:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,62}", name):
            raise ValueError(f"{name[:80]!r} cannot name one of `params`; use letters, digits, _, - and .")
    if len(set(map(variable_of, names))) < len(names):
        raise ValueError("two names in `params` differ only in case or punctuation")
    if not isinstance(params, dict) and any(entry.keys() != set(names) for entry in params):
        raise ValueError("each entry of `params` must have the same names")
    if not 1 <= size_of(params) <= MAX_INSTANCES:
        raise ValueError(
            f"`params` must give from 1 to {MAX_INSTANCES} sets of values, not {size_of(params)}"
        )


def values_of(params: Params, instance: int) -> dict[str, str]:
    """Returns the parameter values of one instance.

    In a grid the last name changes fastest. Instances beyond the last set of values start over."""
    if not isinstance(params, dict):
        return params[instance % len(params)] if params else {}
    chosen = {}
    for name, values in reversed(params.items()):
        instance, index = divmod(instance, len(values))
        chosen[name] = values[index]
    return dict(reversed(chosen.items()))


def hardest_values(params: Params) -> dict[str, str]:
    """Returns, for each name, the value that a shell script is most likely to refuse.

    That is the longest value that is not plain, or failing that the longest of all."""
    names = values_of(params, 0)
    grid = params if isinstance(params, dict) else {name: [each[name] for each in params] for name in names}
    return {name: max(grid[name], key=lambda value: (not is_plain(value), len(value))) for name in names}


def grid_of(flags: Sequence[str]) -> dict[str, tuple[str, ...]]:
    r"""Reads --param flags, each `NAME=VALUE,VALUE`. `\,` is a comma, and a repeated name adds values."""
    grid: dict[str, tuple[str, ...]] = {}
    for flag in flags:
        name, _, text = flag.partition("=")
        values = [value.strip().replace(r"\,", ",") for value in re.split(r"(?<!\\),", text)]
        if not all(values):
            raise ValueError(f"--param {flag[:80]!r} lacks a value; write one like lr=0.1,0.01")
        grid[name.strip()] = (*grid.get(name.strip(), ()), *values)
    return grid


def crossed(params: Params, grid: Mapping[str, tuple[str, ...]]) -> Params:
    """Combines each set of `params` with each set of the grid, whose values win where a name is in both."""
    if isinstance(params, dict) or not params:
        return {**(params if isinstance(params, dict) else {}), **grid}
    rest = dict.fromkeys(tuple(pair for pair in entry.items() if pair[0] not in grid) for entry in params)
    if len(rest) * size_of(dict(grid)) > MAX_INSTANCES:
        raise ValueError(f"`params` and --param give more than {MAX_INSTANCES} sets of values")
    return tuple(
        dict((*entry, *zip(grid, values, strict=True)))
        for entry in rest
        for values in product(*grid.values())
    )
