"""Calls into NVML. Any of them can hang, so they are made only in a child process."""

import ctypes
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, TypeVar

from msgspec.structs import replace

from isolators.errors import Failure
from isolators.gpu import kernel
from isolators.gpu.binding import pynvml
from isolators.gpu.model import BRANDS, Gpu, Link, MigInstance

T = TypeVar("T")

_PCIE_LEVELS = {0: "BOARD", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_SWITCH = "switch"
BROKEN = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def _loadable(library: str) -> str:
    if "/" not in library or not os.statvfs(library).f_flag & os.ST_NOEXEC:
        return library
    # Nothing can be loaded from a noexec filesystem, but a copy in memory can.
    with open(library, "rb") as source, open(fd := os.memfd_create("nvml"), "wb", closefd=False) as copy:
        copy.write(source.read())
    return f"/proc/self/fd/{fd}"


def start(library: str) -> None:
    try:
        # pynvml asks for the library by SONAME, and so gets the one that is already loaded.
        ctypes.CDLL(_loadable(library))
        pynvml.nvmlInit()
    except (OSError, pynvml.NVMLError) as error:
        raise Failure(
            f"NVML does not start: {error}", "Check that nvidia-smi works on the host, and look in `dmesg`."
        ) from error


def optional(default: T, function: Callable[..., T], *arguments: Any) -> T:
    """For facts that some GPUs and drivers do not have."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in BROKEN:
            raise
        return default


def driver_version() -> str:
    return str(pynvml.nvmlSystemGetDriverVersion())


def cuda_version() -> str:
    number = optional(0, pynvml.nvmlSystemGetCudaDriverVersion)
    return f"{number // 1000}.{number % 1000 // 10}"


def count() -> int:
    return int(pynvml.nvmlDeviceGetCount())


def _pci(info: Any) -> str:
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


def memory_info(handle: Any) -> Any:
    """A GPU that has fallen off the bus often gives only "Unknown Error", and this call shows it."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (*BROKEN, pynvml.NVML_ERROR_UNKNOWN):
            raise
        return None


def _memory(handle: Any) -> int:
    return info.total if (info := memory_info(handle)) else 0


def _fabric_ready(handle: Any) -> bool:
    if not hasattr(pynvml, "c_nvmlGpuFabricInfo_t"):
        return True
    info = pynvml.c_nvmlGpuFabricInfo_t()
    optional(None, pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(info))
    if info.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return True
    return bool(info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status == pynvml.NVML_SUCCESS)


def _mig_instances(handle: Any, parent: Gpu) -> Iterator[Gpu]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if (part := optional(None, pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)) is not None:
            ids = pynvml.nvmlDeviceGetGpuInstanceId(part), pynvml.nvmlDeviceGetComputeInstanceId(part)
            yield replace(
                parent,
                uuid=pynvml.nvmlDeviceGetUUID(part),
                model=optional(parent.model, pynvml.nvmlDeviceGetName, part),
                memory=_memory(part),
                mig_enabled=False,
                mig=MigInstance(parent.uuid, index, *ids),
                fabric_ready=True,
            )


def describe(index: int) -> list[Gpu]:
    """Returns the GPU and its MIG instances; nothing if it is not this process's to use."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = optional(None, pynvml.nvmlDeviceGetPciInfo, handle)
        brand = optional(0, pynvml.nvmlDeviceGetBrand, handle)
        gpu = Gpu(
            index=index,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            minor=pynvml.nvmlDeviceGetMinorNumber(handle),
            model=optional("", pynvml.nvmlDeviceGetName, handle),
            pci=_pci(pci) if pci else "",
            memory=_memory(handle),
            compute_capability="{}.{}".format(
                *optional((0, 0), pynvml.nvmlDeviceGetCudaComputeCapability, handle)
            ),
            brand=BRANDS[brand if brand < len(BRANDS) else 0],
            numa_node=kernel.numa_node(_pci(pci)) if pci else None,
            mig_enabled=bool(optional([0], pynvml.nvmlDeviceGetMigMode, handle)[0]),
            fabric_ready=_fabric_ready(handle),
        )
        return [gpu, *(_mig_instances(handle, gpu) if gpu.mig_enabled else ())]
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return []
        return [Gpu(index=index, fault=f"NVML says: {error}")]


def _nvlink_peers(handle: Any) -> Counter[str]:
    peers = Counter[str]()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if optional(0, pynvml.nvmlDeviceGetNvLinkState, handle, link):
            kind = optional(None, pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                peers[_SWITCH] += 1
            elif remote := optional(None, pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
                peers[_pci(remote)] += 1
    return peers


def links(gpus: Sequence[Gpu]) -> Iterator[Link]:
    handles = {gpu.uuid: pynvml.nvmlDeviceGetHandleByIndex(gpu.index) for gpu in gpus}
    peers = {uuid: _nvlink_peers(handle) for uuid, handle in handles.items()}
    for a, b in combinations(gpus, 2):
        level = optional(-1, pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a.uuid], handles[b.uuid])
        switched = min(peers[a.uuid][_SWITCH], peers[b.uuid][_SWITCH])
        same_node = a.numa_node is not None and a.numa_node == b.numa_node
        pcie = _PCIE_LEVELS.get(level, "NODE" if same_node else "SYS")
        yield Link(a.uuid, b.uuid, pcie, peers[a.uuid][b.pci] + switched)
