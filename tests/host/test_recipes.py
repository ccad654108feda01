"""The recipes for schedulers and workers, with a real Nomad, Slurm and Apptainer."""

import subprocess

from support import DRIVER, LIB64, eventually, need
from support.engines import CHECKOUT, LAB, RECIPES, Nomad, holders, start_slurm

from executor.simulator.scenario import uuid_of


def test_nomad_runs_a_gpu_job_and_stopping_it_leaves_nothing(boot, rootfs):
    nomad = Nomad(host := boot())
    before = host.snapshot()
    nomad("job", "run", "-detach", "-var", f"image={rootfs}", RECIPES / "train.nomad.hcl")
    name = eventually(lambda: nomad.allocation("train"), "an allocation")["ID"]
    logs = eventually(lambda: nomad.call("alloc", "logs", name).stdout, "the job's output")
    assert uuid_of(0) in logs and logs.count("UUID") == 1
    assert [bool(holder) for holder in holders(host)] == [True, False]
    [pid] = (pid for pid, line in host.processes().items() if line.startswith("sleep 86400"))
    assert name in host.sh(f"cat /proc/{pid}/cgroup"), "the task is outside Nomad's cgroup"
    nomad("job", "stop", "-detach", "train")
    eventually(lambda: nomad.allocation("train")["ClientStatus"] == "complete", "the job to end")
    # Nomad keeps an allocation's folders mounted until it collects them.
    nomad("system", "gc")
    host.wait_until_like(before)


def test_slurm_jobs_get_the_gpus_that_slurm_chose_and_scancel_leaves_nothing(boot, rootfs):
    start_slurm(host := boot("--cgroup-v1"))
    before = host.snapshot()
    script = "echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia? $(probe cuda); exec sleep 999"
    for index in range(2):
        host.output("sbatch", "-o", f"job{index}", RECIPES / "train.sbatch", rootfs, "sh", "-c", script)
    for index in range(2):
        output = host.folder / f"job{index}"
        said = eventually(lambda path=output: path.exists() and path.read_text(), "a job's output")
        assert said == f"{uuid_of(index)} /dev/nvidia{index} error=0 devices=1\n"
    assert len(list(host.path("/sys/fs/cgroup/devices").glob("slurm*/**/job_*/**/gpuexec-*"))) == 2
    host.output("scancel", "1", "2")
    host.wait_until_like(before, "processes", "mounts", "files")
    assert not [path for path in host.cgroups() if "gpuexec-" in path]


def test_apptainer_takes_the_volume_as_a_bind_and_gc_leaves_it(boot, own_rootfs):
    need((LAB / "apptainer/bin/apptainer").exists(), "Apptainer")
    host = boot().as_user(4321)
    with open(host.path("/etc/passwd"), "a") as users, open(host.path("/etc/group"), "a") as groups:
        users.write(f"scientist:x:4321:4321::{host.folder}:/bin/sh\n")
        groups.write("scientist:x:4321:\n")
    script = "echo $(probe load libcuda.so.1) $(probe cuda) $(which nvidia-smi); read _"
    container = host.spawn(
        *(RECIPES / "apptainer-gpu", own_rootfs, "/bin/sh", "-c", script),
        env={
            "PATH": f"{host.env['PATH']}:{LAB}/apptainer/bin",
            "CUDA_VISIBLE_DEVICES": uuid_of(1),
        },
        stdin=subprocess.PIPE,
    )
    assert (container.stdout.readline() or container.stderr.read()) == (
        f"{LIB64}/libcuda.so.1 {DRIVER} error=0 devices=1 /usr/local/nvidia/bin/nvidia-smi\n"
    )
    assert host.sh("gpuexec driver build --force > /dev/null; gpuexec driver gc") == ""
    container.communicate("\n")
    assert DRIVER in host.output("gpuexec", "driver", "gc")


def test_a_ci_worker_starts_only_on_a_sound_host(boot, rootfs):
    host = boot()
    task = "gpuexec", "run", "--image", rootfs, CHECKOUT / "configs/jobs/ci.toml", "--", "probe", "cuda"
    assert host.output(RECIPES / "ci-worker", rootfs, *task).endswith("error=0 devices=1\n")
    host.sh("gpuexec-sim lose 1")
    result = host.call(RECIPES / "ci-worker", rootfs, *task)
    assert result.returncode == 1 and "hardware fault" in result.stdout and "devices=" not in result.stdout
