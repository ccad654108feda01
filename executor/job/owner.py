"""Records whom a task belongs to."""

import re
from collections.abc import Mapping

from msgspec import Struct

from executor.job.masking import masked

LONGEST = 256
_MOST_LABELS = 32
# A framework may keep a credential in a label, and the ledger is kept for long and shown to many.
_SOUNDS_SECRET = "secret|passw|token|credential|auth(?!or)|key$|cert"


def labels_to_keep(labels: Mapping[str, str], secrets: Mapping[str, str]) -> dict[str, str]:
    """Returns the first labels, cut short and with anything secret masked. `secrets` are the job's."""
    values = [source.partition(":")[2] for source in secrets.values()]
    return {
        key[:LONGEST]: "***"
        if re.search(_SOUNDS_SECRET, key.lower())
        else masked(value, values, slice(LONGEST))
        for key, value in list(labels.items())[:_MOST_LABELS]
    }


class Owner(Struct, frozen=True):
    """Whom a task belongs to. The ledger records this, and no decision depends on it."""

    user: str | None = None
    role: str | None = None
    framework: str | None = None
    labels: dict[str, str] = {}

    @classmethod
    def of_another_engine(cls) -> "Owner":
        return cls(framework="another engine")
