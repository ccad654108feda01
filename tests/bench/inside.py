"""Timings that are taken inside the simulated host, so that entering it is not counted. Prints seconds."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

REAL_DRIVERS_EXTRA_LIBRARIES = 30


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def commands(runs, pause, *argvs):
    """They take turns, so that a slow moment costs each alike. The first round only warms up.
    In the pause, the kernel and the daemon finish with the one before."""

    def run(argv):
        time.sleep(pause)
        return timed(lambda: subprocess.run(argv, check=True, stdout=subprocess.DEVNULL))

    return list(zip(*[list(map(run, argvs)) for _ in range(runs + 1)][1:], strict=True))


def first_launches(runs, image, first, warm):
    """Before each round the image becomes a file that neither gpuexec nor the page cache has seen."""

    def round_():
        with open(image, "rb") as file:
            os.utime(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return [
            timed(lambda argv=argv: subprocess.run(argv, check=True, stdout=subprocess.DEVNULL))
            for argv in (first, warm)
        ]

    return list(zip(*[round_() for _ in range(runs + 1)][1:], strict=True))


def second_hosts(runs, file, state, pullers_state, argv):
    """Times a host's first launch from the shared store, its next one, and a launch on a host that has the layers.

    Before each round the host forgets the image, and the page cache forgets the file."""

    def run(folder, *words):
        env = os.environ | {"GPUEXEC_STATE_DIR": folder}
        time.sleep(0.2)
        return timed(lambda: subprocess.run(words, check=True, stdout=subprocess.DEVNULL, env=env))

    def round_():
        run(state, "gpuexec", "image", "gc", "--all")
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return [run(folder, *argv) for folder in (state, state, pullers_state)]

    return list(zip(*[round_() for _ in range(runs + 1)][1:], strict=True))


def first_lines(runs, argv):
    """The time until the command has printed a line. The first run only warms up."""

    def run():
        began = time.perf_counter()
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            return time.perf_counter() - began

    return [run() for _ in range(runs + 1)][1:]


def pad_driver():
    from executor.simulator.compiler import Markers
    from isolators.gpu.inventory import kernel

    version, markers = kernel.loaded_version(), Markers()
    for number in range(REAL_DRIVERS_EXTRA_LIBRARIES):
        path = Path(f"/usr/lib/{os.uname().machine}-linux-gnu/libnvidia-extra{number}.so.{version}")
        path.write_bytes(markers.library(f"libnvidia-extra{number}.so.1", version))


def locate(runs):
    from executor.config import state_folder
    from isolators.gpu.driver import locate
    from isolators.gpu.settings import GpuSettings

    return [timed(lambda: locate.locate(GpuSettings(), state_folder())) for _ in range(runs)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
