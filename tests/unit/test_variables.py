"""Each documented value of NVIDIA's and CUDA's variables."""

import pytest
from msgspec.structs import replace

from executor.config.wrapper import WrapperSettings
from executor.integrations.wanted_gpus import wanted_by_variables, wanted_through_docker
from isolators import resources
from isolators.gpu.model import Gpu, MigInstance
from isolators.gpu.visibility import cuda_visible_devices

GPUS = [Gpu(index=index, uuid=f"GPU-{index}abc") for index in (2, 3, 5)]
SLICE = replace(GPUS[0], uuid="MIG-def", mig=MigInstance("GPU-2abc", 0, 7, 0))
OPEN = WrapperSettings(accept_ids=True, accept_all=True)


@pytest.mark.parametrize(
    ("value", "seen"),
    [
        *(
            (same, same)
            for same in ("", "-1", "2,0", "0,2,-1,1", "0,7", "7", "GPU-3a", "GPU-5abc,GPU-2abc", "NoDevFiles")
        ),
        *((whole, "0,1,2") for whole in (None, "all", "GPU-ffff", "3,5")),
        (" 1, 0", "1,0"),
    ],
)
def test_cuda_visible_devices(value, seen):
    assert cuda_visible_devices(GPUS, value, as_uuids=False) == seen


def test_a_mig_instance_keeps_its_uuid():
    assert cuda_visible_devices([SLICE], None, as_uuids=False) == "MIG-def"
    assert cuda_visible_devices([SLICE], "MIG-GPU-2abc/7/0", as_uuids=False) == "MIG-GPU-2abc/7/0"


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        ("all", "all"),
        ("none", "0"),
        ("void", None),
        ("", None),
        ("3,5", "device=GPU-3abc,GPU-5abc"),
        ("GPU-3a", "device=GPU-3abc"),
        ("2:0", "device=MIG-def"),
        ("MIG-GPU-2abc/7/0", "device=MIG-def"),
        ("nvidia.com/gpu=5", "device=GPU-5abc"),
        ("runtime.nvidia.com/gpu=all", "all"),
    ],
)
def test_nvidia_visible_devices_goes_by_the_hosts_numbers(value, wanted):
    ask = wanted_by_variables({"NVIDIA_VISIBLE_DEVICES": value}, OPEN)
    assert (ask and str(ask.request([*GPUS, SLICE]))) == wanted


def test_an_image_from_before_the_variables_asks_for_all():
    assert wanted_by_variables({"CUDA_VERSION": "8.0"}, OPEN).count is None
    assert wanted_by_variables({"CUDA_VERSION": "8.0"}, WrapperSettings()) is None
    assert wanted_by_variables({"CUDA_VERSION": "12.2", "NVIDIA_REQUIRE_CUDA": "cuda>=12.2"}, OPEN) is None


def test_dockers_count_wins_over_the_numbers_that_it_was_turned_into():
    env = {"NVIDIA_VISIBLE_DEVICES": "2,3"}
    assert [str(wanted_through_docker(env, count).request(GPUS)) for count in (2, None)] == [
        "2",
        "device=GPU-2abc,GPU-3abc",
    ]


def test_near_gpus_keeps_the_memory_nodes_that_are_gpus(monkeypatch):
    files = {"/proc/self/status": "Mems_allowed_list:\t0-2,10\n"}
    files |= {f"/sys/devices/system/node/node{n}/cpulist": cpus for n, cpus in ((0, "0\n"), (1, "1\n"))}
    monkeypatch.setattr(resources, "read_text", lambda path: files.get(path, "\n"))
    assert resources._near({1})[1] == "1,2,10"
