"""Asks NVML about GPUs. Each GPU has a child that can open no other, so a GPU that hangs is known by name."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import pynvml
from msgspec.structs import replace

from isolators.base.child import Message, Send
from isolators.errors import Failure
from isolators.gpu.inventory import nvml
from isolators.gpu.inventory.fan_out import fan_out
from isolators.gpu.inventory.occupancy import Occupancy
from isolators.gpu.inventory.processes import occupancy_of
from isolators.gpu.model import Gpu


class Answer(Message):
    """What NVML says of one board and its MIG instances, or of the driver alone."""

    gpus: list[Gpu]
    driver_version: str = ""
    cuda_version: str = ""
    recovery_action: int = 0
    occupied: list[Occupancy] = []  # noqa: RUF012


def _describe(board: Gpu) -> tuple[list[Gpu], int]:
    assert board.minor is not None
    try:
        if (handle := nvml.handle_of(board.minor)) is None:
            return [replace(board, fault="the kernel has it, but NVML cannot open it")], 0
        return nvml.describe(handle, board), nvml.recovery_action(handle)
    except pynvml.NVMLError as error:
        return [replace(board, fault=f"NVML says: {error}")], 0


def _answer(library: str, board: Gpu | None, send: Send) -> None:
    nvml.start(library, [board.minor] if board and board.minor is not None else [])
    gpus, action = _describe(board) if board else ([], 0)
    occupied = list[Occupancy]()
    with suppress(pynvml.NVMLError):
        occupied += filter(None, (occupancy_of(gpu) for gpu in gpus if not (gpu.fault or gpu.mig_enabled)))
    send(Answer(gpus, nvml.driver_version(), nvml.cuda_version(library), action, occupied))


def ask_driver(library: str, patience: float) -> Answer:
    """Asks NVML for the driver's and CUDA's versions, without opening any GPU."""
    [answer] = fan_out([partial(_answer, library, None)], "ask NVML", Answer, patience)
    if isinstance(answer, Answer):
        return answer
    raise answer or Failure(
        f"NVML did not start within {patience:g} s",
        "Look for Xid errors in `dmesg`. On a host that is only slow, raise gpu.nvml_timeout.",
    )


def ask(library: str, boards: Sequence[Gpu], patience: float) -> list[Answer | None]:
    """Returns NVML's answer for each board, or None for a board that hangs. Raises if NVML itself fails."""
    answers = fan_out([partial(_answer, library, board) for board in boards], "ask NVML", Answer, patience)
    if boards and not any(isinstance(answer, Answer) for answer in answers):
        ask_driver(library, patience)
    return [
        Answer([replace(board, fault=answer.problem)]) if isinstance(answer, Failure) else answer
        for board, answer in zip(boards, answers, strict=True)
    ]
