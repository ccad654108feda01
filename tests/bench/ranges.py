"""A first launch of an image that is one large layer, from a registry that limits each connection."""

import shutil
from statistics import median

from support.services import Dockerd
from support.storage import storage

from bench.common import Figure, booted
from bench.layers import docker_pull, first_launch, layout_of, libraries

SIZE, RATE, STARVED_RATE, RUNS = 400_000_000, 25e6, 1e6, 3


def one_layer(folder, base_layer, size):
    return layout_of(folder, base_layer, lambda so_far: libraries(lambda: so_far() < size))


def limited(exchange):
    exchange.rate = RATE


def one_in_eight_starved(exchange):
    exchange.rate = STARVED_RATE if exchange.number % 8 == 7 else RATE


def measure(workspace, base_layer):
    with booted(workspace) as host:
        docker, layout = Dockerd(host), one_layer(host.folder / "layout", base_layer, SIZE)
        host.output("gpuexec", "driver", "build")
        with storage(host, layout, limited) as even, storage(host, layout, one_in_eight_starved) as uneven:
            times = [
                (
                    first_launch(host, even.image),
                    first_launch(host, uneven.image),
                    docker_pull(host, docker, even.image),
                )
                for _ in range(RUNS)
            ]
            ours, starved, theirs = map(median, zip(*times, strict=True))
            yield Figure("first launch of a 400 MB layer", "s", ours, "docker pull", theirs, most_ratio=0.25)
            yield Figure("the same with 1 in 8 starved", "s", starved, "none starved", ours, most_ratio=1.5)
            yield Figure("memory of that launch", "MiB", first_launch(host, even.image, weigh=True), most=150)
        shutil.rmtree(layout)
        with storage(host, one_layer(layout, base_layer, 10 * SIZE), limited) as large:
            yield Figure(
                "memory with a 4 GB layer", "MiB", first_launch(host, large.image, weigh=True), most=150
            )
