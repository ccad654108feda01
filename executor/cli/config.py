"""`gpuexec config`: checks, shows, compares and describes the operator's config."""

import argparse
import json
import os
import typing
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from executor import documents
from executor.cli.main import add_verb
from executor.cli.tables import add_json_flag, print_json, print_table
from executor.config import Config, config_documents, config_files, load_config, load_every_role, state_folder
from executor.config.layers import NOT_BY_ROLE, Layer, Stack
from executor.job.files import read_job
from executor.job.model import Job
from executor.launch import preview
from executor.launch.plugins import load_isolators
from isolators.base import log
from isolators.errors import one_line


def configure(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True)
    check = add_verb(verbs, "check", "exit 0 if the files are valid")
    check.add_argument("files", nargs="*", metavar="FILE", help="each alone; by default the config in force")
    show = add_verb(verbs, "show", "list every value in force, and the file that it came from")
    diff = add_verb(verbs, "diff", "show what a change of config does to a framework's job")
    diff.add_argument("before", metavar="A", help="a file or folder; any --config lies under both A and B")
    diff.add_argument("after", metavar="B", help="the one that is to replace it")
    diff.add_argument("job", metavar="JOB", help="a job file")
    for verb in show, diff:
        verb.add_argument("--role", help="for a task of this Mesos role")
        add_json_flag(verb)
    for verb in (check, add_verb(verbs, "schema", "print a JSON Schema, for editors")):
        verb.add_argument("--job", action="store_true", help="of a job instead")


def _check(args: argparse.Namespace) -> None:
    for paths in [[path] for path in args.files] or [config_files(args.config)]:
        if not paths:
            print("there is no config file, so the defaults apply")
        elif args.job:
            read_job(paths[0])
        else:
            for config in load_every_role(paths).values():
                load_isolators(config.isolators)
        for path in paths:
            print(one_line(f"{path}: valid"))


def _leaves(table: dict[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, *above, key)
        elif (*above, key) != ("roles",):
            yield (*above, key), value


def _dotted(keys: tuple[str, ...]) -> str:
    return ".".join(key if key.replace("_", "").isalnum() else json.dumps(key) for key in keys)


def _show(args: argparse.Namespace) -> None:
    stack = Stack(Config, config_documents(args.config))
    chosen_by = "--config" if args.config else "GPUEXEC_CONFIG" if os.environ.get("GPUEXEC_CONFIG") else None

    def source(layer: Layer | None) -> str:
        return "default" if layer is None else f"{layer.name} ({chosen_by})" if chosen_by else layer.name

    if args.role and stack.layers(args.role) == stack.layers():
        log.warning("the config has no table for the role %s", args.role)
    rows = [
        (_dotted(keys), value, " + ".join(map(source, stack.origins(keys, args.role))))
        for keys, value in _leaves(documents.plain(stack.resolve(args.role)))
    ]
    with_roles = dict.fromkeys(source(layer) for layer in stack.layers() if layer.has(["roles"]))
    rows.append(("roles", stack.roles, " + ".join(with_roles) or "default"))
    is_named = os.environ.get("GPUEXEC_STATE_DIR")
    rows.append(("state folder", state_folder(), "GPUEXEC_STATE_DIR" if is_named else "default"))
    if args.json:
        print_json({key: {"value": value, "source": origin} for key, value, origin in rows})
    else:
        print_table(
            ("KEY", "FROM", "VALUE"), [(key, origin, json.dumps(value)) for key, value, origin in rows]
        )


def _changed_settings(before: Config, after: Config) -> dict[str, dict[str, Any]]:
    old, new = (dict(_leaves(documents.plain(config))) for config in (before, after))
    return {
        _dotted(keys): {"before": old.get(keys), "after": new.get(keys)}
        for keys in old | new
        if (old.get(keys) != new.get(keys)) and {} not in (old.get(keys), new.get(keys))
    }


def _print_changes(removed: list[preview.Fact], added: list[preview.Fact]) -> None:
    kinds = list(dict.fromkeys(kind for kind, _ in (*added, *removed)))
    changes = [("-", *fact) for fact in removed] + [("+", *fact) for fact in added]
    for (sign, kind), group in groupby(sorted(changes, key=lambda c: kinds.index(c[1])), lambda c: c[:2]):
        details = [detail for _, _, detail in group]
        for detail in [" ".join(details)] if kind == "capability" else details:
            print(one_line(f"{sign} {kind:<11}{detail}"))
    if not changes:
        print("the job's mounts, devices, limits and privileges stay the same")


def _diff(args: argparse.Namespace) -> None:
    job = read_job(args.job)
    configs = [
        load_config([*args.config, path or os.devnull], args.role) for path in (args.before, args.after)
    ]
    old, new = (preview.facts(job, config) for config in configs)
    removed, added = [fact for fact in old if fact not in new], [fact for fact in new if fact not in old]
    refusals = [preview.refusal(job, config) for config in configs]
    settings = _changed_settings(*configs)
    if args.json:
        print_json(
            {
                "removed": [{"kind": kind, "detail": detail} for kind, detail in removed],
                "added": [{"kind": kind, "detail": detail} for kind, detail in added],
                "refusal": dict(zip(("before", "after"), refusals, strict=True)),
                "settings": settings,
            }
        )
        return
    _print_changes(removed, added)
    for key, values in settings.items():
        # The lines above and below say what these tables mean for the job.
        if not key.startswith(("filesystem.", "resources.", "security.", "policy.", "isolators.")):
            print(one_line(f"~ setting    {key}: {' -> '.join(map(json.dumps, values.values()))}"))
    for path, refusal in zip((args.before, args.after), refusals, strict=True):
        print(one_line(f"{path} would refuse it: {refusal}" if refusal else f"{path} would accept it"))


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
    schema = _schema_of(Job if args.job else Config)
    if not args.job:
        by_role = {key: value for key, value in schema["properties"].items() if key not in NOT_BY_ROLE}
        schema["properties"]["roles"]["additionalProperties"] = schema | {"properties": by_role}
    print_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema})


def main(args: argparse.Namespace) -> int:
    {"check": _check, "show": _show, "diff": _diff, "schema": _schema}[args.verb](args)
    return 0
