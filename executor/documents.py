"""Reads jobs and configs from TOML, YAML or JSON, as people really write and save them."""

import codecs
import os
import re
import types
import typing
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar

import msgspec

from isolators.errors import EXIT_USAGE, Invalid, brief, describe_os_error

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

T = TypeVar("T")

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_NAMES = {"str": "text", "array": "list", "object": "table", "int": "whole number", "float": "number"}
_REMEDY = "docs/reference.md lists the keys."


class DocumentError(Invalid):
    def __init__(self, source: str, problem: str, remedy: str = _REMEDY) -> None:
        super().__init__(f"{source}: {brief(problem)}", remedy, EXIT_USAGE)


class OverLimit(ValueError):
    """The document may be well formed."""

    @classmethod
    def check(cls, values: int) -> None:
        if values > MAX_VALUES:
            raise cls(f"it has more than the limit of {MAX_VALUES} values")


def decode_text(data: bytes) -> str:
    for mark, encoding in (
        (codecs.BOM_UTF32_LE, "utf-32"),
        (codecs.BOM_UTF16_LE, "utf-16"),
        (codecs.BOM_UTF16_BE, "utf-16"),
        (b"", "utf-8-sig"),
    ):
        if data.startswith(mark):
            text = data.decode(encoding)
            break
    # Without the look behind, a long run of returns would be scanned again from each of them.
    text = re.sub(r"(?<!\r)\r+\n", "\n", text).replace("\r", "\n")
    # Old Windows editors end a file with Ctrl-Z.
    return text.rstrip("\x1a")


def without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table


def _unfenced(text: str) -> str:
    """Drops the fence of a block copied from Markdown, and keeps the lines' numbers."""
    match = re.fullmatch(r"(\s*)```[A-Za-z]*[ \t]*(\n.*\n)```\s*", text, re.DOTALL)
    return match[1] + match[2] if match else text


def _strict_json(text: str) -> str:
    """Blanks comments and trailing commas, which editors allow. Every other character keeps its place."""
    for extra in (r"//.*|/\*(?s:.*?)(?:\*/|(?P<open>\Z))", r",(?=\s*[\]}])"):
        text = re.sub(
            rf'(?P<string>"(?:[^"\\]+|\\.)*"?)|{extra}',
            lambda match: match[0] if match.lastgroup else re.sub(".", " ", match[0]),
            text,
        )
    return text


def _invisible_cause(text: str, syntax: str) -> str:
    """A remedy for what looks like a space, which the parsers' messages do not explain."""
    for number, line in enumerate(text.split("\n"), 1):
        if odd := re.search("[\u00a0\u2000-\u200b\u202f\u3000]", line):
            return f"Line {number} has the invisible character U+{ord(odd[0]):04X}; use a plain space."
        if syntax == "yaml" and line.lstrip(" ").startswith("\t"):
            return f"Line {number} is indented with a tab; use spaces."
    return ""


def _parse(text: str, syntax: str) -> Any:
    # Fractions stay text until their type is known, or CUDA 12.10 would become 12.1.
    if syntax == "json":
        import json

        decoder = json.JSONDecoder(parse_float=str, parse_constant=str, object_pairs_hook=without_duplicates)
        with suppress(json.JSONDecodeError):
            return decoder.decode(text)
        return decoder.decode(_strict_json(text))
    if syntax == "toml":
        from executor import toml_text

        return toml_text.load(text)
    from executor import yaml_text

    return yaml_text.load(text)


def _check_size(document: Any) -> None:
    level, total = [document], 0
    for _ in range(MAX_DEPTH + 1):
        groups = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)]
        OverLimit.check(total := total + sum(map(len, groups)))
        if not (level := [value for group in groups for value in group]):
            return
    raise RecursionError


