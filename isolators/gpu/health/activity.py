"""Sums up how busy a task's GPUs have been, and for how long all have been quiet. It reads no clock."""

from collections.abc import Sequence

from isolators.gpu.health.judgement import Sample


class Activity:
    """The running totals of one task's GPU use. Each sample stands for the time since the previous sample."""

    def __init__(self, threshold: float) -> None:
        self._threshold, self._sampled = threshold, 0.0
        self._busy: dict[str, float] = {}
        self._latest: dict[str, int | None] = {}
        self._quiet_since: float | None = None
        self._is_paused, self._unmeasured = False, 0.0

    def pause(self) -> None:
        """Notes that nothing is known from the last sample until the next."""
        self._is_paused, self._quiet_since = True, None

    def unmeasured_seconds(self, seconds: float) -> float:
        return round(self._unmeasured + (seconds - self._sampled) * self._is_paused, 3)

    def record(self, seconds: float, samples: Sequence[Sample]) -> None:
        """Adds one sample of each GPU, taken at `seconds`. A GPU that tells no utilisation is never quiet."""
        if self._is_paused:
            self._unmeasured, self._sampled, self._is_paused = (
                self.unmeasured_seconds(seconds),
                seconds,
                False,
            )
        for sample in samples:
            self._latest[sample.uuid] = sample.utilization
            if sample.utilization is not None:
                added = (seconds - self._sampled) * sample.utilization / 100
                self._busy[sample.uuid] = self._busy.get(sample.uuid, 0.0) + added
        self._sampled = seconds
        if any(sample.utilization is None or sample.utilization >= self._threshold for sample in samples):
            self._quiet_since = None
        elif self._quiet_since is None:
            self._quiet_since = seconds

    def busy_seconds(self, uuid: str, seconds: float) -> float | None:
        """Returns a GPU's busy time up to `seconds`, assuming no change since its last sample."""
        if uuid not in self._busy:
            return None
        latest = 0 if self._is_paused else self._latest[uuid] or 0
        return round(self._busy[uuid] + (seconds - self._sampled) * latest / 100, 3)

    @property
    def quiet_seconds(self) -> float:
        return 0.0 if self._quiet_since is None else self._sampled - self._quiet_since
