"""An agent's other GPUs go on working beside a bad one, and an agent can offer a GPU in shares."""

import shlex

import pytest
from support import assert_refused, eventually

IMAGE = "--taskfs=driverless", "--cpus=0.1", "-m=64m"
NODES = "--", "sh", "-c", "echo /dev/nvidia[0-9]"


@pytest.mark.default_allocation
@pytest.mark.parametrize(
    ("trouble", "phrase"), [("fault", "ECC"), ("drain", "drained"), ("stranger", "occupied")]
)
def test_a_placeholder_holds_a_bad_gpu_until_it_is_fit_again(new_cluster, trouble, phrase):
    host = (cluster := new_cluster(gpus=3)).host
    if trouble == "fault":
        victim = host.spawn("gpuexec", "run", "--gpus=device=1", "--", "sleep", "1000")
        host.ecc_error(1), victim.wait()
    elif trouble == "drain":
        host.output("gpuexec", "gpus", "drain", "1")
    else:
        host.occupy_gpu(1, "20g")
    large = cluster.submit("-d", *IMAGE, "--gpus=3", "--", "true").stdout.strip()
    assert cluster.submit(*IMAGE, "--gpus=2", *NODES).stdout == "/dev/nvidia0 /dev/nvidia2\n"

    def listing():
        return host.output("gpuexec", "gpus", f"--master={cluster.address}")

    eventually(lambda: listing().startswith("2 of 3 GPUs are free"))
    assert "bad: " in listing() and phrase in listing()
    assert "keeps a bad GPU from other jobs" in host.output("gpuexec", "queue")
    host.vacate_gpu(1), host.heal_gpu(1), host.output("gpuexec", "gpus", "clear")
    assert host.output("gpuexec", "wait", large) == "0\n"
    cluster.wait_until_no_framework()
    assert "bad-gpu" not in host.output("gpuexec", "ps", "--jobs", "--all")


@pytest.mark.parametrize(
    "executor", [[], ["--executor-image=gpuexec"]], ids=["on the host", "in its own image"]
)
def test_an_agent_with_the_printed_flags_runs_shares_beside_whole_gpus(new_fleet, folder, executor):
    host = (fleet := new_fleet()).host
    words = shlex.split(host.output("gpuexec", "gpus", "--mesos-shares=1,2"))
    flags = dict(word.removeprefix("--").split("=", 1) for word in words)
    fleet.spawn_master("master")
    fleet.start_agent("a", **flags | {"resources": f"{flags['resources']};cpus:8;mem:8192"})

    def submit(*argv):
        return fleet.submit(*IMAGE, *executor, *argv)

    hold = "--", "sh", "-c", "echo /dev/nvidia[0-9]; allocate 1g hold"
    jobs = [submit("-d", f"--gpu-memory={size}", *hold).stdout.strip() for size in ("24g", "8g", "30g")]
    nodes = [eventually(lambda job=job: host.output("gpuexec", "logs", job)).split()[0] for job in jobs]
    assert nodes == ["/dev/nvidia1", "/dev/nvidia1", "/dev/nvidia2"]
    assert submit("--gpus=2", *NODES).stdout == "/dev/nvidia0 /dev/nvidia3\n"
    assert_refused(submit("--gpu-memory=11g", "--wait=1s", "--", "true"), "11264 MiB of one shared GPU")
    result = submit("--gpu-memory=2g", "--", "allocate", "3g", "hold")
    assert result.returncode == 137 and "more than its share of 2 GiB" in result.stderr
    assert [fleet.states(job) for job in jobs] == [["running"]] * 3
    [agent] = host.json("gpus", f"--master={fleet.address}")["agents"]
    assert sorted(holder["gpu_memory"] >> 30 for holder in agent["holders"]) == [8, 24, 30]
    assert host.gpuexec("kill", *jobs).returncode == 0
