"""NVIDIA's own NVML, which scripts/test unpacks, for the simulator to run."""

import json
import os
from pathlib import Path

from support import images, need

_LAB = Path(__file__).parents[2] / ".lab/nvml"


def real_nvml(series):
    """The keys of a scenario that runs it."""
    need((_LAB / series).is_dir(), f"Debian's NVML {series}")
    return {"real_nvml": str((_LAB / series).resolve())}


def add_its_libc(rootfs):
    """The parts of glibc that it is linked against, and that the small test image lacks."""
    for name in ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libm.so.6"):
        path = f"/lib/{os.uname().machine}-linux-gnu/{name}"
        images.put(rootfs, path, Path(path).read_bytes())
    return rootfs


def held_gpus(host):
    """The GPUs that some process of the simulated host has opened through NVML."""
    holders = host.path("/run/gpuexec-simulator/holders").stat()
    file = f"{os.major(holders.st_dev):02x}:{os.minor(holders.st_dev):02x}:{holders.st_ino}"
    locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
    return {gpu for *_, at, first, last in locks if at == file for gpu in range(int(first), int(last) + 1)}


_ASK = """import ctypes, json, sys
from pynvml import *
nvmlInit()
gpu = nvmlDeviceGetHandleByIndex(int(sys.argv[1]))
try:
    print(json.dumps(eval(sys.argv[2])))
except NVMLError as error:
    print(json.dumps(type(error).__name__))"""


def ask_nvml(host, gpu, expression, under=()):
    """Evaluates an expression of pynvml's names and `gpu` on the host. An NVML error gives its class's name."""
    return json.loads(host.output(*under, "python", "-c", _ASK, gpu, expression))


def gpu_processes(host, gpu, kind="Compute"):
    """Maps the PID of each process that NVML lists on a GPU to its memory in MiB."""
    listed = f"nvmlDeviceGet{kind}RunningProcesses(gpu)"
    return dict(ask_nvml(host, gpu, f"[[p.pid, p.usedGpuMemory >> 20] for p in {listed}]"))


def used_mib(host, gpu):
    return ask_nvml(host, gpu, "nvmlDeviceGetMemoryInfo(gpu).used >> 20")
