"""`gpuexec run` beside `docker run`, and the driver volume's look-up."""

import sys
from statistics import median

from support import images
from support.services import Dockerd

from bench.common import Figure, booted, inside


def measure(workspace, base_layer):
    with booted(workspace) as host:
        docker, archive = Dockerd(host), images.docker_archive(host.folder / "image.tar", [base_layer])
        image = docker("load", "-qi", archive).split()[-1]
        host.output("gpuexec", "driver", "build")
        volume = host.json("driver", "show")["path"]
        devices = [
            f"--device=/dev/{name}" for name in ("nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
        ]
        driver = (
            f"--volume={volume}:/usr/local/nvidia:ro",
            "-eLD_LIBRARY_PATH=/usr/local/nvidia/lib64",
        )
        task = "/usr/local/nvidia/bin/nvidia-smi"
        ours = "gpuexec", "run", "--image", archive, "--gpus", "1", "--", task
        theirs = "/usr/bin/docker", "run", "--rm", "--network=host", *devices, *driver, image, task
        times = [median(each) * 1000 for each in inside(host, "commands", 40, 0.3, ours, theirs)]
        yield Figure("gpuexec run", "ms", times[0], "docker run", times[1], most_ratio=0.6)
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
