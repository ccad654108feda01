"""Sets up the accounts of GPU memory that accounts.h describes, and enters the memory that has no owner."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Sequence

from executor.simulator.scenario import SimulatedGpu
from isolators.base import linux
from isolators.errors import Failure

_FILE = "/proc/self/ns/time"
_CLONE_NEWTIME = 0x80
# These numbers are those of accounts.h.
_PIDFD_GETFD, _KEPT_BY_INIT = 438, 900
_CELLS_PER_GPU, _VALUE_BITS = 4 * 128 * 8, 42
_EXISTS, _OWNERLESS = 1, 2


def separate_from_machine() -> None:
    """Gives the caller's children a time namespace, and so accounts, of their own.

    On a kernel with no time namespaces, the simulated host works but no GPU memory can be allocated."""
    try:
        linux.unshare(_CLONE_NEWTIME)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise


def open_in_init(gpus: Sequence[SimulatedGpu]) -> None:
    """Opens the descriptor whose locks last as long as the simulated host. Only its init may call this."""
    if os.path.exists(_FILE):
        fd = os.open(_FILE, os.O_RDONLY)
        os.dup2(fd, _KEPT_BY_INIT, inheritable=False)
        os.close(fd)
        _write_ownerless(_KEPT_BY_INIT, gpus)


def publish_ownerless(gpus: Sequence[SimulatedGpu]) -> None:
    """Enters each GPU's `memory_used`, so that allocations inside a task's container meet it too."""
    if not os.path.exists(_FILE):
        return
    init = os.pidfd_open(1)
    fd = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, init, _KEPT_BY_INIT, 0)
    os.close(init)
    if fd < 0:
        raise Failure(
            f"cannot reach the simulated host's init: {os.strerror(ctypes.get_errno())}",
            "Run this as root, outside any task.",
        )
    _write_ownerless(fd, gpus)
    os.close(fd)


def _write_ownerless(fd: int, gpus: Sequence[SimulatedGpu]) -> None:
    for index, gpu in enumerate(gpus):
        _write_cell(fd, index * _CELLS_PER_GPU + _OWNERLESS, gpu.memory_used)
        _write_cell(fd, index * _CELLS_PER_GPU + _EXISTS, 1)


def _write_cell(fd: int, cell: int, value: int) -> None:
    def lock(kind: int, start: int, length: int) -> None:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))

    start, size = cell << _VALUE_BITS, 1 << _VALUE_BITS
    length = min(value, size - 1)
    if length:
        lock(fcntl.F_RDLCK, start, length)
    lock(fcntl.F_UNLCK, start + length, size - length)
