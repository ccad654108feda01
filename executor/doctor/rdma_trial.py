"""Tries the RDMA devices that a task was given. The GPU check runs this file's text inside a task.

With the argument `nodes` it needs no library. With `verbs` it needs libibverbs and the devices' providers.
"""

import ctypes
import glob
import mmap
import os
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

LIBRARY = "libibverbs.so.1"
# This is more than the kernel's usual limit on locked memory.
_MEBIBYTES = 64
_LOCAL_AND_REMOTE_WRITE = 1 | 2


def _open_nodes(names: list[str]) -> None:
    nodes = sorted(glob.glob("/dev/infiniband/uverbs*"))
    if len(nodes) != len(names):
        sys.exit(f"the task should have a node for each of {names}, but has {nodes}")
    for node in nodes:
        try:
            os.close(os.open(node, os.O_RDWR))
        except OSError as error:
            sys.exit(f"cannot open {node}: {error.strerror}")
    print(f"opened {', '.join(names)}")


def _register_memory(names: list[str]) -> None:
    verbs = ctypes.CDLL(LIBRARY, use_errno=True)

    def call(name: str, result: Any, *arguments: object) -> Any:
        function = getattr(verbs, name)
        function.restype = result
        if not (answer := function(*arguments)):
            sys.exit(f"{name} failed: {os.strerror(ctypes.get_errno())}")
        return answer

    count = c_int()
    listed = call("ibv_get_device_list", POINTER(c_void_p), byref(count))
    devices = [c_void_p(address) for address in listed[: count.value]]
    by_name = {call("ibv_get_device_name", c_char_p, device).decode(): device for device in devices}
    if sorted(by_name) != sorted(names):
        sys.exit(f"libibverbs should list {names}, but lists {list(by_name)}. Is ibverbs-providers missing?")
    memory = mmap.mmap(-1, _MEBIBYTES << 20)
    start, size = byref(ctypes.c_char.from_buffer(memory)), c_size_t(len(memory))
    for name in names:
        context = c_void_p(call("ibv_open_device", c_void_p, by_name[name]))
        domain = c_void_p(call("ibv_alloc_pd", c_void_p, context))
        region = c_void_p(call("ibv_reg_mr", c_void_p, domain, start, size, _LOCAL_AND_REMOTE_WRITE))
        verbs.ibv_dereg_mr(region)
        print(f"{name} registered {_MEBIBYTES} MiB")


if __name__ == "__main__":
    trial = {"nodes": _open_nodes, "verbs": _register_memory}[sys.argv[1]]
    trial(os.environ["GPUEXEC_RDMA"].split(","))
