"""Chronos's payload: a job's `executorFlags` and its `command`, joined as FLAGS|COMMAND."""

import re
import shlex

from executor import documents
from executor.job.model import Job
from executor.mesos.payloads.model import SOURCE, Payload

# No shell command starts with a bar or a dash, so a pipeline is never taken for this.
_FORM = r"""((?:-(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^|'"\\])*+)?)\|(.*)"""


def read(line: str) -> Payload | None:
    if not (match := re.fullmatch(_FORM, line, re.DOTALL)):
        return None
    job = documents.convert({"command": match[2].strip() or None}, Job, SOURCE)
    return Payload.foreign(job, flags=shlex.split(match[1]))
