"""Hides a job's secrets in what its task has said, before gpuexec repeats that in a status or a log."""

from collections.abc import Iterable
from itertools import groupby

# Masking shorter pieces would garble every message, and so show which letters the secret has.
_PIECE = 4


def masked(text: str, secrets: Iterable[str], shown: slice = slice(None)) -> str:
    """Returns `text[shown]`, with `***` for each run of four characters or more that occurs in a secret.

    White space is ignored, since programs wrap and indent what they print. The text is cut here and not by
    the caller, because a cut can leave a piece of a secret that is too short to recognise."""
    if not (wanted := "\n".join("".join(secret.split()) for secret in secrets)):
        return text[shown]
    places = [place for place, character in enumerate(text) if not character.isspace()]
    solid, hidden = "".join(text[place] for place in places), set[int]()
    for first in range(len(solid) - _PIECE + 1):
        if solid[first : first + _PIECE] in wanted:
            hidden.update(range(places[first], places[first + _PIECE - 1] + 1))
    runs = groupby(range(len(text))[shown], hidden.__contains__)
    return "".join("***" if is_hidden else "".join(text[place] for place in run) for is_hidden, run in runs)
