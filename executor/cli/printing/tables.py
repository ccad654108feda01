"""Prints a listing, as a table for people or as JSON for programs."""

import argparse
import json
from collections.abc import Iterable, Sequence

from executor import documents
from isolators.errors import one_line


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(value: object) -> None:
    print(json.dumps(documents.plain(value), indent=2))


def _width(text: str) -> int:
    """Returns the columns that text takes on a terminal, where some characters take two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row on one line, however long, since a UUID or a path that is wrapped cannot be copied."""
    cells = [headings, *(["-" if cell is None else one_line(str(cell)) for cell in row] for row in rows)]
    columns = []
    for column in zip(*cells, strict=True):
        width = max(widths := list(map(_width, column)))
        columns.append([cell + " " * (width - own) for cell, own in zip(column, widths, strict=True)])
    print("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)))