def parse(data: bytes, syntax: str, source: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise DocumentError(source, f"it is larger than the limit of {MAX_BYTES >> 20} MiB", "Shorten it.")
    try:
        text = _unfenced(decode_text(data))
        document = _parse(text, syntax) if text.strip() else None
        _check_size(document)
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
        raise Invalid(f"cannot read {describe_os_error(error)}", "Check the path.", EXIT_USAGE) from error


def syntax_of(path: str) -> str | None:
    return {".toml": "toml", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}.get(
        os.path.splitext(path)[1].lower()
    )


def read(path: str) -> dict[str, Any]:
    if (syntax := syntax_of(path)) is None:
        raise DocumentError(path, "its format is unknown", "End its name in .toml, .yaml or .json.")
    return parse(read_bytes(path), syntax, path)


def key_paths(kind: Any, prefix: str = "") -> list[str]:
    paths = []
    for name, inner in _field_types(kind).items():
        paths.append(prefix + name)
        for option in filter(is_table, (*options_of(inner), *typing.get_args(inner)[:1])):
            paths += key_paths(option, f"{prefix}{name}.")
    return list(dict.fromkeys(paths))


def is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def options_of(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)


def _unknown_key(key: str, kind: Any, where: str) -> ValueError:
    from difflib import get_close_matches

    paths = key_paths(kind)
    same_name = [path for path in paths if path.rpartition(".")[2] == key.lower()]
    nearest = same_name or get_close_matches(key[:80].lower(), paths, 1, 0.5)
    hint = f" (did you mean `{where}{nearest[0]}`?)" if nearest else ""
    return ValueError(f"`{where}{key[:80]}` is not a known key{hint}")


# Looking into a type takes far longer than checking a value, and a list repeats its type.
@cache
def _field_types(kind: Any) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}


@cache
def _shape(kind: Any) -> tuple[tuple[Any, ...], dict[Any, tuple[Any, ...]]]:
    options = options_of(kind)
    return options, {typing.get_origin(option): typing.get_args(option) for option in options}


def _loosen_table(table: dict[Any, Any], kind: Any, where: str) -> dict[str, Any]:
    fields = _field_types(kind)
    for key in table:
        if key not in fields and kind.__struct_config__.forbid_unknown_fields:
            raise _unknown_key(str(key), kind, where)
    return {
        k: _loosen(v, fields[k], f"{where}{k}.") for k, v in table.items() if v is not None and k in fields
    }


def _loosen(value: Any, kind: Any, where: str) -> Any:
    """Turns what was meant into what `kind` accepts. msgspec then judges the result."""
    value = list(value) if isinstance(value, tuple) else value
    options, by_origin = _shape(kind)
    is_pairs = isinstance(value, list) and all(isinstance(item, str) and "=" in item for item in value)
    if dict in by_origin and is_pairs:
        value = dict(item.split("=", 1) for item in value)
    if isinstance(value, dict):
        if dict in by_origin:
            inner = by_origin[dict][1]
            return {
                str(key): _loosen(
                    "" if item is None and inner is str else item, inner, f"{where}{str(key)[:80]}."
                )
                for key, item in value.items()
            }
        if tuple in by_origin and is_table(by_origin[tuple][0]):
            return _loosen([value], kind, where)
        return next((_loosen_table(value, option, where) for option in filter(is_table, options)), value)
    if isinstance(value, list):
        inner = by_origin.get(tuple, [Any])[0]
        # One list where a list of them is wanted, as in order = ["a", "b"], is that one list.
        if (
            typing.get_origin(inner) is tuple
            and value
            and not any(isinstance(item, list | tuple) for item in value)
        ):
            value = [value]
        return [_loosen(item, inner, f"{where[:-1]}[{index}].") for index, item in enumerate(value)]
    if value is None:
        return value
    for word in by_origin.get(Literal, ()):
        if str(word).lower() == str(value).strip().lower():
            return word
    if str in options:
        return str(value).lower() if isinstance(value, bool) else str(value)
    if float in options and isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    if bool in options:
        return _WORDS.get(str(value).lower(), value)
    if tuple in by_origin and int not in options:
        return _loosen([value], kind, where)
    return value


def _parse_custom(kind: Any, value: Any) -> Any:
    return kind.parse(value)


def _reworded(error: msgspec.ValidationError) -> str:
    problem, _, where = str(error).partition(" - at `$")
    if problem.startswith("Expected"):
        problem = re.sub(r"\b(str|array|object|int|float)\b", lambda word: _TYPE_NAMES[word[0]], problem)
        problem = problem.replace(" | null", "").replace(" | ", " or ").replace("`", "")
    problem = problem.replace("Invalid enum value", "it cannot be").replace("Object missing", "it lacks the")
    return (f"`{where.removeprefix('.')}: " if where else "") + problem[0].lower() + problem[1:]


def convert(document: dict[str, Any], kind: type[T], source: str) -> T:
    try:
        return msgspec.convert(_loosen(document, kind, ""), kind, strict=False, dec_hook=_parse_custom)
    except msgspec.ValidationError as error:
        raise DocumentError(source, _reworded(error)) from error
    except ValueError as error:
        raise DocumentError(source, str(error)) from error


def _plain_custom(value: Any) -> Any:
    return int(value) if isinstance(value, int) else float(value) if isinstance(value, float) else str(value)


def plain(value: Any) -> Any:
    """The reverse of `convert`."""
    return msgspec.to_builtins(value, enc_hook=_plain_custom)
