"""Counts resources, such as GPUs and memory, by name."""

import math
from collections.abc import Mapping

Amounts = Mapping[str, float]

GPU_MEMORY = "gpumem"
"""Under Mesos, the MiB of a share of one GPU. An agent has as much as its emptiest shared GPU."""

PLACES = 3
"""The decimal places of an amount, which are those that Mesos keeps."""


def _thousandths(value: float) -> int:
    return round(value * 1000)


def capacity(free: Amounts, needed: Amounts) -> int:
    """Returns how many times `needed` fits in `free`."""
    return min(
        _thousandths(free.get(name, 0)) // max(_thousandths(value), 1)
        for name, value in needed.items()
        if value
    )


def plus(first: Amounts, second: Amounts) -> Amounts:
    return {**first, **{name: first.get(name, 0) + value for name, value in second.items()}}


def minus(first: Amounts, second: Amounts) -> Amounts:
    """Subtracts, and gives zero of whatever there is too little of."""
    return {**first, **{name: max(first.get(name, 0) - value, 0) for name, value in second.items()}}


def least(first: Amounts, second: Amounts) -> Amounts:
    return {name: min(value, second.get(name, 0)) for name, value in first.items()}


def most(first: Amounts, second: Amounts) -> Amounts:
    return {**first, **{name: max(value, first.get(name, 0)) for name, value in second.items()}}


def rounded_up(value: float) -> float:
    return math.ceil(round(value * 1000, 6)) / 1000


def rounded_down(value: float) -> float:
    return -rounded_up(-value)
