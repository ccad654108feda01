"""Converts plain tables and lists to a typed job or config and back, taking each value as it was meant."""

import re
import types
import typing
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar

import msgspec

from executor.documents.errors import DocumentError

T = TypeVar("T")

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_NAMES = {"str": "text", "array": "list", "object": "table", "int": "whole number", "float": "number"}


def key_paths(kind: Any, prefix: str = "") -> list[str]:
    """Returns the dotted name of every key of the table `kind`, and of the tables inside it."""
    paths = []
    for name, inner in _field_types(kind).items():
        paths.append(prefix + name)
        for option in filter(is_table, (*options_of(inner), *typing.get_args(inner)[:1])):
            paths += key_paths(option, f"{prefix}{name}.")
    return list(dict.fromkeys(paths))


def is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def options_of(kind: Any) -> tuple[Any, ...]:
    """Returns the members of a union type, or any other type alone."""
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
    """Rewrites a loosely written value in the form that `kind` accepts. msgspec then judges the result."""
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


def canonical(document: dict[str, Any], kind: Any, source: str) -> dict[str, Any]:
    """Returns the document with one spelling for each table and list, so that two can be merged."""
    try:
        return _loosen_table(document, kind, "")
    except ValueError as error:
        raise DocumentError(source, str(error)) from error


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
    """Turns a typed value into plain tables and lists, which is the reverse of `convert`."""
    return msgspec.to_builtins(value, enc_hook=_plain_custom)
