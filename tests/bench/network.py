"""A private network's speed with each router, beside that of Docker's bridge."""

import subprocess
from pathlib import Path
from statistics import median

from support import images, routers
from support.services import BridgedDockerd

from bench.common import Figure, booted

RUNS, MEGABYTES, CLIENTS = 5, 2000, 500
# Both kinds of container reach the host at the bridge's address.
BRIDGE = "172.17.0.1"
DOCKER_RUN = "/usr/bin/docker", "run", "--rm", "--cgroup-parent=/"


def _typical(host, *command):
    return median(float(host.output(*command)) for _ in range(RUNS))


def _figures(host, router, program, archive, docker, image):
    """Yields the figures of the router that the host now chooses, each measured beside Docker's."""
    ours = "gpuexec", "run", "--network=private"
    server = host.spawn(*ours, "-p", "9001:80", archive, "/traffic", "serve", 80)
    assert server.stdout.readline() == "ready\n" and list(routers.running(host).values()) == [router]
    container = docker("inspect", "-f", "{{.NetworkSettings.IPAddress}}", "server").strip()
    for name, unit, verb, amount in (
        ("into a published port", "Gbit/s", "send", MEGABYTES),
        (f"{CLIENTS} connections at once to a published port", "ms", "burst", CLIENTS),
    ):
        for source, address, peer, peers_port in (
            ("", BRIDGE, "Docker's bridge", (container, 80)),
            (", from the loopback", "127.0.0.1", "Docker's proxy", ("127.0.0.1", 9002)),
        ):
            figure = _typical(host, program, verb, address, 9001, amount)
            theirs = _typical(host, program, verb, *peers_port, amount)
            yield Figure(f"{router}: {name}{source}", unit, figure, peer, theirs)
    server.terminate(), server.wait()
    sends = "/traffic", "send", BRIDGE, 9000, MEGABYTES
    figure, theirs = _typical(host, *ours, archive, *sends), _typical(host, *DOCKER_RUN, image, *sends)
    yield Figure(f"{router}: out of a private network", "Gbit/s", figure, "Docker's bridge", theirs)


def measure(workspace, base_layer):
    with booted(workspace) as host:
        program = host.folder / "traffic"
        subprocess.run(["gcc", "-O2", "-w", Path(__file__).with_name("traffic.c"), "-o", program], check=True)
        layer = images.tar_of(images.entry("traffic", program.read_bytes(), mode=0o755))
        archive, docker = (
            images.docker_archive(host.folder / "i.tar", [base_layer, layer]),
            BridgedDockerd(host),
        )
        image = docker("load", "-qi", archive).split()[-1]
        for command in (
            (program, "serve", 9000),
            (*DOCKER_RUN, "--name=server", "-p", "9002:80", image, "/traffic", "serve", 80),
        ):
            assert host.spawn(*command).stdout.readline() == "ready\n"
        routers.install_pasta(host)
        for router in routers.NAMES:
            yield from _figures(host, router, program, archive, docker, image)
            routers.remove(host, router)
