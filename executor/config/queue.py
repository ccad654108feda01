"""The config's table for the scheduler's order and limits."""

from isolators.base.units import Duration
from isolators.contract import Settings


class UserLimits(Settings, frozen=True):
    """A [queue.users.NAME] table. Each key replaces that of [queue] for one user."""

    gpus_per_user: int | None = None
    waiting_per_user: int | None = None

    def __post_init__(self) -> None:
        if min(self.gpus_per_user or 0, self.waiting_per_user or 0) < 0:
            raise ValueError("gpus_per_user and waiting_per_user cannot be negative")


class QueueSettings(UserLimits, frozen=True):
    """The [queue] table. docs/queue.md explains each key."""

    users: dict[str, UserLimits] = {}  # noqa: RUF012
    may_use_high: tuple[str, ...] = ()
    default_deadline: Duration | None = None
    longest_deadline: Duration | None = None
    longest_grace: Duration = Duration(300)
    half_life: Duration = Duration(86400)
    session_timeout: Duration = Duration(60)
    prefetch: int = 4
    roles: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.half_life < 1 or self.session_timeout < 1:
            raise ValueError("half_life and session_timeout must be at least 1s")
        if self.prefetch < 0:
            raise ValueError("prefetch cannot be negative")
        if self.longest_deadline and (self.default_deadline or 0) > self.longest_deadline:
            raise ValueError("default_deadline is longer than longest_deadline")

    def limit_of(self, user: str, key: str) -> int | None:
        """Returns a user's `gpus_per_user` or `waiting_per_user`, or None if there is no limit."""
        own: int | None = getattr(self.users.get(user), key, None)
        return getattr(self, key) if own is None else own
