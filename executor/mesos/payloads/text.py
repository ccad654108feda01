"""Tells a shell command from a job of ours that was written wrongly, which must never be run as one."""

import re

from executor import documents
from executor.job.model import Job

_KEY = f"(?:{'|'.join(Job.__struct_fields__)})"
# These two start as JSON does: `{ a; b; }` and `[ -f x ] && a`.
_BRACE_GROUP = r"""\{\s++(?!["']|//|/\*|[\w-]+\s*:|[\w-]+\s+=).*[;&\n][ \t]*\}"""
_TEST = r"""\[\[?\s++(?![{\]]|"[^"]*"\s*(?:,|\]\Z))"""
_COOKS_INSTANCE = r"\{:instance "
_LIKE_A_JOB = "|".join(
    (
        r"[{\[]|//|/\*|```|---",  # JSON, a comment or fence before it, a TOML table, a YAML document
        r"""b?["']\{|eyJ|\w+\(\w+=""",  # JSON that was quoted or encoded once more, or an object's repr
        rf"""["']?{_KEY}["']?\s*:(?:\s|["'\[{{])""",  # JSON without its first brace, or YAML
        rf"{_KEY}[ \t]+=|.*^command[ \t]*=[ \t]*\[",  # TOML
    )
)


def as_command_line(data: bytes) -> str | None:
    """Returns the data as a shell command, or None if it is, or was plainly meant to be, a job."""
    try:
        line = documents.decode_text(data).strip() if len(data) <= documents.MAX_BYTES else ""
    except UnicodeError:
        return None
    start = re.sub(r"\A(?:#.*(?:\n\s*|\Z))+", "", line)
    if not start or "\0" in line:
        return None
    if re.match(f"{_BRACE_GROUP}|{_TEST}|{_COOKS_INSTANCE}", start, re.DOTALL):
        return line
    return None if re.match(_LIKE_A_JOB, start, re.DOTALL | re.MULTILINE) else line
