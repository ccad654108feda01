"""What is left of a framework's payload once it has been read."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from executor.job.model import Job

SOURCE = "TaskInfo.data"


class Payload(Struct, frozen=True):
    """What a framework wants run, in the one form that every framework's payload is read into."""

    job: Job
    is_ours: bool = True
    """False for another framework's form, whose commands and variables hold no templates of ours."""
    flags: Sequence[str] = ()
    """Job flags that came with the command."""
    successful_codes: Sequence[int] = (0,)

    @classmethod
    def foreign(
        cls, job: Job, *, flags: Sequence[str] = (), successful_codes: Sequence[int] = (0,)
    ) -> "Payload":
        """Such a task expects what Mesos's command executor would give it, so it always inherits."""
        return cls(replace(job, inherit=True), False, flags, successful_codes)
