"""Which folder of `resume` a task is to have, as its front end has decided. resuming.py has the rules."""

import re

from msgspec import Struct

KEY = r"\w[\w.-]{0,127}"
"""The pattern of a folder's name directly in `resume`."""
JOB_ID = r"job-[0-9a-f]{12}"
LABEL = "gpuexec.checkpoint"
"""The TaskInfo's label that carries a Checkpoint. It is a label because an older executor would refuse a new
job key.
"""


class Checkpoint(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A task's place in `resume`: `key/number` if that folder is free or its own, and else `key/leaf`."""

    key: str
    """The folder in `resume` that stands for the job's name."""
    number: int
    leaf: str | None = None
    """The folder below `key` that stands for the parameter values. It is None if the sender has not told the
    values, and then `number` decides."""
    older_key: str | None = None
    """If set, the numbered folder is below this key, and counts only if an older executor has made it."""
    is_unverified: bool = False
    """Whether `resume_key` is the only evidence that an unclaimed numbered folder has these values."""
    doubtful: str | None = None
    """The folder that an older gpuexec would have given this task, and perhaps other tasks too. The user is
    warned if it exists and is not used."""
    job_id: str | None = None
    """The job's id, which is recorded as another name for `key` so that a later `resume_key` can use it."""
    gang: str | None = None
    """Names the attempt of a gang, whose members hold the folder together."""

    def __post_init__(self) -> None:
        """Checks every name, because a framework can send any label and root makes files of these names."""
        patterns = {
            "key": KEY,
            "leaf": r"[\w=,.-]{1,100}-[0-9a-f]{24}",
            "older_key": KEY,
            "doubtful": rf"{KEY}/[0-9]+",
            "job_id": JOB_ID,
        }
        for field, pattern in patterns.items():
            value = getattr(self, field)
            if value is not None and not re.fullmatch(pattern, value):
                raise ValueError(f"the checkpoint's `{field}` cannot be {value[:80]!r}")
        if self.number < 0:
            raise ValueError("the checkpoint's `number` is negative")
