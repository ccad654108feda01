"""A first run on real hardware: tasks that use a GPU from an image that holds no driver.

It installs nothing, needs no network and changes no GPU setting. Its tasks take leases like any other, so a
GPU that is in use is left alone.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from executor.doctor import cuda_kernel, driverless

_TASK_SECONDS = 300
_OUTPUT_KEPT = 4000
_ONLY_THE_GRANT = """
import os, re, subprocess, sys
listed = subprocess.run(["nvidia-smi", "-L"], stdout=subprocess.PIPE, text=True)
print(listed.stdout, end="")
granted, boards = os.environ["NVIDIA_VISIBLE_DEVICES"], re.findall(r"(?m)^GPU [0-9]+:", listed.stdout)
if listed.returncode or len(boards) != 1 or granted not in listed.stdout:
    sys.exit(f"nvidia-smi should list {granted} alone")
"""
_WITH_NO_ENVIRONMENT = "import os, sys; os.execve(sys.executable, [sys.executable, '-Sc', sys.argv[1]], {})"
_NOTHING = """
import glob, sys
if found := glob.glob("/dev/nvidia*") + glob.glob("/usr/local/nvidia/*"):
    sys.exit(f"the task has {found}")
"""


class Check(Struct, frozen=True):
    """One step's verdict, with the end of what it printed."""

    name: str
    passed: bool
    seconds: float
    output: str


def _run(name: str, arguments: Sequence[str]) -> Check:
    began = time.monotonic()
    try:
        result = subprocess.run(
            [sys.executable, "-Pm", "executor", "run", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TASK_SECONDS,
            check=False,
        )
        passed, output = result.returncode == 0, result.stdout.decode(errors="replace")
    except subprocess.TimeoutExpired:
        passed, output = False, f"the task did not end within {_TASK_SECONDS} s"
    return Check(name, passed, round(time.monotonic() - began, 2), output[-_OUTPUT_KEPT:].strip())


def run_tasks(config_flags: Sequence[str]) -> Iterator[Check]:
    kernel = Path(cuda_kernel.__file__).read_text()
    tasks = {
        "nvidia-smi lists only the granted GPU": ("1", _ONLY_THE_GRANT),
        "a CUDA kernel runs, with no variable to find the driver by": ("1", _WITH_NO_ENVIRONMENT, kernel),
        "a task with no grant has no driver and no node": ("0", _NOTHING),
    }
    with tempfile.TemporaryDirectory(prefix="gpuexec-check-", dir="/var/tmp") as folder:
        image = driverless.make(Path(folder, "root"))
        for name, (gpus, *script) in tasks.items():
            yield _run(
                name, [*config_flags, *image.flags, f"--gpus={gpus}", "--", image.python, "-Sc", *script]
            )
