"""NVIDIA's own libcuda and MPS daemon, which scripts/test unpacks, for the simulator to run."""

import shutil
import subprocess
from pathlib import Path

from support import eventually, need
from support.nvml import add_its_libc

_LAB = Path(__file__).parents[2] / ".lab/cuda/550"

OUT_OF_MEMORY = "cuMemAlloc failed with CUDA error 2"


def real_cuda():
    """The keys of a scenario that has the real libcuda, NVML, nvidia-smi and MPS: `boot(**real_cuda())`."""
    need(_LAB.is_dir(), "Debian's libcuda 550")
    return {"real_nvml": str(_LAB.resolve())}


def cuda_rootfs(rootfs):
    """Returns a copy of the tests' rootfs in which the real libraries load. Tests share it."""
    copy = rootfs.with_name("cuda-rootfs")
    if not copy.exists():
        add_its_libc(shutil.copytree(rootfs, copy, symlinks=True))
    return copy


class MpsDaemon:
    """The real MPS control daemon, as root on a host of `real_cuda`. It ends with the host, or at `stop`.

    A simulated host shares the machine's /dev/shm, where MPS makes files, so it gets an empty one meanwhile.
    It shares /tmp too, which is why `pipes` is not NVIDIA's default of /tmp/nvidia-mps."""

    def __init__(self, host, pipes="/run/nvidia-mps"):
        self._host, self.pipes = host, pipes
        self.env = {"CUDA_MPS_PIPE_DIRECTORY": pipes, "CUDA_MPS_LOG_DIRECTORY": "/run/nvidia-mps-logs"}
        """The variables by which a client on the host finds the daemon."""
        host.output("mkdir", "-p", *self.env.values())
        host.output("mount", "-t", "tmpfs", "shm", "/dev/shm")
        self._process = host.spawn(
            "nvidia-cuda-mps-control",
            "-f",
            env=self.env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        eventually(host.path(f"{pipes}/control").exists, "the MPS daemon's socket")

    def ask(self, command):
        return self._host.output("nvidia-cuda-mps-control", input=f"{command}\n", env=self.env)

    def clients(self):
        """Returns the PIDs, on the host, of the processes that have a context through MPS."""
        return {int(line.split()[0]) for line in self.ask("ps").splitlines()[1:]}

    def stop(self):
        self.ask("quit")
        self._process.communicate(timeout=60)
        self._host.output("umount", "--lazy", "/dev/shm")
