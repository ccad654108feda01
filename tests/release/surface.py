"""Describes gpuexec from outside, as sets of plain lines, so that "nothing was taken away" is a subset."""

import json
import re
from pathlib import Path

HERE = Path(__file__).parent
RELEASE = "1c992cc"


def released(part):
    return json.loads((HERE / "interface.json").read_text())[part]


def flags(help_text):
    """Each flag, with an = if it takes a value."""
    entries = re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE)
    # gpuexec-runtime has only a line of usage.
    entries += re.findall(r"\[(--gpuexec-\S+ \w+)\]", help_text)
    found = set()
    for entry in entries:
        words = entry.replace(",", " ").split()
        takes_value = not words[-1].startswith("-")
        found |= {word + "=" * takes_value for word in words if word.startswith("-")}
    return found


def keys(schema, path=""):
    """Each key of a JSON Schema, and each word that it may be set to."""
    found = {f"{path} = {word}" for word in schema.get("enum", ())}
    for name, inner in schema.get("properties", {}).items():
        found |= {key := f"{path}.{name}".lstrip("."), *keys(inner, key)}
    for inner in schema.get("anyOf", ()):
        found |= keys(inner, path)
    for part, step in ("items", "[]"), ("additionalProperties", ".*"):
        if isinstance(schema.get(part), dict):
            found |= keys(schema[part], path + step)
    return found


def fields(value, path=""):
    """Each field of a JSON answer, and its type where it has a value."""
    kinds = {dict: "object", list: "array", bool: "boolean", str: "string", int: "number", float: "number"}
    found = {path} | ({f"{path}: {kinds[type(value)]}"} if value is not None else set())
    if isinstance(value, dict):
        found.update(*(fields(inner, f"{path}.{name}") for name, inner in value.items()))
    if isinstance(value, list):
        found.update(*(fields(inner, f"{path}[]") for inner in value))
    return found - {""}


def cut_to(value, model):
    """`value` less the fields that `model` does not have."""
    if isinstance(value, dict) and isinstance(model, dict):
        return {name: cut_to(value[name], model[name]) for name in model if name in value}
    if isinstance(value, list) and isinstance(model, list) and len(value) == len(model):
        return list(map(cut_to, value, model))
    return value
