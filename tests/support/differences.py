"""The differences from Docker that docs/docker.md lists, in a form that can be held against those found."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[2] / "docs/docker.md"


class Difference(NamedTuple):
    """One fact that a program sees otherwise. A fact that is missing or empty has the value `none`."""

    fact: str
    dockers: str
    ours: str


class Listed(NamedTuple):
    """One fact of a table's row, with the patterns in backquotes from each of the row's next two cells."""

    fact: str
    dockers: tuple[str, ...]
    ours: tuple[str, ...]

    def covers(self, found):
        return (
            fnmatchcase(found.fact, self.fact)
            and any(fnmatchcase(found.dockers, pattern) for pattern in self.dockers)
            and any(fnmatchcase(found.ours, pattern) for pattern in self.ours)
        )


def listed_under(heading):
    section = PAGE.read_text().partition(f"# {heading}\n")[2].partition("\n#")[0]
    listed = []
    for row in (line for line in section.splitlines() if line.startswith("| `")):
        *cells, reason = row.strip("| ").split(" | ")
        facts, dockers, ours = (tuple(re.findall("`([^`]+)`", cell)) for cell in cells)
        assert dockers and ours and reason.endswith("."), f"this row lacks a value or a reason: {row}"
        listed += (Listed(fact, dockers, ours) for fact in facts)
    return listed


def between(dockers, ours):
    """Compares two sets of facts. A run that was refused has only its exit code to compare."""
    facts = dockers.keys() | ours.keys() if len(dockers) > 1 and len(ours) > 1 else ["exit"]
    pairs = (
        Difference(fact, dockers.get(fact) or "none", ours.get(fact) or "none") for fact in sorted(facts)
    )
    return [each for each in pairs if each.dockers != each.ours]
