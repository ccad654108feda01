"""Calls into NVML. Any of them can hang, so they are made only in a child process."""

import ctypes
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import pynvml
from msgspec.structs import replace

from isolators.errors import Failure
from isolators.gpu import xids
from isolators.gpu.inventory import kernel
from isolators.gpu.inventory.confinement import hide_other_gpus
from isolators.gpu.model import BRANDS, SWITCH, Gpu, MigInstance

T = TypeVar("T")

BROKEN = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which an older pynvml does not name.
_RECOVERY_ACTION = 230


def _loadable(library: str) -> str:
    if "/" not in library or not os.statvfs(library).f_flag & os.ST_NOEXEC:
        return library
    # Nothing can be loaded from a noexec filesystem, but a copy in memory can.
    with open(library, "rb") as source, open(fd := os.memfd_create("nvml"), "wb", closefd=False) as copy:
        copy.write(source.read())
    return f"/proc/self/fd/{fd}"


def start(library: str, minors: Collection[int]) -> None:
    """Starts NVML on the GPUs with these minors, and leaves this process unable to open any other."""
    hide_other_gpus(minors)
    try:
        # pynvml asks for the library by SONAME, and so gets the one that is already loaded.
        ctypes.CDLL(_loadable(library))
        pynvml.nvmlInit()
    except (OSError, pynvml.NVMLError) as error:
        raise Failure(
            f"NVML does not start: {error}", "Check that nvidia-smi works on the host, and look in `dmesg`."
        ) from error


def optional(default: T, function: Callable[..., T], *arguments: Any) -> T:
    """Calls an NVML function that some GPUs and drivers lack, and returns `default` for those.

    An error that shows the GPU to be broken is still raised."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in BROKEN:
            raise
        return default


def driver_version() -> str:
    return str(pynvml.nvmlSystemGetDriverVersion())


def cuda_version(library: str) -> str:
    """Returns the CUDA version that the driver supports.

    NVML asks the first libcuda on the loader's path, which can be an image's compat driver. So the libcuda
    beside `library` is loaded beforehand."""
    with suppress(OSError):
        ctypes.CDLL(_loadable(os.path.join(os.path.dirname(library), "libcuda.so.1")))
    number = optional(0, pynvml.nvmlSystemGetCudaDriverVersion)
    return f"{number // 1000}.{number % 1000 // 10}"


def _pci(info: Any) -> str:
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


def memory_info(handle: Any) -> Any:
    """Returns a GPU's memory figures, or None if it has none.

    "Unknown Error" is raised too, since a GPU that has fallen off the bus often gives no other sign."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (*BROKEN, pynvml.NVML_ERROR_UNKNOWN):
            raise
        return None


def _memory(handle: Any) -> int:
    """Returns a GPU's total memory. A GPU that has none of its own, as in DGX Spark, shares the host's."""
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
            return kernel.host_memory()
    return info.total if (info := memory_info(handle)) else 0


def recovery_action(handle: Any) -> int:
    """Returns what the driver wants done about the GPU's faults so far. Before driver 570, only a bad
    row of memory shows."""
    fields = optional(None, pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS and fields[0].value.uiVal:
        return int(fields[0].value.uiVal)
    *_, is_pending, has_failed = optional((0, 0), pynvml.nvmlDeviceGetRemappedRows, handle)
    return xids.PENDING_REMAP if is_pending or has_failed else 0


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
                nvlink_peers=(),
            )


def _nvlink_peers(handle: Any) -> Iterator[str]:
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if optional(0, pynvml.nvmlDeviceGetNvLinkState, handle, link):
            kind = optional(None, pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                yield SWITCH
            elif remote := optional(None, pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
                yield _pci(remote)


def handle_of(minor: int) -> Any:
    """Returns NVML's handle of the GPU with this minor.

    For a GPU that fails to open, NVML 535 gives an error, which is raised. NVML 550 leaves the GPU out, and
    then the result is None."""
    problem = None
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if pynvml.nvmlDeviceGetMinorNumber(handle) == minor:
                return handle
        except pynvml.NVMLError as error:
            # An older NVML counts the GPUs that it may not open.
            problem = problem if error.value == pynvml.NVML_ERROR_NO_PERMISSION else error
    if problem:
        raise problem
    return None


def describe(handle: Any, known: Gpu) -> list[Gpu]:
    """Returns a board as NVML describes it, followed by its MIG instances."""
    pci = known.pci or _pci(pynvml.nvmlDeviceGetPciInfo(handle))
    brand = optional(0, pynvml.nvmlDeviceGetBrand, handle)
    persistence = optional(None, pynvml.nvmlDeviceGetPersistenceMode, handle)
    gpu = Gpu(
        index=known.index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        minor=known.minor,
        model=optional(known.model, pynvml.nvmlDeviceGetName, handle),
        pci=pci,
        memory=_memory(handle),
        compute_capability="{}.{}".format(
            *optional((0, 0), pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        ),
        brand=BRANDS[brand if brand < len(BRANDS) else 0],
        numa_node=kernel.numa_node(pci),
        mig_enabled=bool(optional([0], pynvml.nvmlDeviceGetMigMode, handle)[0]),
        fabric_ready=_fabric_ready(handle),
        persistence_mode=None if persistence is None else bool(persistence),
        nvlink_peers=tuple(_nvlink_peers(handle)),
    )
    return [gpu, *(_mig_instances(handle, gpu) if gpu.mig_enabled else ())]
