"""A warm `gpuexec run`, beside the last release and Docker with NVIDIA's toolkit; the driver volume's look-up."""

import json
import os
import shutil
import sys
from collections import defaultdict
from statistics import median

from support import images
from support.nvml import real_nvml
from support.services import Dockerd

from bench.common import Figure, booted, inside

ROUNDS, RUNS = 20, 2
TOOLKIT = "nvidia-container-runtime", "nvidia-ctk", "nvidia-cdi-hook"
# The task fails unless it has one GPU and the driver's NVML, wherever that has been put.
TASK = (
    *("sh", "-c"),
    "set -- /dev/nvidia[0-9]; [ $# = 1 -a -c $1 ] && for f in /usr/l*/*/libnvidia-ml.so.1 "
    "/usr/local/nvidia/lib64/libnvidia-ml.so.1; do [ -f $f ] && exit; done",
)
_CONFIG = """
[nvidia-container-runtime]
mode = "{mode}"
runtimes = ["runc"]
[nvidia-ctk]
path = "{ctk}"
"""


def docker_with_the_toolkit(host, archive):
    """Returns a `docker run` line for each of the toolkit's modes, or none if the toolkit is not on the PATH."""
    runtime, ctk, hook = programs = list(map(shutil.which, TOOLKIT))
    if not all(programs):
        print(f"Docker with NVIDIA's toolkit is left out: it needs {', '.join(TOOLKIT)} on the PATH")
        return {}
    runtimes = {}
    for mode in "jit-cdi", "cdi":
        config = images.put(host.folder, f"{mode}.toml", _CONFIG.format(mode=mode, ctk=ctk))
        script = f'#!/bin/sh\nNVIDIA_CTK_CONFIG_FILE_PATH={config} exec {runtime} "$@"\n'
        runtimes[mode] = {"path": str(images.put(host.folder, f"nvidia-{mode}", script))}
    host.output(ctk, "cdi", "generate", f"--nvidia-cdi-hook-path={hook}", "--output=/etc/cdi/nvidia.yaml")
    image = Dockerd(host, json.dumps({"runtimes": runtimes}))("load", "-qi", archive).split()[-1]
    run = "/usr/bin/docker", "run", "--rm", "--network=host", "-eNVIDIA_VISIBLE_DEVICES=0"
    names = {"jit-cdi": "Docker with NVIDIA's toolkit", "cdi": "the same with a CDI spec made beforehand"}
    return {name: (*run, f"--runtime={mode}", image, *TASK) for mode, name in names.items()}


def warm_launches(workspace, base_layer):
    """Each has a host of its own, with its own defaults and none of the others' daemons."""
    scenario = {"gpus": 8, **real_nvml("550")}
    with (
        booted(workspace, **scenario) as host,
        booted(workspace, **scenario) as other,
        booted(workspace, **scenario) as dockers,
    ):
        archive = images.docker_archive(workspace / "image.tar", [base_layer])
        run = "run", "--image", archive, "--gpus", "1", "--", *TASK
        lines = {
            "ours": (host, ("gpuexec", *run)),
            "the last release": (other, (os.environ["RELEASED"], *run)),
        }
        lines |= {name: (dockers, line) for name, line in docker_with_the_toolkit(dockers, archive).items()}
        times = defaultdict(list)
        for _ in range(ROUNDS):
            for name, (where, line) in lines.items():
                times[name] += inside(where, "commands", RUNS, 0.3, line)[0]
    ours = median(times.pop("ours")) * 1000
    for name, each in times.items():
        yield Figure("a warm `gpuexec run`", "ms", ours, name, median(each) * 1000, most_ratio=1)


def measure(workspace, base_layer):
    yield from warm_launches(workspace, base_layer)
    with booted(workspace) as host:
        host.output("gpuexec", "driver", "build")
        floor = sys.executable, "-c", "import msgspec, os; os._exit(0)"
        calls = inside(
            host, "commands", 60, 0, floor, ("gpuexec-runtime", "--version"), ("runc", "--version")
        )
        python, wrapped, plain = (median(each) * 1000 for each in calls)
        yield Figure("Python and msgspec alone", "ms", python)
        yield Figure("a call through gpuexec-runtime", "ms", wrapped, "runc", plain)
        [listing] = inside(host, "commands", 300, 0, ("ldconfig", "-p"))
        located = median(inside(host, "locate", 300)) * 1000
        yield Figure(
            "locate and verify the driver", "ms", located, "ldconfig -p", median(listing) * 1000, most=5
        )
