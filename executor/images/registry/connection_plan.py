"""Decides how a pull uses its connections: which layer gets how many, and which one is starved. No I/O."""

from collections import deque
from collections.abc import Sequence
from statistics import median

_REMEMBERED = 16
_STARVED_BELOW = 0.25
_LEAST_PATIENCE = 0.25
# A new connection needs a handshake, and then some round trips to come up to speed.
_LATENCIES_OF_PATIENCE = 10


def shares(sizes: Sequence[int], held: Sequence[int], spare: int) -> list[int]:
    """Adds the spare connections to those that the layers hold, each where it shortens the longest download.

    A size of zero is a layer that can use only one. None is ever taken away."""
    given = list(held)
    for _ in range(spare if any(sizes) else 0):
        given[max(range(len(given)), key=lambda index: sizes[index] / given[index])] += 1
    return given


class Pace:
    """How fast a host's connections have lately been.

    Each is judged against the others and not by a fixed rate, so on a slow link none counts as starved."""

    def __init__(self) -> None:
        self._latencies, self._rates = deque[float](maxlen=_REMEMBERED), deque[float](maxlen=_REMEMBERED)

    def note(self, latency: float, size: int, seconds: float) -> None:
        """A request was answered after `latency`, and its body then brought `size` bytes in `seconds`."""
        self._latencies.append(latency)
        self._rates.append(size / max(seconds, 1e-6))

    def is_starved(self, size: int, seconds: float, replaced: int) -> bool:
        """For a request that has brought `size` bytes since it was sent, `seconds` ago. A range that was
        `replaced` before gets longer, since it may be the range that is slow and not the connection."""
        if not self._rates:
            return False
        latency = median(self._latencies)
        patience = max(_LEAST_PATIENCE, _LATENCIES_OF_PATIENCE * latency) * 2**replaced
        return seconds > patience and size < _STARVED_BELOW * median(self._rates) * (seconds - latency)
