"""Keeps count of what each user has had of late, for fair share."""

import math
from collections.abc import Mapping

from msgspec import Struct

CHARGE_SECONDS = 300.0
"""A task counts as if it had already run this long when it starts. Users whose shares are close therefore
take turns, even when many GPUs come free at once."""

_NEGLIGIBLE = 1e-6


class Shares(Struct):
    """The GPU-seconds of each user, where older use counts for less."""

    used: dict[str, float] = {}
    held: dict[str, float] = {}
    """The weight of each user's tasks since `at`."""
    at: float = 0.0

    def advance(self, now: float, held: Mapping[str, float], half_life: float) -> None:
        """Adds the use up to `now`, and notes what the users hold from then on."""
        rate = math.log(2) / half_life
        kept = math.exp(-rate * max(now - self.at, 0))
        used = {
            user: self.used.get(user, 0) * kept + self.held.get(user, 0) * (1 - kept) / rate
            for user in (*self.used, *self.held)
        }
        self.used = {user: value for user, value in used.items() if value > _NEGLIGIBLE}
        self.held, self.at = dict(held), now
