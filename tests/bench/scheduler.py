"""The team's scheduler with a long queue behind one running job, beside Slurm with as many pending jobs."""

import re
import sys
from pathlib import Path
from statistics import median

from support import eventually
from support.engines import start_slurm
from support.team import Team

from bench.common import Figure, booted, counter, inside

JOBS, RUNS = 10_000, 9
SBATCH = "sbatch", "-Q", "-o", "/dev/null", "--gres=gpu:2", "--wrap", "sleep 100000"


def peak(host, pattern):
    [pid] = [pid for pid, line in host.processes().items() if re.search(pattern, line)]
    return counter(host, pid, "status", "VmHWM") / 1024


def milliseconds(host, *argvs):
    return [median(times) * 1000 for times in inside(host, "commands", RUNS, 0.2, *argvs)]


def ours(team, model, jobs):
    """Returns the milliseconds of a decision, of `submit` and of `queue`, and the peak in MiB."""
    team.kill()
    script = Path(__file__).with_name("long_queue.py")
    decision = float(team.host.output(sys.executable, "-P", script, model, jobs, timeout=900)) * 1000
    team.start()
    eventually(lambda: team.host.gpuexec("queue").stdout.count(" waiting ") >= jobs, "the queue", 300)
    submit = "gpuexec", "submit", "-d", *team.argv("true", "--gpus=1")
    return (
        decision,
        *milliseconds(team.host, submit, ["gpuexec", "queue"]),
        peak(team.host, "gpuexec scheduler"),
    )


def slurms(workspace):
    with booted(workspace, "--cgroup-v1") as host:
        start_slurm(host)
        host.output("sh", "-ec", f'for _ in $(seq {JOBS + 1}); do "$@"; done', "sh", *SBATCH, timeout=1800)
        assert host.output("squeue", "-h", "-t", "pending").count("\n") >= JOBS
        host.output("sdiag", "--reset")
        times = milliseconds(host, SBATCH, ["squeue"])
        cycle = int(re.search(r"Mean cycle:\s+(\d+)", host.output("sdiag"))[1]) / 1000
        return cycle, *times, peak(host, "^slurmctld ")


def measure(workspace, base_layer):
    with booted(workspace, gpus=8) as host:
        team = Team(host, workspace / "rootfs")
        team.held(team.ann, "running", "--gpus=8", "--deadline=10h")
        team.wait_for_starts(1)
        model = team.quick(team.ann, "train", "--gpus=1")
        few, many = ours(team, model, JOBS), ours(team, model, 10 * JOBS)
    names = "a decision", "`submit -d`", "`queue`", "the scheduler's peak memory"
    peers = "Slurm's cycle, which looks at 100 jobs", "sbatch", "squeue", "slurmctld"
    for name, unit, value, peer, theirs, most in zip(
        names, ("ms", "ms", "ms", "MiB"), few, peers, slurms(workspace), (50, 500, 500, 150), strict=True
    ):
        yield Figure(f"10,000 jobs wait: {name}", unit, value, peer, theirs, most=most)
    for name, small, large in zip(names[:3], few, many, strict=False):
        yield Figure(f"100,000 jobs wait: {name}", "ms", large, "a tenth takes", small, most_ratio=12)
    yield Figure(f"100,000 jobs wait: {names[3]}", "MiB", many[3])
