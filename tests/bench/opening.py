"""How much later a warm launch starts its command when each of eight GPUs takes a second to open."""

from statistics import median

from support import images

from bench.common import Figure, booted, inside

ROUNDS, RUNS = 10, 4


def measure(workspace, base_layer):
    archive = images.docker_archive(workspace / "opening.tar", [base_layer])
    with booted(workspace, gpus=8, open_time="1s") as slow, booted(workspace, gpus=8) as quick:
        for count, gpus in (("1", "one GPU"), ("2", "two GPUs")):
            run = "gpuexec", "run", "--image", archive, "--gpus", count, "--", "echo"
            times = {slow: [], quick: []}
            for _ in range(ROUNDS):
                for host, seconds in times.items():
                    seconds += inside(host, "first_lines", RUNS, run)
            later, sooner = (median(times[host]) * 1000 for host in (slow, quick))
            yield Figure(f"start on {gpus} of 8, 1 s to open each", "ms", later, "with no cost", sooner)
            yield Figure(f"delay from opening {gpus}", "ms", later - sooner, most=50)
