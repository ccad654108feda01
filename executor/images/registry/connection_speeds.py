"""Decides which of a pull's connections is starved, and should be replaced. No I/O."""

from collections import deque
from statistics import median

_REMEMBERED = 16
_STARVED_BELOW = 0.25
_LEAST_PATIENCE = 0.25
# A new connection needs a handshake, and then some round trips to come up to speed.
_LATENCIES_OF_PATIENCE = 10


class ConnectionSpeeds:
    """Remembers how fast a host's connections have lately been.

    Each is judged against the others and not by a fixed rate, so on a slow link none counts as starved."""

    def __init__(self) -> None:
        self._latencies, self._rates = deque[float](maxlen=_REMEMBERED), deque[float](maxlen=_REMEMBERED)

    def note(self, latency: float, size: int, seconds: float) -> None:
        """Records a request that was answered after `latency`, and then brought `size` bytes in `seconds`."""
        self._latencies.append(latency)
        self._rates.append(size / max(seconds, 1e-6))

    def is_starved(self, size: int, seconds: float, replaced: int) -> bool:
        """Says whether a request that has brought `size` bytes in `seconds` is far slower than the others.

        A range gets twice as long for each time that its connection was `replaced`, since it may be the range
        that is slow and not the connection."""
        if not self._rates:
            return False
        latency = median(self._latencies)
        patience = max(_LEAST_PATIENCE, _LATENCIES_OF_PATIENCE * latency) * 2**replaced
        return seconds > patience and size < _STARVED_BELOW * median(self._rates) * (seconds - latency)
