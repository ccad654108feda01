"""Prints a listing, as a table for people or as JSON for programs."""

import argparse
import json
from collections.abc import Iterable, Sequence

from executor import documents
from isolators.errors import one_line

_UNLIMITED = 10_000


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(value: object) -> None:
    print(json.dumps(documents.plain(value), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else one_line(str(cell))) for cell in row))
    # A UUID or a path that is wrapped cannot be copied.
    console = Console(width=_UNLIMITED)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
