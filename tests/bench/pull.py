"""`gpuexec image pull` beside `docker pull`: 2 GB in 8 gzip layers, from a registry on this machine."""

import io
import shutil
import tarfile
from pathlib import Path
from statistics import median

from support import images
from support.services import Dockerd, Registry

from bench.common import Figure, booted
from bench.layers import pulled

LAYERS, LAYER_BYTES, RUNS = 8, 250_000_000, 3


def layer(number):
    """The machine's own libraries, which compress as an image's do."""
    files = [
        p for p in sorted(Path("/usr/lib").glob("*-linux-gnu/**/*")) if p.is_file() and not p.is_symlink()
    ]
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for index, path in enumerate(files * 100):
            if (room := LAYER_BYTES - data.tell()) <= 0:
                break
            info, content = images.entry(f"layer{number}/{index}", path.read_bytes()[:room])
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


def measure(workspace, _):
    with booted(workspace) as host:
        docker, times = Dockerd(host), []
        image = Registry(host, 5000).push_layers("big", list(map(layer, range(LAYERS))))
        for layout in host.folder.glob("layout-*"):
            shutil.rmtree(layout)
        ours = "gpuexec", "image", "pull", image
        for _ in range(RUNS):
            first = pulled(host, *ours)
            host.output("gpuexec", "image", "rm", image)
            times.append((first, pulled(host, "/usr/bin/docker", "pull", image)))
            docker("rmi", image)
        first, second = map(median, zip(*times, strict=True))
        yield Figure("pull and unpack 2 GB", "s", first, "docker pull", second, most_ratio=0.7)
        yield Figure("memory of that pull", "MiB", pulled(host, *ours, weigh=True), most=150)
