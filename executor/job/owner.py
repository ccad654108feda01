"""Records whom a task belongs to."""

from msgspec import Struct


class Owner(Struct, frozen=True):
    """Whom a task belongs to. The ledger records this, and no decision depends on it."""

    user: str | None = None
    role: str | None = None
    framework: str | None = None
    labels: dict[str, str] = {}

    @classmethod
    def of_another_engine(cls) -> "Owner":
        return cls(framework="another engine")
