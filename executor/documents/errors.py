"""The error for a job or config that cannot be used."""

from isolators.errors import EXIT_USAGE, Invalid, brief

_REMEDY = "docs/reference.md lists the keys."


class DocumentError(Invalid):
    """Names the file, and says what is wrong with it in one short line."""

    def __init__(self, source: str, problem: str, remedy: str = _REMEDY) -> None:
        super().__init__(f"{source}: {brief(problem)}", remedy, EXIT_USAGE)
