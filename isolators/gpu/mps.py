"""Connects a task to the host's daemon of NVIDIA's Multi-Process Service, if its variables ask for that.

A client that cannot reach the daemon runs without MPS, and without its limits, and says nothing. So such a
task is refused.
"""

import errno
import os
import socket
from collections.abc import Mapping

from isolators.edits import Mount
from isolators.errors import Failure, Invalid
from isolators.gpu.driver.host_driver import driver_roots
from isolators.gpu.settings import GpuSettings

_VARIABLE, _USUAL_FOLDER = "CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"


def _has_daemon(folder: str) -> bool:
    # Anyone can make an entry in /tmp, and a link there must not bring another folder into the task.
    if os.path.islink(folder):
        return False
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as connection:
        return connection.connect_ex(f"{folder}/control") in (0, errno.EPROTOTYPE, errno.EAGAIN)


def pipe_folder(settings: GpuSettings, env: Mapping[str, str], *, has_hosts_ipc: bool) -> Mount:
    """Returns the mount of the daemon's folder, at the place where the task will look for it."""
    folders = (os.path.join(root, settings.mps_folder.lstrip("/")) for root in (*driver_roots(settings), "/"))
    if (folder := next(filter(_has_daemon, folders), None)) is None:
        raise Failure(
            f"the task's CUDA_MPS_ variables ask for MPS, and no daemon listens in {settings.mps_folder}",
            "Start `nvidia-cuda-mps-control -d`, set gpu.mps_folder, or leave the variables out.",
        )
    if not has_hosts_ipc:
        raise Invalid("a client of MPS needs the daemon's /dev/shm", "Give the task --ipc host.")
    if not (path := env.get(_VARIABLE, _USUAL_FOLDER)).startswith("/"):
        raise Invalid(f"{_VARIABLE} is not an absolute path", "Correct it, or leave it out.")
    return Mount(path, folder, options=("nosuid", "nodev", "noexec"))
