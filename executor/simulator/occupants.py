"""Starts and ends the processes that use a simulated GPU without gpuexec's knowledge."""

import os
import re
import select
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from executor.simulator import compiler, kernel
from executor.simulator.scenario import Scenario
from isolators.base.units import Size
from isolators.errors import Failure

_FOLDER = kernel.CONTROL / "occupants"
_END_SECONDS = 10


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,63}", name, re.ASCII):
        raise ValueError(f"{name!r} is not a program's name")
    return name


def start(
    scenario: Scenario, gpu: int, memory: Size, *, name: str, graphics: bool, percent: int, uid: int
) -> int:
    """Starts a process that holds `memory` of a GPU until it is killed, and returns its PID."""
    if scenario.boards[gpu].health != "healthy":
        raise Failure(f"GPU {gpu} is {scenario.boards[gpu].health}", f"Run `gpuexec-sim heal {gpu}` first.")
    program = _FOLDER / str(gpu) / name
    if not program.exists():
        kernel.write(program, compiler.build_occupant(scenario), 0o755)
    process = subprocess.Popen(
        [program, str(gpu), str(int(memory)), "graphics" if graphics else "compute", str(percent)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        user=uid,
        start_new_session=True,
    )
    assert process.stdout
    with process.stdout:
        if not process.stdout.readline():
            process.wait()
            raise Failure(f"GPU {gpu} does not have {memory} free", "Ask for less.")
    return process.pid


def end_all(gpu: int) -> None:
    """Kills the processes that `start` has left on a GPU, and waits until their memory is free."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (folder / "exe").readlink().parent == _FOLDER / str(gpu):
                process = os.pidfd_open(int(folder.name))
                signal.pidfd_send_signal(process, signal.SIGKILL)
                select.select([process], [], [], _END_SECONDS)
                os.close(process)
