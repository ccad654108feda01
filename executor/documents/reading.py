"""Turns a file's bytes into plain tables and lists, with errors that say where the file is wrong."""

import io
import os
import re
from typing import Any

from executor.documents.errors import DocumentError
from executor.documents.limits import MAX_BYTES, MAX_DEPTH, OverLimit, check_size
from isolators.errors import EXIT_USAGE, Invalid


def decode_text(data: bytes) -> str:
    """Returns the text of a file in any Unicode encoding, with plain line ends."""
    import json

    # Windows doubles the return in a file that is converted twice, and its old editors end one with Ctrl-Z.
    lines = io.BytesIO(data.replace(b"\r\r\n", b"\n"))
    return io.TextIOWrapper(lines, json.detect_encoding(data)).read().rstrip("\x1a")


def _unfenced(text: str) -> str:
    """Drops the fence of a block copied from Markdown, and keeps the lines' numbers."""
    match = re.fullmatch(r"(\s*)```[A-Za-z]*[ \t]*(\n.*\n)```\s*", text, re.DOTALL)
    return match[1] + match[2] if match else text


def _invisible_cause(text: str, syntax: str) -> str:
    """Returns a remedy for a character that only looks like a space, which no parser's message explains."""
    for number, line in enumerate(text.split("\n"), 1):
        if odd := re.search("[\u00a0\u2000-\u200b\u202f\u3000]", line):
            return f"Line {number} has the invisible character U+{ord(odd[0]):04X}; use a plain space."
        if syntax == "yaml" and line.lstrip(" ").startswith("\t"):
            return f"Line {number} is indented with a tab; use spaces."
    return ""


def _parse(text: str, syntax: str) -> Any:
    # Each parser keeps fractions as text until their type is known, or CUDA 12.10 would become 12.1.
    if syntax == "json":
        from executor.documents.json_text import load
    elif syntax == "toml":
        from executor.documents.toml_text import load
    else:
        from executor.documents.yaml_text import load
    return load(text)


def parse(data: bytes, syntax: str, source: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise DocumentError(source, f"it is larger than the limit of {MAX_BYTES >> 20} MiB", "Shorten it.")
    try:
        text = _unfenced(decode_text(data))
        document = _parse(text, syntax) if text.strip() else None
        check_size(document)
    except UnicodeError as error:
        raise DocumentError(source, f"it is not UTF-8 text ({error})", "Save it as UTF-8.") from error
    except RecursionError as error:
        raise DocumentError(source, f"it nests deeper than {MAX_DEPTH} levels", "Flatten it.") from error
    except OverLimit as error:
        raise DocumentError(source, str(error), "Shorten it.") from error
    except ValueError as error:
        remedy = f"Correct it. {_invisible_cause(text, syntax)}".strip()
        raise DocumentError(source, f"it is not valid {syntax.upper()}: {error}", remedy) from error
    if not isinstance(document, dict | None):
        raise DocumentError(source, "it must be a table of keys and values")
    return document or {}


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}"
        raise Invalid(problem, "Check the path and its mode.", EXIT_USAGE) from error


def syntax_of(path: str) -> str | None:
    return {".toml": "toml", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}.get(
        os.path.splitext(path)[1].lower()
    )


def read(path: str) -> dict[str, Any]:
    if (syntax := syntax_of(path)) is None:
        raise DocumentError(path, "its format is unknown", "End its name in .toml, .yaml or .json.")
    return parse(read_bytes(path), syntax, path)
