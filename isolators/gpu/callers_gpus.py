"""Reads which GPUs another scheduler, such as Slurm, gave the caller, who may lease no others. No I/O."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from isolators.errors import Failure
from isolators.gpu.model import Gpu
from isolators.gpu.request import GpuRequest

_NVIDIA, _CUDA = "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
# `void` means that nothing is to be injected; engines set it in containers that already have GPUs.
_NO_STATEMENT = ("", "all", "void")
# Slurm writes NoDevFiles for a job with no GPU. As in CUDA, such an entry ends the list.
_END_OF_LIST = r"|none|nodevfiles|-[0-9]+"
_SHOWN = 200
# Slurm keeps the step numbers from here up for a job's batch script, its interactive shell and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class CallersGpus(NamedTuple):
    """The GPUs that the caller's variables allow."""

    uuids: tuple[str, ...]
    source: str
    """The variables that name these GPUs, for messages."""


def matching(name: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPUs that a name fits.

    As in CUDA, a UUID may be cut short, and an index counts only the GPUs in `gpus`."""
    name = name.lower()
    boards = [gpu for gpu in gpus if not gpu.mig]
    if match := re.fullmatch(r"([0-9]{1,4})(?::([0-9]{1,4}))?", name):
        board = boards[int(match[1]) :][:1]
        if match[2] is None:
            return board
        parts = (gpu for gpu in gpus if gpu.mig and gpu.mig.index == int(match[2]))
        return [part for part in parts if any(part.board_uuid == gpu.uuid for gpu in board)]
    return [gpu for gpu in gpus if gpu.has_uuid_like(name)]


def _listed(setting: str, value: str, gpus: Sequence[Gpu], *, is_cudas: bool) -> list[str]:
    names = (name.strip() for name in value.split(","))
    uuids, named = [], []
    for name in takewhile(lambda name: not re.fullmatch(_END_OF_LIST, name.lower()), names):
        if len(found := matching(name, gpus)) != 1:
            problem = "fits several GPUs" if found else "is no GPU that this process can open"
            raise Failure(
                f"the caller has {setting}, and {name[:_SHOWN]!r} {problem}",
                "Correct or unset it. `gpuexec gpus` lists the GPUs, and an index counts only those.",
            )
        if is_cudas and found[0] in named:
            raise Failure(
                f"the caller has {setting}, which names one GPU twice, and CUDA rejects that with error 101",
                "Name each GPU once.",
            )
        named.append(found[0])
        uuids += [gpu.uuid for gpu in gpus if found[0].uuid in (gpu.uuid, gpu.board_uuid)]
    return list(dict.fromkeys(uuids))


def callers_gpus(env: Mapping[str, str], gpus: Sequence[Gpu]) -> CallersGpus | None:
    """Returns the GPUs that the caller's variables allow, or None if they set no limit.

    `gpus` are those that the caller can open. Where both variables are set, both must allow a GPU."""
    values = {name: env[name].strip() for name in (_CUDA, _NVIDIA) if name in env}
    if env.get("SLURM_JOB_ID") and _CUDA not in env:
        return CallersGpus((), f"a Slurm job with no {_CUDA}")
    if values.get(_NVIDIA, "").lower() in _NO_STATEMENT:
        values.pop(_NVIDIA, None)
    if values.get(_CUDA, "").lower() == "all":
        del values[_CUDA]
    if not values:
        return None
    settings = {name: f"{name}={value[:_SHOWN]!r}" for name, value in values.items()}
    first, *others = (_listed(settings[name], values[name], gpus, is_cudas=name == _CUDA) for name in values)
    uuids = tuple(uuid for uuid in first if all(uuid in other for other in others))
    return CallersGpus(uuids, " with ".join(settings.values()))


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) else None


def party_of(env: Mapping[str, str], request: GpuRequest, allowed: Sequence[Gpu]) -> str | None:
    """Names the Slurm step whose ranks hold these GPUs together, or returns None for a lone holder.

    NCCL needs each rank to see its neighbours' GPUs, so ranks that ask for all the `allowed` GPUs are one
    holder. A rank that asks for fewer, or for a single GPU, wants GPUs of its own. So do tasks that one
    script starts side by side."""
    job, step = _number(env.get("SLURM_JOB_ID", "")), _number(env.get("SLURM_STEP_ID", ""))
    ranks = _number(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "")) or 1
    if job is None or step is None or step >= _FIRST_SPECIAL_STEP or ranks == 1:
        return None
    boards = {gpu.board_uuid for gpu in allowed}
    wants_all = request.count is None or request.count >= max(len(boards), 2)
    return f"Slurm step {job}.{step}" if wants_all else None


def ranks_here(env: Mapping[str, str]) -> float:
    """Returns how many of a Slurm step's ranks run on one of its nodes, on average."""
    ranks = _number(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "")) or 1
    return max(ranks / (_number(env.get("SLURM_STEP_NUM_NODES", "")) or 1), 1)
