"""Lists the GPUs through NVML, in children with a time limit, so that a hung GPU hides only itself."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from isolators.cgroups import can_open
from isolators.child import Child, Message, Send
from isolators.errors import Failure
from isolators.gpu import kernel
from isolators.gpu.devices import gpu_node, openable_minors
from isolators.gpu.model import Gpu, Inventory, Link

log = logging.getLogger("gpuexec")

HUNG = "NVML did not answer for it"


class _Started(Message):
    driver_version: str
    cuda_version: str
    count: int


class _Described(Message):
    gpus: list[Gpu]


class _Linked(Message):
    links: list[Link]


def _named_by_kernel(count: int) -> dict[int, Gpu]:
    """NVML cannot name a GPU that does not answer. Both count in PCI order, so the kernel's list can,
    if it is of the same GPUs: all of them, or those that this process may open."""
    known = kernel.gpus()
    if len(known) != count:
        known = [gpu for gpu in known if gpu.minor is not None and can_open(gpu_node(gpu.minor))]
    return {index: _from_kernel(index, gpu) for index, gpu in enumerate(known if len(known) == count else [])}


def _from_kernel(index: int, gpu: kernel.KernelGpu) -> Gpu:
    return Gpu(index=index, uuid=gpu.uuid or f"PCI-{gpu.pci}", minor=gpu.minor, model=gpu.model, pci=gpu.pci)


def _unlisted(gpus: list[Gpu], count: int) -> list[Gpu]:
    """NVML leaves out a GPU that the driver has failed to start."""
    if any(gpu.minor is None for gpu in gpus) or not (
        minors := openable_minors() - {gpu.minor for gpu in gpus}
    ):
        return []
    lost = [gpu for gpu in kernel.gpus() if gpu.minor in minors]
    return [
        replace(_from_kernel(count + n, gpu), fault="the kernel has it, but NVML does not")
        for n, gpu in enumerate(lost)
    ]


def _survey(library: str, first: int | None, avoid: Mapping[str, str], send: Send) -> None:
    from isolators.gpu import nvml

    nvml.start(library)
    count = nvml.count()
    send(_Started(nvml.driver_version(), nvml.cuda_version(), count))
    named = _named_by_kernel(count) if avoid else {}
    for index in range(count if first is None else first, count):
        if index in named and named[index].uuid in avoid:
            send(_Described([replace(named[index], fault=avoid[named[index].uuid])]))
        else:
            send(_Described(nvml.describe(index)))


def _survey_links(library: str, gpus: Collection[Gpu], send: Send) -> None:
    from isolators.gpu import nvml

    nvml.start(library)
    send(_Linked(list(nvml.links(list(gpus)))))


def _ask(
    library: str, first: int | None, avoid: Mapping[str, str], patience: float
) -> tuple[_Started, list[_Described]]:
    """The answers stop short at a GPU that hangs NVML or crashes it."""
    answers = []
    work = partial(_survey, library, first, avoid)
    with Child(work, "ask NVML", _Started | _Described) as child, suppress(TimeoutError):
        for message in child.messages(patience):
            answers.append(message)
    if not answers:
        raise Failure(
            f"NVML did not start within {patience:g} s",
            "Look for Xid errors in `dmesg`. On a host that is only slow, raise gpu.nvml_timeout.",
        )
    return answers[0], answers[1:]


def driver_version(library: str, patience: float) -> str:
    return _ask(library, None, {}, patience)[0].driver_version


def read_inventory(library: str, patience: float, avoid: Mapping[str, str]) -> Inventory:
    """`avoid` maps the UUIDs of GPUs that are known to be faulty, and so are not asked, to the fault."""
    gpus: list[Gpu] = []
    index = 0
    while True:
        started, answers = _ask(library, index, avoid, patience)
        gpus += [gpu for answer in answers for gpu in answer.gpus]
        if (index := index + len(answers)) < started.count:
            gpus.append(Gpu(index=index, fault=f"{HUNG} within {patience:g} s"))
        if (index := index + 1) >= started.count:
            break
    if any(not gpu.uuid for gpu in gpus):
        named = _named_by_kernel(started.count)
        gpus = [gpu if gpu.uuid else replace(named.get(gpu.index, gpu), fault=gpu.fault) for gpu in gpus]
    return Inventory(started.cuda_version, gpus + _unlisted(gpus, started.count))


def read_links(library: str, patience: float, gpus: Collection[Gpu]) -> list[Link]:
    """The topology only improves a choice, so failing to read it fails nothing."""
    whole = [gpu for gpu in gpus if not gpu.fault and not gpu.mig]
    try:
        with Child(partial(_survey_links, library, whole), "read the topology", _Linked) as child:
            return [link for message in child.messages(patience) for link in message.links]
    except (Failure, TimeoutError) as error:
        log.warning("the GPUs' topology is unknown: %s", str(error) or "NVML did not answer")
        return []
