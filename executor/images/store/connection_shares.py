"""Decides how many of a pull's connections each layer gets. No I/O."""

from collections.abc import Sequence


def shares(sizes: Sequence[int], held: Sequence[int], spare: int) -> list[int]:
    """Adds the spare connections to those that the layers hold, each where it shortens the longest download.

    A size of zero stands for a layer that can use only one connection. No layer ever loses a connection."""
    given = list(held)
    for _ in range(spare if any(sizes) else 0):
        given[max(range(len(given)), key=lambda index: sizes[index] / given[index])] += 1
    return given
