"""`gpuexec config`: checks, shows and describes the operator's config."""

import argparse
import json
import os
import typing
from collections.abc import Iterator
from typing import Any

import msgspec

from executor import documents
from executor.cli.main import add_verb
from executor.cli.tables import add_json_flag, print_json, print_table
from executor.config import Config, config_document, config_path, load_config, state_folder
from executor.job.model import Job
from executor.launch.plugins import load_isolators
from isolators.errors import one_line


def configure(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True)
    check = add_verb(verbs, "check", "exit 0 if the files are valid")
    check.add_argument("files", nargs="*", metavar="FILE", help="by default the config in force")
    add_json_flag(add_verb(verbs, "show", "list every value in force, and where it came from"))
    for verb in (check, add_verb(verbs, "schema", "print a JSON Schema, for editors")):
        verb.add_argument("--job", action="store_true", help="of a job instead")


def _check(args: argparse.Namespace) -> None:
    for path in args.files or [config_path(args.config)]:
        if args.job and path:
            documents.convert(documents.read(path), Job, path)
        else:
            load_isolators(load_config(path).isolators)
        print(one_line(f"{path}: valid") if path else "there is no config file, so the defaults apply")


def _values(table: dict[str, Any], written: Any, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    for key, value in table.items():
        theirs = written.get(key) if isinstance(written, dict) else written
        name = prefix + (key if key.replace("_", "").isalnum() else json.dumps(key))
        if isinstance(value, dict) and value:
            yield from _values(value, theirs, f"{name}.")
        else:
            yield name, value, theirs is not None


def _show(args: argparse.Namespace) -> None:
    path = config_path(args.config)
    chosen_by = "--config" if args.config else "GPUEXEC_CONFIG" if os.environ.get("GPUEXEC_CONFIG") else None
    source = f"{path} ({chosen_by})" if chosen_by else path
    values = _values(documents.plain(load_config(args.config)), config_document(path) if path else {})
    rows = [(key, value, source if is_written else "default") for key, value, is_written in values]
    rows.append(
        (
            "state folder",
            state_folder(),
            "GPUEXEC_STATE_DIR" if os.environ.get("GPUEXEC_STATE_DIR") else "default",
        )
    )
    if args.json:
        print_json({key: {"value": value, "source": origin} for key, value, origin in rows})
    else:
        print_table(
            ("KEY", "FROM", "VALUE"), [(key, origin, json.dumps(value)) for key, value, origin in rows]
        )


def _schema_of(kind: Any) -> dict[str, Any]:
    """msgspec's own cannot describe a default such as a Size."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if len(options := documents.options_of(kind)) > 1:
        return {"anyOf": list(map(_schema_of, options))}
    if documents.is_table(kind):
        fields = msgspec.structs.fields(kind)
        properties = {field.encode_name: _schema_of(field.type) for field in fields}
        required = [field.encode_name for field in fields if field.required]
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
    if origin is tuple:
        return {"type": "array", "items": _schema_of(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema_of(arguments[1])}
    if hasattr(kind, "parse"):
        return {"title": kind.__name__, "type": ["string", "number"]}
    return msgspec.json.schema(kind)


def _schema(args: argparse.Namespace) -> None:
    print_json(
        {"$schema": "https://json-schema.org/draft/2020-12/schema", **_schema_of(Job if args.job else Config)}
    )


def main(args: argparse.Namespace) -> int:
    {"check": _check, "show": _show, "schema": _schema}[args.verb](args)
    return 0
