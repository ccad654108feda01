"""A private network's speed, beside that of Docker's bridge."""

import subprocess
from pathlib import Path
from statistics import median

from support import images
from support.services import BridgedDockerd

from bench.common import Figure, booted

RUNS, MEGABYTES, CLIENTS = 5, 2000, 500
# Both kinds of container reach the host at the bridge's address.
BRIDGE = "172.17.0.1"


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
        ours = "gpuexec", "run", "--network=private"
        theirs = "/usr/bin/docker", "run", "--rm", "--cgroup-parent=/"
        for command in (
            (program, "serve", 9000),
            (*ours, "-p", "9001:80", archive, "/traffic", "serve", 80),
            (*theirs, "--name=server", "-p", "9002:80", image, "/traffic", "serve", 80),
        ):
            assert host.spawn(*command).stdout.readline() == "ready\n"
        container = docker("inspect", "-f", "{{.NetworkSettings.IPAddress}}", "server").strip()

        def typical(*command):
            return median(float(host.output(*command)) for _ in range(RUNS))

        for name, unit, verb, amount in (
            ("into a published port", "Gbit/s", "send", MEGABYTES),
            (f"{CLIENTS} connections at once to a published port", "ms", "burst", CLIENTS),
        ):
            figure = typical(program, verb, "127.0.0.1", 9001, amount)
            yield Figure(name, unit, figure, "Docker's bridge", typical(program, verb, container, 80, amount))
            proxied = typical(program, verb, "127.0.0.1", 9002, amount)
            yield Figure(f"{name}, from the loopback", unit, figure, "Docker's proxy", proxied)
        sends = "/traffic", "send", BRIDGE, 9000, MEGABYTES
        figure, peer = typical(*ours, archive, *sends), typical(*theirs, image, *sends)
        yield Figure("out of a private network", "Gbit/s", figure, "Docker's bridge", peer)
