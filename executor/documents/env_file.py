"""Reads a file of variables, as `docker run --env-file` and dotenv files write them."""

import re

import msgspec

from executor.documents.errors import DocumentError
from executor.documents.limits import MAX_BYTES
from executor.documents.reading import decode_text, read_bytes
from isolators.base import log

_LINE = r"(?:export\s+)?([^\s=]+)(?:\s*=(.*))?"


def _content(path: str) -> bytes:
    if len(data := read_bytes(path)) > MAX_BYTES:
        raise DocumentError(path, "it is larger than the limit of 1 MiB", "Shorten it.")
    return data


def from_json(path: str) -> dict[str, str]:
    """Reads variables from a JSON object, in which a value can hold line ends. No error shows a value."""
    try:
        return msgspec.json.decode(_content(path), type=dict[str, str])
    except (msgspec.DecodeError, UnicodeError):
        raise DocumentError(
            path, "it is not a JSON object of strings", 'Write it as {"NAME": "VALUE"}.'
        ) from None


def entries(path: str) -> list[str]:
    """Returns the file's lines, each NAME=VALUE, or a NAME that takes the caller's value.

    No error or warning shows a value, since it may be a secret."""
    try:
        lines = decode_text(_content(path)).split("\n")
    except UnicodeError:
        raise DocumentError(path, "it is not UTF-8 text", "Save it as UTF-8.") from None
    found = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        if not (match := re.fullmatch(_LINE, line)):
            raise DocumentError(path, f"line {number} is not a variable", "Write it as NAME=VALUE.")
        name, value = match[1], (match[2] or "").strip()
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        elif re.search(r"\s#", value):
            log.warning(
                "%s: as in Docker, the # on line %d is part of the value; quote it to say so", path, number
            )
        found.append(name if match[2] is None else f"{name}={value}")
    return found
