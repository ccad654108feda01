"""Picks a task's own processes out of those on a shared GPU, and stops the task if they take too much."""

import signal

from executor.job.request import Outcome
from executor.supervisor.gpu_meter import WatchedTask
from isolators.base.read_ahead import read_ahead
from isolators.base.units import Size
from isolators.errors import Cause, Failure
from isolators.gpu.health.judgement import ProcessUse, Sample

# Only the monitor imports this module, and by then gpuexec may be in the middle of an upgrade.
read_ahead("isolators.gpu.health.share")


class ShareWatch:
    """What one task uses of the GPU that it has a share of."""

    def __init__(self, task: WatchedTask, share: Size) -> None:
        self._task, self._share = task, share
        self._memory = self._peak = 0
        self._utilization: int | None = None

    def note(self, use: ProcessUse) -> None:
        if use.memory is None:
            problem = "a share cannot be enforced here, since the driver does not say what each process uses"
            self._task.fail(Failure(problem, "Ask for a whole GPU, with --gpus 1."))
            return
        own = set(self._task.meter.members())
        self._memory = sum(used for pid, used in use.memory.items() if pid in own)
        self._peak, self._utilization = max(self._peak, self._memory), None
        if use.utilization is not None:
            self._utilization = min(sum(busy for pid, busy in use.utilization.items() if pid in own), 100)
        if self._memory > self._share:
            verdict = Outcome(
                Cause.TASK,
                128 + signal.SIGKILL,
                f"the task took {Size(self._memory)} of its GPU's memory, which is "
                f"{Size(self._memory - self._share)} more than its share of {self._share}",
                "Ask for more with --gpu-memory. Each process's CUDA context counts too.",
                "REASON_CONTAINER_LIMITATION",
            )
            # The memory is a neighbour's, so there is no grace.
            self._task.stop(0, verdict)

    @property
    def peak(self) -> int:
        return self._peak

    def own_part_of(self, sample: Sample) -> Sample:
        return Sample(sample.uuid, self._utilization, self._memory)
