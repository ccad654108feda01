"""A task's cgroups, for a process that reads the same few files again and again."""

import os
from contextlib import suppress

from msgspec.structs import asdict

from isolators.base.cgroups.host_cgroups import UNIFIED
from isolators.base.cgroups.task_cgroups import TaskCgroups

_MOST_BYTES = 1 << 16


class HeldCgroups(TaskCgroups, frozen=True, kw_only=True):
    """A task's cgroups whose files stay open. On v1 each open takes a mount, and each unmount a wake-up."""

    files: dict[str, int]

    @classmethod
    def of(cls, cgroups: TaskCgroups) -> "HeldCgroups":
        return cls(**asdict(cgroups), files={})

    def read(self, controller: str, v1_file: str, v2_file: str | None = None) -> str:
        with suppress(OSError):
            if name := v2_file if UNIFIED in self.parents else v1_file:
                if name not in self.files:
                    with self._own(controller) as path:
                        if path is None:
                            return ""
                        self.files[name] = os.open(f"{path}/{name}", os.O_RDONLY)
                return os.pread(self.files[name], _MOST_BYTES, 0).decode()
        return ""

    def members(self) -> list[int]:
        """Returns the task's PIDs. The file is opened anew, because an open file keeps showing one list."""
        return list(map(int, super().read("devices", "cgroup.procs", "cgroup.procs").split()))

    def close(self) -> None:
        while self.files:
            os.close(self.files.popitem()[1])
