"""`gpuexec usage`: reports the GPU-hours that were held and used."""

import argparse
import math
import os
import sys
import time
from typing import Any

from executor import cleanup
from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.cli.printing.tables import print_json, print_table
from executor.config import state_folder
from executor.observer import usage
from executor.state.ledger import Ledger
from isolators.errors import step


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", metavar="WHEN", help="a duration such as 7d, or a date; by default all of the ledger")
    add("--until", metavar="WHEN", help="by default now")
    add("--by", default="user", metavar="KEY", help="user, name, role, framework, image or label:KEY")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    add_scheduler_flag(parser)


def _hours(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 or not value else f"{value:.4f}"


def _row(name: str | None, hours: dict[str, Any]) -> tuple[object, ...]:
    used, measured = hours["gpu_hours_used"], hours["gpu_hours_measured"]
    use = (_hours(used), f"{used / measured:.0%}") if measured else (None, None)
    return name, hours["tasks"], _hours(hours["gpu_hours_held"]), *use, _hours(hours["cpu_hours"])


def main(args: argparse.Namespace) -> int:
    now, ledger = time.time(), Ledger(state_dir := state_folder())
    report = usage.Report(
        args.by,
        -math.inf if args.since is None else usage.moment(args.since, now),
        math.inf if args.until is None else usage.moment(args.until, now),
    )
    if os.geteuid() != 0:
        print("gpuexec: these are your own tasks; only root sees everyone's", file=sys.stderr)
    with step("read the ledger"):
        cleanup.recover(state_dir)
        for entry in usage.from_everywhere(ledger, state_dir, report.since, where_from(args)):
            report.add(entry)
    usage.warn_of_damage(ledger)
    if args.json:
        print_json(report.rows())
    elif args.csv:
        sys.stdout.write(usage.as_csv(args.by, report.rows()))
    else:
        rows = [_row(row[args.by], row) for row in report.rows()]
        if len(rows) > 1:
            rows.append(_row("total", report.total.plain()))
        print_table((args.by.upper(), "TASKS", "GPU-HOURS HELD", "USED", "USE", "CPU-HOURS"), rows)
    return 0
