"""What a check reports."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from isolators.errors import Failure, as_failure


class Finding(Struct, frozen=True):
    """One line of the doctor's report: what was checked, what was seen, and what to do about it."""

    check: str
    status: Literal["ok", "warning", "fault"]
    detail: str
    remedy: str = ""


def fault(check: str, failure: Failure) -> Finding:
    return Finding(check, "fault", failure.problem, failure.remedy)


def attempt(check: str, findings: Callable[[], Iterator[Finding]]) -> list[Finding]:
    """Runs one check, and turns its failure into a finding, so that the other checks still run."""
    found: list[Finding] = []
    try:
        found.extend(findings())
    except (Failure, OSError) as error:
        found.append(fault(check, as_failure(error, f"check the {check}")))
    return found
