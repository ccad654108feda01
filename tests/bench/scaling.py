"""Ten times the work, beside the work itself."""

import json
from statistics import median

from support import images

from bench.common import Figure, booted, inside


def tenfold(host, what, size, command_for):
    small, large = (
        median(each) for each in inside(host, "commands", 7, 0.3, command_for(size), command_for(size * 10))
    )
    return Figure(f"{size * 10:,} {what}", "s", large, f"{size:,} take", small, most_ratio=12)


def measure(workspace, base_layer):
    with booted(workspace, gpus=40) as host:
        image = images.docker_archive(host.folder / "image.tar", [base_layer])

        def processes(count):
            job = {
                "image": str(image),
                "processes": [{"name": f"p{n}", "command": ["true"]} for n in range(count)],
            }
            return "gpuexec", "run", images.put(host.folder, f"{count}.json", json.dumps(job))

        def cold_run(name, layers):
            archive = images.docker_archive(host.folder / f"{name}.tar", [base_layer, *layers])
            script = 'export GPUEXEC_STATE_DIR=$(mktemp -dp .); exec gpuexec run --image "$0" -- true'
            return "sh", "-c", script, archive

        def layer(folder, count):
            return images.tar_of(
                *(images.entry(f"{folder}/{n // 100}/{n}", "x" * 1000) for n in range(count))
            )

        def tasks(count):
            return (
                "sh",
                "-c",
                f"seq {count} | xargs -P {count} -I@ gpuexec run --image {image} --gpus 1 -- nvidia-smi",
            )

        yield tenfold(host, "processes", 50, processes)
        yield tenfold(host, "layers", 12, lambda n: cold_run(f"layers{n}", [layer(k, 200) for k in range(n)]))
        yield tenfold(host, "files", 10_000, lambda n: cold_run(f"files{n}", [layer("f", n)]))
        yield tenfold(host, "concurrent tasks", 4, tasks)
