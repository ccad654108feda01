"""`gpuexec config`: checks, shows, compares and describes the operator's config."""

import argparse
import json
import os
from itertools import groupby

from executor.cli.main import add_verb
from executor.cli.printing.tables import add_json_flag, print_json, print_table
from executor.config import config_files, load_config
from executor.config.listing import settings_in_force
from executor.config.schema import config_schema, job_schema
from executor.job.job_file import read_job
from executor.launch import preview
from executor.launch.plugins import check_config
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
            check_config(paths)
        for path in paths:
            print(one_line(f"{path}: valid"))


def _show(args: argparse.Namespace) -> None:
    settings = settings_in_force(args.config, args.role)
    if args.json:
        print_json({key: {"value": value, "source": source} for key, value, source in settings})
    else:
        rows = [(key, source, json.dumps(value)) for key, value, source in settings]
        print_table(("KEY", "FROM", "VALUE"), rows)


def _print_changes(removed: list[preview.Fact], added: list[preview.Fact]) -> None:
    kinds = list(dict.fromkeys(kind for kind, _ in (*added, *removed)))
    changes = [("-", *fact) for fact in removed] + [("+", *fact) for fact in added]
    for (sign, kind), group in groupby(sorted(changes, key=lambda c: kinds.index(c[1])), lambda c: c[:2]):
        details = [detail for _, _, detail in group]
        for detail in [" ".join(details)] if kind == "capability" else details:
            print(one_line(f"{sign} {kind:<11}{detail}"))
    if not changes:
        print("the job's mounts, devices, limits and privileges stay the same")


def _before_and_after(pair: tuple[object, object]) -> dict[str, object]:
    return {"before": pair[0], "after": pair[1]}


def _diff(args: argparse.Namespace) -> None:
    job, paths = read_job(args.job), (args.before, args.after)
    before, after = (load_config([*args.config, path or os.devnull], args.role) for path in paths)
    change = preview.compare(job, before, after)
    if args.json:
        print_json(
            {
                "removed": [{"kind": kind, "detail": detail} for kind, detail in change.removed],
                "added": [{"kind": kind, "detail": detail} for kind, detail in change.added],
                "refusal": _before_and_after(change.refusals),
                "settings": {key: _before_and_after(values) for key, values in change.settings.items()},
            }
        )
        return
    _print_changes(change.removed, change.added)
    for key, values in change.other_settings.items():
        print(one_line(f"~ setting    {key}: {' -> '.join(map(json.dumps, values))}"))
    for path, refusal in zip(paths, change.refusals, strict=True):
        print(one_line(f"{path} would refuse it: {refusal}" if refusal else f"{path} would accept it"))


def _schema(args: argparse.Namespace) -> None:
    print_json(job_schema() if args.job else config_schema())


def main(args: argparse.Namespace) -> int:
    {"check": _check, "show": _show, "diff": _diff, "schema": _schema}[args.verb](args)
    return 0
