"""Reads jobs and configs from TOML, YAML or JSON, as people really write and save them.

`read` and `parse` give plain tables and lists, and `convert` turns those into a typed value.
"""

from executor.documents.errors import DocumentError
from executor.documents.limits import MAX_BYTES, MAX_DEPTH, MAX_VALUES, OverLimit, without_duplicates
from executor.documents.reading import decode_text, parse, read, read_bytes, syntax_of
from executor.documents.typed import canonical, convert, is_table, key_paths, options_of, plain

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "MAX_VALUES",
    "DocumentError",
    "OverLimit",
    "canonical",
    "convert",
    "decode_text",
    "is_table",
    "key_paths",
    "options_of",
    "parse",
    "plain",
    "read",
    "read_bytes",
    "syntax_of",
    "without_duplicates",
]
