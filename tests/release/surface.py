"""Describes gpuexec from outside, as sets of plain lines, so that "nothing was taken away" is a subset."""

import argparse
import importlib
import inspect
import re


def flags(help_text):
    """Each flag that a help text shows, with an = if it takes a value."""
    entries = re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE)
    # gpuexec-runtime has only a line of usage.
    entries += re.findall(r"\[(--gpuexec-\S+ \w+)\]", help_text)
    found = set()
    for entry in entries:
        words = entry.replace(",", " ").split()
        suffix = "" if words[-1].startswith("-") else "="
        found |= {word + suffix for word in words if word.startswith("-")}
    return found


def commands(parser, name):
    """Maps a command, and each verb below it, to its flags as `flags` writes them. Hidden flags count too."""
    found = {name: []}
    for action in parser._actions:
        found[name] += (flag if action.nargs == 0 else f"{flag}=" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for verb, inner in action.choices.items():
                found |= commands(inner, f"{name} {verb}")
    return found


def calls(name):
    """How Python code may use `MODULE:ATTRIBUTE`: each parameter's position and name, and which are needed."""
    module, _, path = name.partition(":")
    value = importlib.import_module(module)
    for step in path.split("."):
        value = getattr(value, step)
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return set()
    found, needed = set(), []
    for position, each in enumerate(inspect.signature(value).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found.add(each.kind.description)
            continue
        found.add(f"{each.name}=" if each.kind == each.KEYWORD_ONLY else f"{position}: {each.name}")
        if each.default is each.empty:
            needed.append(each.name)
    return found | {f"needs ({', '.join(needed)})"}


def metrics(text):
    """Each metric in Prometheus's text format, with its type and each of its labels."""
    found = set(re.findall(r"^# TYPE (.+)", text, re.MULTILINE))
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", text, re.MULTILINE):
        found |= {name, *(f"{name}{{{label}}}" for label in re.findall(r'(\w+)="[^"]*"', labels))}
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
