"""How long a GPU stands empty between two queued jobs: on one host, through Mesos, and under Slurm."""

import random
from collections import defaultdict
from itertools import pairwise
from statistics import median

from support import eventually, images
from support.cluster import MASTER, Cluster
from support.engines import start_slurm
from support.services import Registry
from support.team import Team

from bench.common import Figure, booted

JOBS = 28
NEW_IMAGES, IMAGE_BYTES, SECONDS_TO_PULL = 7, 100_000_000, 8

# The first two jobs hold the GPUs until all the others are in the queue. Each job notes its GPU, the time of its
# first instruction and the time of its last.
_JOB = """began=$EPOCHREALTIME; until [ -e {folder}/go ]; do sleep 0.1; done; sleep {seconds}
echo ${{SLURM_JOB_GPUS:-/dev/nvidia[0-9]}} $began $EPOCHREALTIME >>{folder}/times"""


def scripts(folder):
    dice = random.Random(JOBS)
    return [_JOB.format(folder=folder, seconds=round(dice.uniform(1, 2), 2)) for _ in range(JOBS)]


def empty_time(folder, count):
    """Lets the jobs go, and returns the median milliseconds from one's end to the next start on its GPU."""
    (times := folder / "times").touch(), times.chmod(0o666), (folder / "go").touch()
    eventually(lambda: times.read_text().count("\n") == count, "the jobs to end", 600)
    runs = defaultdict(list)
    for gpu, began, ended in map(str.split, times.read_text().splitlines()):
        runs[gpu].append((float(began), float(ended)))
    times.unlink(), (folder / "go").unlink()
    gaps = [after[0] - before[1] for each in runs.values() for before, after in pairwise(sorted(each))]
    assert min(gaps) > 0, "two jobs had one GPU at once"
    return median(gaps) * 1000


def through_the_queue(team, jobs, gpus=1):
    for image, script in jobs:
        flags = f"--image={image}", f"--volume={team.shared}:/w", f"--gpus={gpus}"
        team.ann.output("gpuexec", "submit", "-d", *flags, "--", "bash", "-c", script)
    return empty_time(team.shared, len(jobs))


def under_slurm(workspace):
    with booted(workspace, "--cgroup-v1", gpus=2) as host:
        start_slurm(host)
        for number, script in enumerate(scripts(host.folder)):
            path = images.put(host.folder, f"job-{number}", f"#!/bin/bash\n{script}")
            host.output("sbatch", "-Q", "-o", "/dev/null", "--gres=gpu:1", path)
        return empty_time(host.folder, JOBS)


def with_new_images(team, registry, base_layer):
    """Each job has an image of its own, and runs for long enough for the next one's to be pulled."""
    jobs, script = [], _JOB.format(folder="/w", seconds=SECONDS_TO_PULL)
    for number in range(NEW_IMAGES + 1):
        own = images.tar_of(images.entry("own", random.Random(number).randbytes(IMAGE_BYTES)))
        image = registry.push_layers(f"team/new:{number}", [base_layer, own])
        jobs.append((image, script.replace("${SLURM_JOB_GPUS:-/dev/nvidia[0-9]}", "both")))
    return through_the_queue(team, jobs, gpus=2), through_the_queue(team, jobs, gpus=2)


def team_with_an_image(host, workspace, base_layer, master=None):
    registry, team = Registry(host, 5000), Team(host, workspace / "rootfs", master)
    host.output(
        "gpuexec",
        "run",
        f"--image={(image := registry.push_layers('team/job:1', [base_layer]))}",
        "--",
        "true",
    )
    return team, registry, [(image, script) for script in scripts("/w")]


def measure(workspace, base_layer):
    slurms, name = under_slurm(workspace), "a GPU's empty time between two jobs"
    with booted(workspace, gpus=2) as host:
        team, registry, jobs = team_with_an_image(host, workspace, base_layer)
        yield Figure(
            f"{name}, on one host", "ms", through_the_queue(team, jobs), "Slurm", slurms, most_ratio=0.25
        )
        new, stored = with_new_images(team, registry, base_layer)
        yield Figure(f"{name}, with a new image", "ms", new, "a stored one", stored, most_ratio=1.5)
    (agent_images := workspace / "no-agent-images").mkdir()
    with booted(workspace, "--cgroup-v1", gpus=2) as host:
        Cluster(host, agent_images, default_allocation=True)
        team, _, jobs = team_with_an_image(host, workspace, base_layer, MASTER)
        yield Figure(
            f"{name}, through Mesos", "ms", through_the_queue(team, jobs), "Slurm", slurms, most_ratio=0.75
        )
