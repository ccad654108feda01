"""Fetching a submitted job's results from a real agent, beside curl and sha256sum on the same files."""

import os
import sys
import time
from statistics import median

from support.cluster import AGENT, Cluster

from bench.common import Figure, booted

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


def timed(host, *argv):
    """Its seconds, and the peak of its largest process in MiB. Each starts with nothing left to flush."""
    os.sync()
    began, process = time.monotonic(), host.spawn(*argv, stdout=None, stderr=None)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0, argv
    return time.monotonic() - began, usage.ru_maxrss / 1024


def fetching(cluster, name, script):
    host, out = cluster.host, cluster.folder / "out"
    cluster.submit(
        "--name=results", "--output", out, "--", sys.executable, "-c", script, check=True, timeout=900
    )
    job = host.json("ps", "--jobs", "--all")[0]["id"]
    paths = [path.relative_to(out) for path in out.rglob("*") if path.is_file()]
    url = (
        f"http://{AGENT}/files/download?path=/frameworks/{job}/executors/{job}.0.1/runs/latest/sandbox/output"
    )
    (listing := cluster.folder / "curl.conf").write_text(
        "".join(f'url = "{url}/{path}"\noutput = "{out}/{path}"\n' for path in paths)
    )
    peer = f"curl -sf --create-dirs -K {listing} && find {out} -type f -exec sha256sum {{}} + > /dev/null"
    ours, theirs = [], []
    for _ in range(RUNS):
        host.output("rm", "-r", out, f"/var/lib/gpuexec/jobs/{job}/fetched", timeout=600)
        ours.append(timed(host, "gpuexec", "attach", job))
        assert sum(path.is_file() for path in out.rglob("*")) == len(paths)
        host.output("rm", "-r", out, timeout=600)
        theirs.append(timed(host, "sh", "-c", peer))
    host.output("rm", "-r", out, *cluster.folder.glob(f"agent/slaves/*/frameworks/{job}"), timeout=600)
    seconds = [median(each for each, _ in runs) for runs in (ours, theirs)]
    yield Figure(f"fetch {name}", "s", seconds[0], "curl and sha256sum", seconds[1], most_ratio=1.5)
    yield Figure(f"peak memory, fetching {name}", "MiB", max(peak for _, peak in ours), most=100)


def measure(workspace, base_layer):
    (images := workspace / "no-images").mkdir()
    with booted(workspace, "--cgroup-v1") as host:
        cluster = Cluster(host, images)
        yield from fetching(cluster, "10 GB in one file", LARGE_FILE)
        yield from fetching(cluster, "100,000 small files", SMALL_FILES)
