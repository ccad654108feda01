"""The job keys for what a task may use: GPUs, CPUs, memory, disk and the other limits."""

import math
import re
from typing import Any

from msgspec.structs import force_setattr

from executor.job.keys.container import ContainerKeys
from isolators.base.units import Size
from isolators.gpu.request import GpuRequest
from isolators.gpu.requirements import Needs
from isolators.resources import ResourceRequest, ResourceSettings, RlimitValue, check_rlimit_names

_LEAST_MEMORY = Size(6 << 20)
_LEAST_CPUS, _MOST_CPUS = 0.01, 100_000
_CPUSET = r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*"
_LEAST_SHARE = Size(64 << 20)


class ResourceKeys(ContainerKeys, frozen=True):
    gpus: GpuRequest = GpuRequest()
    gpu_memory: Size | None = None
    requires: Needs = Needs()
    imex_channels: tuple[int, ...] = ()
    near_gpus: bool = False

    cpus: float | None = None
    cpu_shares: int | None = None
    cpuset_cpus: str | None = None
    cpuset_mems: str | None = None
    memory: Size | None = None
    swap: Size | None = None
    shm_size: Size | None = None
    disk: Size | None = None
    pids: int | None = None
    rlimits: dict[str, RlimitValue] = {}  # noqa: RUF012

    def _check_resources(self) -> None:
        check_rlimit_names(self.rlimits)
        if self.gpu_memory is not None:
            if self.gpu_memory < _LEAST_SHARE:
                raise ValueError(
                    f"`gpu_memory` is {self.gpu_memory}, under {_LEAST_SHARE}; give a unit, as in 8g"
                )
            if self.gpus.count not in (0, 1):
                raise ValueError(
                    "`gpu_memory` is a share of one GPU, so leave out `gpus`, or name one device"
                )
            force_setattr(self, "gpus", GpuRequest(1, self.gpus.ids, self.gpus.capabilities))
        # As in Docker, zero means no limit.
        if self.cpus and not (math.isfinite(self.cpus) and _LEAST_CPUS <= self.cpus <= _MOST_CPUS):
            raise ValueError(f"`cpus` must be from {_LEAST_CPUS} to {_MOST_CPUS}, not {self.cpus}")
        if self.memory and self.memory < _LEAST_MEMORY:
            raise ValueError(f"`memory` is {self.memory}, under {_LEAST_MEMORY}; give a unit, as in 512m")
        if not 2 <= (self.cpu_shares or 2) <= 262144 or not 0 <= (self.pids or 0) <= 1 << 22:
            raise ValueError("`cpu_shares` must be from 2 to 262144, and `pids` from 0 to 4194304")
        for numbers in (self.cpuset_cpus, self.cpuset_mems):
            if numbers and not re.fullmatch(_CPUSET, numbers):
                raise ValueError(f"{numbers[:80]!r} is not a cpuset; write one like 0-3,8")

    def resources(self, defaults: ResourceSettings) -> ResourceRequest:
        """Returns the task's limits: the job's own, and the config's wherever the job sets none."""

        def own_or_default(key: str) -> Any:
            return getattr(defaults if getattr(self, key) is None else self, key)

        return ResourceRequest(
            cpus=self.cpus,
            cpu_shares=self.cpu_shares,
            memory=self.memory,
            cpuset_cpus=self.cpuset_cpus,
            cpuset_mems=self.cpuset_mems,
            rlimits=defaults.rlimits | self.rlimits,
            own_rlimits=tuple(self.rlimits),
            near_gpus=bool(self.gpus) and (self.near_gpus or defaults.near_gpus),
            **{key: own_or_default(key) for key in ("swap", "pids", "shm_size", "disk")},
        )
