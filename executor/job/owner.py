"""Whose a task is."""

from msgspec import Struct


class Owner(Struct, frozen=True):
    """It is for the ledger, and decides nothing."""

    user: str | None = None
    role: str | None = None
    framework: str | None = None
    labels: dict[str, str] = {}

    @classmethod
    def of_another_engine(cls) -> "Owner":
        return cls(framework="another engine")
