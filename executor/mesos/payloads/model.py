"""The form that every framework's payload is read into."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from executor.job.model import Job

SOURCE = "TaskInfo.data"


class Payload(Struct, frozen=True):
    """What a framework wants run: a job, with what a job alone cannot say."""

    job: Job
    is_ours: bool = True
    """Whether the payload is a gpuexec job. Another framework's commands hold no templates to fill."""
    flags: Sequence[str] = ()
    """Job flags that came with the command."""
    successful_codes: Sequence[int] = (0,)

    @classmethod
    def foreign(
        cls, job: Job, *, flags: Sequence[str] = (), successful_codes: Sequence[int] = (0,)
    ) -> "Payload":
        """Returns the payload for another framework's form.

        Such a task expects what Mesos's command executor would give it, so its job always has `inherit`."""
        return cls(replace(job, inherit=True), False, flags, successful_codes)
