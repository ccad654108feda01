"""Watches a task's GPUs through NVML. It runs in a child, so a hang cannot block supervision."""

import signal
import threading
import time
from collections.abc import Sequence
from typing import Any

from isolators.base.child import Send
from isolators.gpu import nvml
from isolators.gpu.binding import pynvml
from isolators.gpu.health import Incident, Sample
from isolators.gpu.model import Gpu

_EVENTS = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
_WHOLE_GPU = 0xFFFFFFFF
_RETRY_SECONDS = 1.0
_WAIT_MS = 3_600_000
# An XID that has crashed the task is already in the driver's queue when the task ends.
_LAST_EVENTS_SECONDS = 0.03


def _address(handle: Any) -> bytes:
    return bytes(handle)


def _forward_events(events: Any, boards: dict[bytes, str], interval: float, send: Send) -> None:
    while True:
        try:
            event = pynvml.nvmlEventSetWait(events, _WAIT_MS)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                # The error does not say which GPU it is about; the next sample finds out.
                time.sleep(interval)
            continue
        if uuid := boards.get(_address(event.device)):
            instance = None if event.gpuInstanceId == _WHOLE_GPU else event.gpuInstanceId
            if event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                send(Incident(uuid, "xid", event.eventData, instance))
            else:
                send(Incident(uuid, "double_bit_ecc", 0, instance))


def _listen(gpus: Sequence[Gpu], interval: float, send: Send) -> None:
    if (events := nvml.optional(None, pynvml.nvmlEventSetCreate)) is None:
        return
    boards = {}
    for uuid in {gpu.board_uuid for gpu in gpus}:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            supported = pynvml.nvmlDeviceGetSupportedEventTypes(handle)
            pynvml.nvmlDeviceRegisterEvents(handle, _EVENTS & supported, events)
        except pynvml.NVMLError:
            continue
        boards[_address(handle)] = uuid
    if boards:
        threading.Thread(target=_forward_events, args=(events, boards, interval, send), daemon=True).start()


def _sample(gpu: Gpu, is_retry: bool = False) -> Sample | Incident:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        rates = nvml.optional(None, pynvml.nvmlDeviceGetUtilizationRates, handle)
        memory = nvml.memory_info(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_UNKNOWN and not is_retry:
            time.sleep(_RETRY_SECONDS)
            return _sample(gpu, is_retry=True)
        if error.value in (*nvml.BROKEN, pynvml.NVML_ERROR_UNKNOWN):
            return Incident(gpu.board_uuid, "lost")
        return Sample(gpu.uuid, None, None)
    return Sample(gpu.uuid, rates.gpu if rates else None, memory.used if memory else None)


def watch(library: str, gpus: Sequence[Gpu], interval: float, last_look: int, send: Send) -> None:
    """Reports until the signal `last_look`, which the caller has blocked, and then once more."""
    nvml.start(library)
    _listen(gpus, interval, send)
    while True:
        for gpu in gpus:
            send(_sample(gpu))
        if signal.sigtimedwait([last_look], interval):
            break
    for report in map(_sample, gpus):
        if isinstance(report, Incident):
            send(report)
    time.sleep(_LAST_EVENTS_SECONDS)
