"""NVIDIA's own NVML, which scripts/test unpacks, for the simulator to run."""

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
