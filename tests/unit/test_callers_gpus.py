"""What CUDA_VISIBLE_DEVICES and NVIDIA_VISIBLE_DEVICES leave to the caller."""

import pytest

from executor.integrations.schedulers import check_stays_inside
from isolators.errors import Failure
from isolators.gpu.callers_gpus import callers_gpus, party_of
from isolators.gpu.model import Gpu, MigInstance
from isolators.gpu.request import GpuRequest

# NVML may count GPUs that the caller cannot open, so its indices have gaps.
GPUS = [
    Gpu(index=2, uuid="GPU-aa11"),
    Gpu(index=3, uuid="GPU-aa22", mig_enabled=True),
    Gpu(index=3, uuid="MIG-cc00", mig=MigInstance("GPU-aa22", 0, 2, 0)),
    Gpu(index=3, uuid="MIG-cc01", mig=MigInstance("GPU-aa22", 1, 3, 0)),
    Gpu(index=5, uuid="GPU-bb33"),
]


def given(cuda=None, nvidia=None):
    env = {"CUDA_VISIBLE_DEVICES": cuda, "NVIDIA_VISIBLE_DEVICES": nvidia}
    found = callers_gpus({name: value for name, value in env.items() if value is not None}, GPUS)
    return found and " ".join(found.uuids)


@pytest.mark.parametrize(
    ("value", "uuids"),
    [
        ("0", "GPU-aa11"),
        (" 2, 0,", "GPU-bb33 GPU-aa11"),
        ("gpu-B", "GPU-bb33"),
        ("1", "GPU-aa22 MIG-cc00 MIG-cc01"),
        ("1:1", "MIG-cc01"),
        ("MIG-GPU-aa22/2/0", "MIG-cc00"),
        ("0,-1,2", "GPU-aa11"),
        ("NoDevFiles", ""),
        ("none", ""),
        ("all", None),
    ],
)
def test_either_variable(value, uuids):
    assert given(cuda=value) == given(nvidia=value) == uuids


def test_only_cudas_variable_hides_every_gpu_when_empty():
    assert (given(), given(nvidia=""), given(nvidia="void"), given(cuda="")) == (None, None, None, "")


def test_both_variables_must_allow_a_gpu():
    assert given("2,0", "GPU-aa11") == "GPU-aa11"
    assert given("0", "GPU-bb33") == ""


@pytest.mark.parametrize("value", ["3", "0:0", "GPU-", "GPU-zz", "GPU-aa", "0;1", "٠"])  # noqa: RUF001
def test_a_name_that_is_not_one_gpu_is_refused(value):
    with pytest.raises(Failure, match="the caller has CUDA_VISIBLE_DEVICES="):
        given(value)


@pytest.mark.parametrize("value", ["0,0", "2,0,2", "GPU-b,GPU-bb"])
def test_only_cudas_variable_may_not_name_a_gpu_twice(value):
    assert given(nvidia=value)
    with pytest.raises(Failure, match="names one GPU twice"):
        given(cuda=value)


def test_a_limit_may_not_take_a_task_out_of_a_schedulers_cgroup():
    check_stays_inside({}, ["memory"], is_v2=True)
    check_stays_inside(job := {"SLURM_JOB_ID": "7"}, [], is_v2=True)
    check_stays_inside(job, ["memory"], is_v2=False)
    with pytest.raises(Failure, match="a memory limit would take the task out of its Slurm job's cgroup"):
        check_stays_inside(job, ["memory"], is_v2=True)


def test_a_slurm_job_that_was_given_no_gpu_gets_none():
    assert callers_gpus({"SLURM_JOB_ID": "5"}, GPUS).uuids == ()
    assert callers_gpus({"SLURM_JOB_ID": "5", "CUDA_VISIBLE_DEVICES": "all"}, GPUS) is None


RANK = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}


@pytest.mark.parametrize(
    ("changed", "gpus", "party"),
    [
        *(({}, gpus, "Slurm step 9.0") for gpus in ("all", "3", "device=2,3,5")),
        ({"SLURM_STEP_ID": "1"}, "all", "Slurm step 9.1"),
        *(({}, gpus, None) for gpus in ("1", "2", "device=2")),
        ({"SLURM_STEP_ID": ""}, "all", None),
        ({"SLURM_STEP_ID": "4294967290"}, "all", None),
        ({"SLURM_STEP_NUM_TASKS": "1"}, "all", None),
        ({"SLURM_JOB_ID": ""}, "all", None),
        ({"SLURM_NTASKS": "many"}, "all", None),
    ],
)
def test_only_ranks_that_want_all_of_a_steps_gpus_are_one_holder(changed, gpus, party):
    assert party_of(RANK | changed, GpuRequest.parse(gpus), GPUS) == party


def test_ranks_that_each_ask_for_one_gpu_take_turns_on_the_only_one():
    assert party_of(RANK, GpuRequest.parse("1"), GPUS[:1]) is None
