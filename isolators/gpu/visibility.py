"""What CUDA_VISIBLE_DEVICES is inside a task. No I/O."""

import re
from collections.abc import Sequence

from isolators.base import log
from isolators.gpu.model import Gpu

VARIABLE = "CUDA_VISIBLE_DEVICES"
_NO_GPU = re.compile(r"|-[0-9]+|none|nodevfiles")
_SHOWN = 200


def _is_granted(name: str, gpus: Sequence[Gpu]) -> bool:
    if re.fullmatch("[0-9]{1,4}", name):
        return int(name) < len(gpus)
    return any(gpu.has_uuid_like(name) for gpu in gpus)


def cuda_visible_devices(gpus: Sequence[Gpu], asked: str | None, *, as_uuids: bool) -> str:
    """Returns the task's CUDA_VISIBLE_DEVICES, which by default names every GPU of the grant.

    What the job or its image asked for stands, and CUDA reads it up to the first entry that names no GPU. The
    exception is a value that was plainly written for the host, and would hide the whole grant. CUDA can name
    a MIG instance only by its UUID."""
    as_uuids = as_uuids or any(gpu.mig for gpu in gpus)
    whole = ",".join(gpu.uuid if as_uuids else str(position) for position, gpu in enumerate(gpus))
    if asked is None or asked.strip().lower() == "all":
        return whole
    entries = [entry.strip() for entry in asked.split(",")]
    names_the_hosts = set(entries) <= {gpu.label for gpu in gpus}
    if all(_is_granted(entry, gpus) for entry in entries) or _NO_GPU.fullmatch(entries[0].lower()):
        return ",".join(entries)
    is_cut_short = _is_granted(entries[0], gpus)
    if names_the_hosts or (not is_cut_short and entries[0].upper().startswith(("GPU-", "MIG-"))):
        log.warning("%s=%s is ignored: it does not name GPUs of the task's grant", VARIABLE, asked[:_SHOWN])
        return whole
    if not is_cut_short:
        log.warning(
            "%s=%s hides every GPU from CUDA: the task's are numbered from 0", VARIABLE, asked[:_SHOWN]
        )
    return ",".join(entries)
