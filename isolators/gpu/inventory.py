"""Lists the GPUs through NVML, in children with a time limit, so that a hung GPU hides only itself."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from isolators.base import log
from isolators.base.child import Child, Message, Send
from isolators.errors import Failure
from isolators.gpu import kernel, survey
from isolators.gpu.devices import openable_minors
from isolators.gpu.model import Gpu, Inventory, Link

HUNG = "NVML did not answer for it"


class _Linked(Message):
    links: list[Link]


def _unlisted(gpus: list[Gpu], count: int) -> list[Gpu]:
    """NVML leaves out a GPU that the driver has failed to start."""
    if any(gpu.minor is None for gpu in gpus) or not (
        minors := openable_minors() - {gpu.minor for gpu in gpus}
    ):
        return []
    lost = [gpu for gpu in kernel.gpus() if gpu.minor in minors]
    return [
        replace(survey.from_kernel(count + n, gpu), fault="the kernel has it, but NVML does not")
        for n, gpu in enumerate(lost)
    ]


def _survey_links(library: str, gpus: Collection[Gpu], send: Send) -> None:
    from isolators.gpu import nvml

    nvml.start(library)
    send(_Linked(list(nvml.links(list(gpus)))))


def _ask(
    library: str, first: int | None, avoid: Mapping[str, str], patience: float
) -> tuple[survey.Started, list[survey.Described]]:
    """The answers stop short at a GPU that hangs NVML or crashes it."""
    answers = []
    with survey.start(library, first, avoid) as child, suppress(TimeoutError):
        for message in child.messages(patience):
            answers.append(message)
    if not answers:
        raise Failure(
            f"NVML crashed, or did not start within {patience:g} s",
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
        named = survey.named_by_kernel(started.count)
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
