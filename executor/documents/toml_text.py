"""Parses TOML, and leaves its fractions as text. What would take tomllib too long is refused first."""

import re
import tomllib
from typing import Any

from executor.documents.limits import MAX_DEPTH, OverLimit

# Closing quotes are optional, so a match never fails and nothing is scanned twice.
_STRING_OR_COMMENT = "|".join(
    (
        r'"""(?:[^"\\]+|\\(?s:.)|"(?!""))*"{0,5}',
        r"'''(?:[^']+|'(?!''))*'{0,5}",
        r'"(?:[^"\\\n]+|\\.)*"?',
        r"'[^'\n]*'?",
        r"#.*",
    )
)


def _check_dotted_keys(text: str) -> None:
    """Refuses a document that has too many values, or a key with too many dots.

    Each dot makes a table, and tomllib's time and memory grow with the square of the dots in a key."""
    bare = re.sub(_STRING_OR_COMMENT, "", text)
    OverLimit.check(max(map(bare.count, ".,")))
    if any(word.count(".") > MAX_DEPTH for word in re.split(r"[=,\n]", bare)):
        raise RecursionError


def load(text: str) -> Any:
    _check_dotted_keys(text)
    return tomllib.loads(text, parse_float=lambda number: number.replace("_", ""))
