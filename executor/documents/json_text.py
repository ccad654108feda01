"""Parses JSON, and leaves its fractions as text. What JSON refuses, such as a comment, is tried as JSON5."""

import json
import re
from contextlib import suppress
from typing import Any

from executor.documents.limits import OverLimit, without_duplicates

_HOOKS: dict[str, Any] = {"parse_float": str, "parse_constant": str, "object_pairs_hook": without_duplicates}
# The closing quote is optional, so a match never fails and nothing is scanned twice.
_STRING = r'"(?:[^"\\\n]+|\\.)*"?'


def _load_json5(text: str) -> Any:
    import json5

    # json5 reads only about ten thousand values a second, so a document with too many is refused first.
    OverLimit.check(re.sub(_STRING, "", text).count(","))
    document, problem, position = json5.parse(text, **_HOOKS)
    if problem and (unexpected := re.search("Unexpected .*(?= at column)", problem, re.DOTALL)):
        raise json.JSONDecodeError(unexpected[0], text, position)
    if problem:
        raise ValueError(problem)
    # json5 leaves the two halves of an escaped surrogate pair apart, and `json` joins them.
    return json.loads(json.dumps(document))


def load(text: str) -> Any:
    with suppress(json.JSONDecodeError):
        return json.JSONDecoder(**_HOOKS).decode(text)
    return _load_json5(text)
