"""Recognises the words by which a command line names a submitted job."""

import re


def is_job_reference(text: str) -> bool:
    """Whether the text is a submitted job's id or the start of one, with or without an instance's number."""
    return bool(re.fullmatch(r"job-[0-9a-f]{4,12}(?:\.[0-9]{1,9})?", text))
