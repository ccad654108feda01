"""Words the flags with which a Mesos agent offers some of its GPUs in shares."""

import json
import shlex
from collections.abc import Iterator, Sequence

from executor.mesos.gpu_shares import PREFIX
from isolators.gpu import devices
from isolators.gpu.inventory import kernel
from isolators.gpu.model import Gpu


def for_shares(gpus: Sequence[Gpu], shared: Sequence[Gpu]) -> Iterator[str]:
    whole = [gpu for gpu in gpus if not gpu.mig and gpu not in shared]
    resources = [f"gpus:{len(whole)}", *(f"{PREFIX}{gpu.index}:{gpu.memory >> 20}" for gpu in shared)]
    nodes = [devices.CONTROL, devices.UVM, *(kernel.gpu_node(g.minor) for g in shared if g.minor is not None)]
    allowed = [
        {"device": {"path": path}, "access": {"read": True, "write": True, "mknod": True}} for path in nodes
    ]
    if whole:
        yield f"--nvidia_gpu_devices={','.join(str(gpu.index) for gpu in whole)}"
    yield f"--resources={shlex.quote(';'.join(resources))}"
    yield f"--allowed_devices={shlex.quote(json.dumps({'allowed_devices': allowed}, separators=(',', ':')))}"
