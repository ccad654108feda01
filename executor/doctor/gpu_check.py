"""Tries a host's real GPUs, with tasks that use a GPU from an image that holds no driver, and writes a
report.

The check installs nothing, needs no network and changes no GPU setting. Its tasks take leases like any other,
so a GPU that is in use is left alone.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from executor import __version__
from executor.config import Config, ConfigFlags, load_config
from executor.doctor import cuda_kernel, driverless, fabric, rdma_trial
from executor.doctor.host import Doctor
from isolators.base import storage
from isolators.errors import step
from isolators.gpu import report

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
_PAST_ITS_SHARE = """
import ctypes, sys, time
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
def allocate(gib):
    return cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(int(gib * 2**30)))
if error := cuda.cuInit(0) or cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) or allocate(0.25):
    sys.exit(f"CUDA error {error} within the share")
time.sleep(3)
print("within its share, it runs", flush=True)
if allocate(2) == 2:
    sys.exit(print("the driver refuses more"))
time.sleep(10)
sys.exit("it has kept more than its share for 10 s")
"""
_KILLED = 137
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


def _run(name: str, arguments: Sequence[str], killed_after: str | None = None) -> Check:
    """Runs one task, which passes if it exits 0, or if it is killed once it has printed `killed_after`."""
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
        output, code = result.stdout.decode(errors="replace"), result.returncode
        passed = code == 0 or bool(code == _KILLED and killed_after and killed_after in output)
    except subprocess.TimeoutExpired:
        passed, output = False, f"the task did not end within {_TASK_SECONDS} s"
    return Check(name, passed, round(time.monotonic() - began, 2), output[-_OUTPUT_KEPT:].strip())


def _has_verbs_library() -> bool:
    try:
        ctypes.CDLL(rdma_trial.LIBRARY)
    except OSError:
        return False
    return True


def _try_rdma(config_flags: Sequence[str], image: driverless.Driverless) -> Iterator[Check]:
    flags, trial = [*config_flags, "--rdma=all"], Path(rdma_trial.__file__).read_text()
    in_image = [*flags, *image.flags, "--", image.python, "-Sc", trial, "nodes"]
    yield _run("a task opens its RDMA devices", in_image)
    if _has_verbs_library():
        # With no image, the task has the host's own library and its providers.
        on_host = [*flags, "--workdir=/", "--", sys.executable, "-c", trial, "verbs"]
        yield _run("libibverbs registers memory with each RDMA device", on_host)


def _run_tasks(config: Config, config_flags: Sequence[str]) -> Iterator[Check]:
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
        share = [*config_flags, *image.flags, "--gpu-memory=2g", "--", image.python, "-Sc", _PAST_ITS_SHARE]
        yield _run("a task cannot keep more than its share of a GPU", share, "within its share, it runs")
        if fabric.offered_adapters(config) and config.filesystem.network != "none":
            yield from _try_rdma(config_flags, image)


def _ask_doctor(doctor: Doctor) -> Check:
    began, findings = time.monotonic(), doctor.examine()
    lines = []
    for finding in findings:
        line = f"{finding.status:<9}{finding.check:<11}{finding.detail}"
        lines.append(f"{line}. {finding.remedy}" if finding.remedy else line)
    passed = all(finding.status != "fault" for finding in findings)
    return Check("doctor finds no fault", passed, round(time.monotonic() - began, 2), "\n".join(lines))


def check_gpus(config_flags: ConfigFlags, state_dir: str, path: str, show: Callable[[Check], None]) -> bool:
    """Runs every check, writes the report to `path`, and returns whether all of them passed.

    `show` is given each check as soon as it is done."""
    config = load_config(config_flags)
    doctor = Doctor(config, state_dir)
    checks = [_ask_doctor(doctor)]
    show(checks[0])
    with step("run the checks"):
        for check in _run_tasks(config, [f"--config={layer}" for layer in config_flags or ()]):
            checks.append(check)
            show(check)
    with step(f"write {path}"):
        host = report.describe_host(config.gpu, state_dir, doctor.driver, doctor.inventory)
        document = {"format": storage.FORMAT, "gpuexec": __version__, "checks": checks, report.KEY: host}
        storage.write_atomically(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    return all(check.passed for check in checks)
