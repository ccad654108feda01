"""Watches a task's GPUs through NVML. It runs in a child, so a hang cannot block supervision."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pynvml

from isolators.base.child import Send
from isolators.gpu import xids
from isolators.gpu.health.judgement import Incident, Sample, Share
from isolators.gpu.inventory import nvml, survey
from isolators.gpu.model import Gpu

_EVENTS = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
_LOST = (*nvml.BROKEN, pynvml.NVML_ERROR_UNKNOWN)
_WHOLE_GPU = 0xFFFFFFFF
_RETRY_SECONDS = 1.0
_WAIT_MS = 3_600_000
# An XID that has crashed the task is already in the driver's queue when the task ends.
_LAST_EVENTS_SECONDS = 0.03

Handles = dict[str, Any]
"""NVML's handle of each board, by its UUID."""


def _one_for_each_board(gpus: Sequence[Gpu]) -> list[Gpu]:
    return list({gpu.board_uuid: gpu for gpu in gpus}.values())


def _recovery(uuid: str, handle: Any, is_older: bool = False) -> Iterator[Incident]:
    try:
        if action := nvml.recovery_action(handle):
            yield Incident(uuid, "recovery", action=action, is_older=is_older)
    except pynvml.NVMLError:
        yield Incident(uuid, "lost")


def _forward_events(events: Any, boards: Handles, interval: float, send: Send) -> None:
    uuids = {bytes(handle): uuid for uuid, handle in boards.items()}
    while True:
        try:
            event = pynvml.nvmlEventSetWait(events, _WAIT_MS)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                # The error does not say which GPU it is about; the next sample finds out.
                time.sleep(interval)
            continue
        if uuid := uuids.get(bytes(event.device)):
            instance = None if event.gpuInstanceId == _WHOLE_GPU else event.gpuInstanceId
            if event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                send(Incident(uuid, "xid", event.eventData, instance))
            else:
                send(Incident(uuid, "double_bit_ecc", 0, instance))
            for incident in _recovery(uuid, boards[uuid]):
                send(incident)


def _listen(boards: Handles, interval: float, send: Send) -> None:
    if (events := nvml.optional(None, pynvml.nvmlEventSetCreate)) is None:
        return
    heard = {}
    for uuid, handle in boards.items():
        try:
            supported = pynvml.nvmlDeviceGetSupportedEventTypes(handle)
            pynvml.nvmlDeviceRegisterEvents(handle, _EVENTS & supported, events)
        except pynvml.NVMLError:
            continue
        heard[uuid] = handle
    if heard:
        threading.Thread(target=_forward_events, args=(events, heard, interval, send), daemon=True).start()


def _change(given: Gpu, now: list[Gpu]) -> str | None:
    if (same := next((gpu for gpu in now if gpu.uuid == given.uuid), None)) is None:
        return "it no longer exists"
    if same.mig_enabled:
        return "it is now in MIG mode"
    return None if same.fabric_ready else "it has left its NVLink fabric"


def _first_look(gpus: Sequence[Gpu], is_new: bool, send: Send) -> Handles:
    """Opens the GPUs, and reports any fault from before the task, or difference from the NVML cache."""
    boards = {}
    for gpu in gpus:
        assert gpu.minor is not None
        try:
            handle, problem = nvml.handle_of(gpu.minor), "NVML cannot open the GPU"
        except pynvml.NVMLError as error:
            handle, problem = None, f"NVML cannot open the GPU ({error})"
        if handle is None:
            send(Incident(gpu.board_uuid, "lost", detail=problem))
            continue
        # The samples judge an error here, and give it a second chance.
        with suppress(pynvml.NVMLError):
            if change := _change(gpu, nvml.describe(handle, gpu)):
                send(Incident(gpu.board_uuid, "changed", detail=f"{gpu} has changed: {change}"))
        boards[gpu.board_uuid] = handle
        for incident in _recovery(gpu.board_uuid, handle, is_new):
            send(incident)
    return boards


def _sample(gpu: Gpu, is_retry: bool = False) -> Sample | Incident:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        rates = nvml.optional(None, pynvml.nvmlDeviceGetUtilizationRates, handle)
        memory = nvml.memory_info(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_UNKNOWN and not is_retry:
            time.sleep(_RETRY_SECONDS)
            return _sample(gpu, is_retry=True)
        return Incident(gpu.board_uuid, "lost") if error.value in _LOST else Sample(gpu.uuid, None, None)
    return Sample(gpu.uuid, rates.gpu if rates else None, memory.used if memory else None)


def _look(gpus: Sequence[Gpu], boards: Handles) -> Iterator[Sample | Incident]:
    yield from (_sample(gpu) for gpu in gpus if gpu.board_uuid in boards)
    for uuid, handle in boards.items():
        yield from _recovery(uuid, handle)


def watch(
    library: str,
    gpus: Sequence[Gpu],
    share: Share | None,
    interval: float,
    last_look: int,
    is_new: bool,
    send: Send,
) -> None:
    """Reports samples and incidents until the signal `last_look` arrives, and then looks once more.

    The caller has blocked that signal. `is_new` says that the task has only just started."""
    nvml.start(library, [gpu.minor for gpu in gpus if gpu.minor is not None])
    boards = _first_look(gpus, is_new, send)
    _listen(boards, interval, send)
    if share and boards:
        from isolators.gpu.health.share import follow

        follow(gpus[0], share, send)
    while True:
        for report in _look(gpus, boards):
            send(report)
        if signal.sigtimedwait([last_look], interval):
            break
    for report in _look(gpus, boards):
        if isinstance(report, Incident):
            send(report)
    time.sleep(_LAST_EVENTS_SECONDS)


def sample_once(library: str, gpu: Gpu, send: Send) -> None:
    """Sends one sample of a GPU that no task's monitor watches."""
    nvml.start(library, [] if gpu.minor is None else [gpu.minor])
    if isinstance(sample := _sample(gpu), Sample):
        send(sample)


def find_hung(library: str, gpus: Sequence[Gpu], patience: float, send: Send) -> None:
    """Reports which of the GPUs hang, if any. It is called after `watch` has fallen silent."""
    boards = _one_for_each_board(gpus)
    for gpu, answer in zip(boards, survey.ask(library, boards, patience), strict=True):
        if answer is None:
            send(Incident(gpu.board_uuid, "hung", detail=xids.describe_hang(patience)))
