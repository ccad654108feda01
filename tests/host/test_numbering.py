"""The GPUs' numbers where the kernel lists no GPUs in /proc, as under gVisor."""

import pytest
from support.engines import SHUFFLED
from support.nvml import real_nvml

from executor.simulator.scenario import uuid_of

SEES = "echo /dev/nvidia? $NVIDIA_VISIBLE_DEVICES"


def sandboxed(boot, **scenario):
    (host := boot(gpus=SHUFFLED, **scenario)).sh("rm -r /proc/driver/nvidia/gpus")
    return host


@pytest.mark.parametrize("series", [None, "535", "550"])
def test_a_number_names_the_gpu_that_nvidia_smi_gives_it_to(boot, rootfs, series):
    host = sandboxed(boot, **(real_nvml(series) if series else {}))
    lines = host.output("nvidia-smi", "-L").splitlines()
    assert [uuid_of(number) in line for number, line in enumerate(lines)] == [True] * 3
    assert host.says(rootfs, SEES, "--gpus=device=0") == [f"/dev/nvidia2 {uuid_of(0)}"]
    assert host.says(rootfs, SEES, "--gpus=1", env={"CUDA_VISIBLE_DEVICES": "1"}) == [
        f"/dev/nvidia0 {uuid_of(1)}"
    ]
    listed = [(gpu["id"], gpu["uuid"]) for gpu in host.json("gpus")["gpus"]]
    assert listed == [(str(number), uuid_of(number)) for number in range(3)]


def test_the_numbers_stay_when_a_gpu_fails(boot, rootfs):
    host = sandboxed(boot)
    host.sh("gpuexec gpus; gpuexec-sim fail 0")
    assert [bool(gpu["fault"]) for gpu in host.json("gpus")["gpus"]] == [True, False, False]
    assert host.says(rootfs, SEES, "--gpus=device=1") == [f"/dev/nvidia0 {uuid_of(1)}"]
