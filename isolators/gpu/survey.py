"""The child's side of an inventory: it asks NVML, and reports after each GPU."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module

import msgspec
from msgspec.structs import replace

from isolators.base.cgroups import can_open
from isolators.base.child import Child, Inbox, Message, Send
from isolators.gpu import kernel
from isolators.gpu.model import Gpu


class Started(Message):
    driver_version: str
    cuda_version: str
    count: int


class Described(Message):
    gpus: list[Gpu]


def named_by_kernel(count: int) -> dict[int, Gpu]:
    """NVML cannot name a GPU that does not answer. Both count in PCI order, so the kernel's list can,
    if it is of the same GPUs: all of them, or those that this process may open."""
    known = kernel.gpus()
    if len(known) != count:
        known = [gpu for gpu in known if gpu.minor is not None and can_open(kernel.gpu_node(gpu.minor))]
    return {index: from_kernel(index, gpu) for index, gpu in enumerate(known if len(known) == count else [])}


def from_kernel(index: int, gpu: kernel.KernelGpu) -> Gpu:
    return Gpu(index=index, uuid=gpu.uuid or f"PCI-{gpu.pci}", minor=gpu.minor, model=gpu.model, pci=gpu.pci)


def _survey(library: str, first: int | None, avoid: Mapping[str, str], send: Send) -> None:
    from isolators.gpu import nvml

    nvml.start(library)
    count = nvml.count()
    send(Started(nvml.driver_version(), nvml.cuda_version(), count))
    named = named_by_kernel(count) if avoid else {}
    for index in range(count if first is None else first, count):
        if index in named and named[index].uuid in avoid:
            send(Described([replace(named[index], fault=avoid[named[index].uuid])]))
        else:
            send(Described(nvml.describe(index)))


class Standby:
    """Lets a supervisor import pynvml and start the child while its launcher, which will give the order,
    imports the rest. It is made before the launcher is forked, and each side then calls its own methods."""

    def __init__(self) -> None:
        self._orders, self._answers = os.pipe(), os.pipe()
        self.launchers_ends = self._orders[1], self._answers[0]

    def start_child(self) -> Child:
        def work(send: Send) -> None:
            with open(self._orders[0], "rb") as orders:
                library, first, avoid = msgspec.json.decode(orders.read())
            _survey(library, first, avoid, send)

        try:
            import_module("isolators.gpu.nvml")
            return Child(work, "ask NVML", Started, self._orders[:1], answer_to=self._answers[1])
        finally:
            for fd in (*self._orders, *self._answers):
                os.close(fd)

    def use_next(self) -> None:
        _standing_by.append(self.launchers_ends)


_standing_by: list[tuple[int, int]] = []


def start(library: str, first: int | None, avoid: Mapping[str, str]) -> Inbox:
    """With no `first` GPU, it only starts NVML."""
    if not _standing_by:
        return Child(partial(_survey, library, first, avoid), "ask NVML", Started | Described)
    orders, answers = _standing_by.pop()
    with suppress(BrokenPipeError), open(orders, "wb") as file:
        file.write(msgspec.json.encode((library, first, avoid)))
    return Inbox(answers, Started | Described)
