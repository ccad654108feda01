"""The ranks of one step of the real Slurm, on simulated GPUs."""

import subprocess

import pytest
from support import assert_refused, eventually
from support.engines import holders, start_slurm

RANK = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture(scope="module")
def slurm(boot_for_module):
    start_slurm(host := boot_for_module("--cgroup-v1"))
    return host


@pytest.mark.parametrize(
    ("gpus", "seen"),
    [("all", ["/dev/nvidia0 /dev/nvidia1\n"] * 2), ("1", ["/dev/nvidia0\n", "/dev/nvidia1\n"])],
)
def test_ranks_run_together_on_all_the_gpus_or_on_one_each(slurm, rootfs, gpus, seen):
    script = "gpuexec", "run", "-i", f"--gpus={gpus}", f"--image={rootfs}"
    script += "--", "sh", "-c", "echo /dev/nvidia?; read _"
    step = slurm.spawn(
        "srun", "--ntasks=2", "--gres=gpu:2", *script, stdin=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert sorted(step.stdout.readline() for _ in seen) == seen
    assert_refused(slurm.run(rootfs, ":", "--gpus=1"), "0 are free")
    assert (step.communicate("\n")[0], step.returncode) == ("", 0)
    assert holders(slurm) == [None, None]
    ranks = [task for task in slurm.json("ps", "--all") if task["gpus"]][:2]
    assert sum(gpu["part"] for task in ranks for gpu in task["usage"]["gpus"]) == 2


def test_a_step_holds_its_gpus_until_its_last_rank_ends_and_a_late_rank_passes_the_queue(boot, rootfs):
    host = boot()

    def start(env, *flags):
        argv = "gpuexec", "run", "-i", "--gpus=all", f"--image={rootfs}", *flags
        return host.spawn(*argv, "--", "sh", "-c", "echo up; read _", env=env, stdin=subprocess.PIPE)

    first = start(RANK)
    assert first.stdout.readline() == "up\n"
    assert_refused(host.run(rootfs, ":", "--gpus=all", env=RANK | {"SLURM_STEP_ID": "1"}), "0 are free")
    waiter = start({}, "--wait=1h")
    eventually(lambda: "waiting" in [task["state"] for task in host.json("ps")], "the other task to wait")
    second = start(RANK)
    assert second.stdout.readline() == "up\n"
    first.communicate("\n")
    assert sorted(task["state"] for task in host.json("ps")) == ["running", "waiting"]
    second.communicate("\n")
    assert waiter.communicate("\n")[0] == "up\n"
