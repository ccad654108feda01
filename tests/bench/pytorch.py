"""The unpacker on a real PyTorch, as `pip install torch` leaves it with its CUDA libraries, in one gzip layer."""

import shutil
from pathlib import Path

from support.services import Dockerd
from support.storage import storage

from bench.common import Figure, booted
from bench.layers import docker_pull, first_launch, layout_of, pulled, tar_of

TREE = Path(__file__).parents[2] / ".lab/torch"


def measure(workspace, base_layer):
    files = [path for path in TREE.rglob("*") if path.is_file()]
    name = f"PyTorch, {sum(path.stat().st_size for path in files) / 1e9:.1f} GB in {len(files)} files"
    with booted(workspace) as host:
        docker, layout = Dockerd(host), layout_of(host.folder / "layout", base_layer, lambda _: tar_of(TREE))
        host.output("gpuexec", "driver", "build")
        with storage(host, layout) as served:
            ours = first_launch(host, served.image)
            yield Figure(name, "s", ours, "docker pull", docker_pull(host, docker, served.image))
        layer = max(layout.glob("blobs/*/*"), key=lambda path: path.stat().st_size)
        (target := host.folder / "untarred").mkdir()
        yield Figure(
            name,
            "s",
            ours,
            "tar -xz, which verifies nothing",
            pulled(host, "tar", "-xzf", layer, "-C", target),
        )
        shutil.rmtree(target), shutil.rmtree(layout)
