"""Measures what each process uses of a shared GPU, and has the driver limit the task where it can. This runs
in the monitor, and calls NVML."""

import os
import threading
import time
from typing import Any

import pynvml

from isolators.base import log
from isolators.base.child import Send
from isolators.gpu.health.judgement import ProcessUse, Share
from isolators.gpu.inventory import nvml, processes
from isolators.gpu.model import Gpu

# NVML keeps each process's latest samples of utilisation, and is asked for those of this long.
_RECENT_SECONDS = 1.0
_LOOK_SECONDS = 0.25


def _set_hard_limit(gpu: Gpu, share: Share) -> None:
    """Has the driver refuse allocations past the share. That takes driver 615, cgroup v2, root and no MIG.

    The soft limit stays zero, so nothing is reserved that would have to be given back."""
    if gpu.mig or not hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"):
        return
    try:
        with share.cgroups.v2_folder() as folder:
            if folder:
                limits = pynvml.c_nvmlSetMemoryLimits_v1_t(folder.encode(), 0, share.memory)
                pynvml.nvmlDeviceSetMemoryLimits_v1(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid), limits)
    except (OSError, pynvml.NVMLError) as error:
        log.info("the driver does not limit the share itself: %s", error)


def _utilization(handle: Any) -> dict[int, int] | None:
    since = int((time.time() - _RECENT_SECONDS) * 1e6)
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
    except pynvml.NVMLError as error:
        # NVML gives this error when no process has been busy.
        return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
    return {each.pid: each.smUtil for each in sorted(samples, key=lambda each: each.timeStamp)}


def _measure(gpu: Gpu) -> ProcessUse | None:
    """Returns what each process uses now, or None if the GPU fails, which the samples then report."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        if (listed := processes.memory_by_pid(handle)) is None:
            return ProcessUse(None, None)
    except pynvml.NVMLError as error:
        if error.value in nvml.BROKEN:
            return None
        raise
    memory = {pid: used for pid, used in (listed[1] | listed[0]).items() if used is not None}
    return ProcessUse(memory if memory or not any(listed) else None, _utilization(handle))


def follow(gpu: Gpu, share: Share, send: Send) -> None:
    """Reports what each process uses of the GPU now, and from then on whenever that has changed."""

    def keep_looking(last: ProcessUse | None) -> None:
        try:
            while True:
                time.sleep(_LOOK_SECONDS)
                if (use := _measure(gpu)) and use != last:
                    send(last := use)
        finally:
            # A monitor that no longer measures must end, so that it is started again.
            os._exit(1)

    _set_hard_limit(gpu, share)
    if first := _measure(gpu):
        send(first)
    threading.Thread(target=keep_looking, args=[first], daemon=True).start()
