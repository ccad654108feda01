"""Runs one kernel through the CUDA driver API and checks its result. It needs nothing but libcuda.

The GPU check runs this file's text inside a task. The kernel is PTX, so the driver's own compiler
libraries must load too.
"""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p

THREADS = 256
SQUARES = b"""
.version 6.3
.target sm_50
.address_size 64
.visible .entry squares(.param .u64 out) {
    .reg .u32 thread, square;
    .reg .u64 base, address;
    ld.param.u64 base, [out];
    cvta.to.global.u64 base, base;
    mov.u32 thread, %tid.x;
    mul.lo.u32 square, thread, thread;
    mad.wide.u32 address, thread, 4, base;
    st.global.u32 [address], square;
    ret;
}
"""


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if not hasattr(cuda, name):
            sys.exit(f"this libcuda has no {name}")
        if error := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {error}")

    count, device, memory = c_int(), c_int(), c_uint64()
    context, module, kernel = c_void_p(), c_void_p(), c_void_p()
    results = (c_uint32 * THREADS)()
    size = c_size_t(ctypes.sizeof(results))

    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    call("cuDeviceGet", byref(device), 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", byref(module), SQUARES)
    call("cuModuleGetFunction", byref(kernel), module, b"squares")
    call("cuMemAlloc_v2", byref(memory), size)
    parameters = (c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", results, memory, size)
    if list(results) != [thread * thread for thread in range(THREADS)] or count.value != 1:
        sys.exit(f"wrong result: {count.value} devices, squares {list(results)[:8]}")
    print(f"{THREADS} threads gave the right squares, and CUDA sees one device")


if __name__ == "__main__":
    main()
