"""What CUDA_VISIBLE_DEVICES is inside a task. No I/O."""

import re
from collections.abc import Sequence

from isolators.base import log
from isolators.errors import Invalid
from isolators.gpu.model import Gpu

VARIABLE = "CUDA_VISIBLE_DEVICES"
_NO_GPU = r"|-[0-9]+|none|nodevfiles"
_SHOWN = 200
# CUDA reads a position as C's strtoul does, so it ignores whatever follows the digits.
_POSITION = r"\+?0*([0-9]{1,4})(?![0-9])"


def _is_granted(name: str, gpus: Sequence[Gpu]) -> bool:
    if re.fullmatch("[0-9]{1,4}", name):
        return int(name) < len(gpus)
    return any(gpu.has_uuid_like(name) for gpu in gpus)


def _fitting(entry: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
    if position := re.match(_POSITION, entry):
        return gpus[int(position[1]) :][:1]
    return [gpu for gpu in gpus if gpu.has_uuid_like(entry)]


def _checked(entries: list[str], gpus: Sequence[Gpu]) -> str:
    """Returns the entries as the variable's value, unless they would make CUDA fail to start.

    These rules are those of libcuda 550. It stops at the first entry that it cannot use, which is an error
    only if that is the first of all. A GPU that is named twice before that is always an error."""
    value, seen = ",".join(entries), []
    setting = f"{VARIABLE}={value[:_SHOWN]}"
    for entry in entries:
        if not (fitting := _fitting(entry, gpus)):
            break
        is_position = bool(re.match(_POSITION, entry))
        if len(fitting) > 1:
            problem, remedy = "is the start of several of the task's UUIDs", "Give more of the UUID."
        elif not is_position and not entry.startswith(("GPU-", "MIG-")):
            problem, remedy = "does not start with capitals", "Write GPU- or MIG-."
        elif is_position != bool(re.match(_POSITION, entries[0])):
            problem, remedy = "mixes UUIDs with positions", "Use only one kind."
        elif fitting[0] in seen:
            raise Invalid(
                f"{setting} names one GPU twice, so CUDA would fail with error 101", "Name each GPU once."
            )
        else:
            seen.append(fitting[0])
            continue
        if not seen:
            raise Invalid(f"{setting} would make CUDA fail with error 100: {entry} {problem}", remedy)
        log.warning("CUDA reads %s only up to %s, which %s. %s", setting, entry[:_SHOWN], problem, remedy)
        break
    return value


def cuda_visible_devices(gpus: Sequence[Gpu], asked: str | None, *, as_uuids: bool) -> str:
    """Returns the task's CUDA_VISIBLE_DEVICES, which by default names every GPU of the grant.

    What the job or its image asked for stands, and CUDA reads it up to the first entry that names no GPU. The
    exception is a value that was plainly written for the host, and would hide the whole grant. CUDA can name
    a MIG instance only by its UUID. A value that CUDA would reject is refused."""
    as_uuids = as_uuids or any(gpu.mig for gpu in gpus)
    whole = ",".join(gpu.uuid if as_uuids else str(position) for position, gpu in enumerate(gpus))
    if asked is None or asked.strip().lower() == "all":
        return whole
    entries = [entry.strip() for entry in asked.split(",")]
    names_the_hosts = set(entries) <= {gpu.label for gpu in gpus}
    if all(_is_granted(entry, gpus) for entry in entries) or re.fullmatch(_NO_GPU, entries[0].lower()):
        return _checked(entries, gpus)
    is_cut_short = _is_granted(entries[0], gpus)
    if names_the_hosts or (not is_cut_short and entries[0].upper().startswith(("GPU-", "MIG-"))):
        log.warning("%s=%s is ignored: it does not name GPUs of the task's grant", VARIABLE, asked[:_SHOWN])
        return whole
    if not is_cut_short:
        log.warning(
            "%s=%s hides every GPU from CUDA: the task's are numbered from 0", VARIABLE, asked[:_SHOWN]
        )
    return _checked(entries, gpus)
