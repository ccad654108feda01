"""Fetching a submitted job's results from a real agent, beside curl and sha256sum on the same files."""

import os
import sys
import time
from statistics import median

from support import eventually
from support.cluster import AGENT, Cluster

from bench.common import Figure, booted, counter
from executor.scheduler.whereabouts import TEAMS_SOCKET

RUNS = 3
SMALL_FILES = """import os
for number in range(100_000):
    os.makedirs(folder := f"{os.environ['GPUEXEC_OUTPUT']}/{number // 1000}", exist_ok=True)
    with open(f"{folder}/{number}", "wb") as file:
        file.write(os.urandom(2000))"""
LARGE_FILE = """import os
block = os.urandom(10**7)
with open(f"{os.environ['GPUEXEC_OUTPUT']}/model", "wb") as file:
    file.writelines(block for _ in range(1000))"""


# A process inherits its parent's peak, and the benchmark's own is the larger, so a small one stands between.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def timed(host, *argv):
    """Its seconds, and the peak of its largest process in MiB. Each starts with nothing left to flush."""
    os.sync()
    began, peak = time.monotonic(), host.output(sys.executable, "-c", PEAK, *argv, timeout=1800)
    return time.monotonic() - began, int(peak) / 1024


def fetching(cluster, name, script):
    host, out = cluster.host, cluster.folder / "out"
    cluster.submit("--output", out, "--", sys.executable, "-c", script, check=True, timeout=900)
    job, framework, scheduler = map(
        host.json("ps", "--jobs", "--all")[0].get, ("id", "framework_id", "scheduler_pid")
    )
    paths = [path.relative_to(out) for path in out.rglob("*") if path.is_file()]
    url = f"http://{AGENT}/files/download?path=/frameworks/{framework}/executors/{job}.0.1/runs/latest/sandbox/output"
    (listing := cluster.folder / "curl.conf").write_text(
        "".join(f'url = "{url}/{path}"\noutput = "{out}/{path}"\n' for path in paths)
    )
    peer = f"curl -sf --create-dirs -K {listing} && find {out} -type f -exec sha256sum {{}} + > /dev/null"
    ours, theirs = [], []
    for _ in range(RUNS):
        host.output("rm", "-r", out, timeout=600)
        ours.append(timed(host, "gpuexec", "cp", f"{job}:output", out))
        assert sum(path.is_file() for path in out.rglob("*")) == len(paths)
        host.output("rm", "-r", out, timeout=600)
        theirs.append(timed(host, "sh", "-c", peer))
    host.output(
        "rm", "-r", out, *cluster.folder.glob(f"agent/slaves/*/frameworks/*/executors/{job}.*"), timeout=600
    )
    seconds = [median(each for each, _ in runs) for runs in (ours, theirs)]
    yield Figure(f"fetch {name}", "s", seconds[0], "curl and sha256sum", seconds[1], most_ratio=1.5)
    both = max(peak for _, peak in ours) + counter(host, scheduler, "status", "VmHWM") / 1024
    yield Figure(f"peak memory, fetching {name}, with the scheduler's", "MiB", both, most=100)


def measure(workspace, base_layer):
    (images := workspace / "no-images").mkdir()
    with booted(workspace, "--cgroup-v1") as host:
        cluster = Cluster(host, images)
        # A scheduler of the team's stays between the commands, so its peak can be read.
        host.spawn("gpuexec", "scheduler", "--master", cluster.address)
        eventually(host.path(TEAMS_SOCKET).exists, "the scheduler")
        yield from fetching(cluster, "10 GB in one file", LARGE_FILE)
        yield from fetching(cluster, "100,000 small files", SMALL_FILES)
