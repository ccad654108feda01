from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isolators.gpu import allocator, capabilities
from isolators.gpu.health.judgement import Health, Incident, Sample
from isolators.gpu.inventory import kernel, topology
from isolators.gpu.model import Gpu, Link
from isolators.gpu.request import GpuRequest
from isolators.gpu.requirements import Host, Needs, Requirements
from isolators.gpu.settings import HealthSettings
from isolators.leasing.leases import Busy, Leases

BRANDS = ("tesla", "unknown", "nvidia", "geforce")
CUDA_12_2 = "cuda>=12.2 " + " ".join(
    f"brand={b},driver>={d},driver<{d + 1}" for d in (470, 525) for b in BRANDS
)
GPUS = [Gpu(index=index, uuid=f"GPU-{index}", brand="tesla", compute_capability="8.0") for index in range(24)]


def is_met(env, driver="535.104.05", cuda="12.2"):
    return Requirements(Needs(), env).unmet(Host(driver, cuda), GPUS[0]) is None


@pytest.mark.parametrize(
    ("driver", "cuda", "met"),
    [
        ("535.104.05", "12.2", True),
        ("470.57.02", "11.4", True),
        ("525.60.13", "12.0", True),
        ("530.30.02", "12.1", False),
        ("515.76", "11.7", False),
    ],
)
def test_the_requirement_of_cuda_12_2(driver, cuda, met):
    assert is_met({"NVIDIA_REQUIRE_CUDA": CUDA_12_2}, driver, cuda) == met


def test_how_requirements_combine():
    assert is_met({"NVIDIA_REQUIRE_CUDA": "CUDA>12.1,Brand=TESLA,arch=8"})
    assert is_met({"NVIDIA_REQUIRE_CUDA": "cuda>12.9"}, cuda="12.10")
    assert not is_met({"NVIDIA_REQUIRE_CUDA": "cuda>=12", "NVIDIA_REQUIRE_ARCH": "arch>=9.0"})
    assert is_met({"NVIDIA_REQUIRE_JETPACK": "csv-mounts=all", "NVIDIA_REQUIRE_CUDA": ""})
    assert not is_met({"CUDA_VERSION": "13.0.1"})
    assert not is_met({"NVIDIA_REQUIRE_CUDA": "cuda>=99", "NVIDIA_DISABLE_REQUIRE": "false"})
    assert is_met({"NVIDIA_REQUIRE_CUDA": "nonsense", "NVIDIA_DISABLE_REQUIRE": "true"})


def test_a_compat_driver_counts_towards_the_jobs_cuda_need():
    needs = Requirements(Needs(cuda="12.8"), {})
    assert needs.unmet(Host("535.1", "12.2"), GPUS[0]) and not needs.unmet(
        Host("535.1", "12.2", "12.8"), GPUS[0]
    )


def test_an_image_from_before_capabilities_gets_them_all():
    assert capabilities.requested({"CUDA_VERSION": "8.0"}) == capabilities.ALL
    assert (
        capabilities.requested({"CUDA_VERSION": "12.2", "NVIDIA_REQUIRE_CUDA": "cuda>=12"})
        == capabilities.DEFAULT
    )


def test_the_kernels_version_line():
    gcc = "\nGCC version:  gcc version 12.2.0 (Debian 12.2.0-14)\n"
    assert (
        kernel.parse_version(
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  361.93.02  Wed Sep 21 16:32:29 PDT 2016" + gcc
        )
        == "361.93.02"
    )
    assert (
        kernel.parse_version(
            "NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  565.57  Release Build" + gcc
        )
        == "565.57"
    )
    assert kernel.parse_version("NVRM version: unknown" + gcc) is None


def test_requests_as_docker_takes_them():
    assert [str(GpuRequest.parse(text)) for text in ('"device=0, 2"', "ALL", "count=2", 2.0)] == [
        "device=0,2",
        "all",
        "2",
        "2",
    ]


@given(st.lists(st.integers(0, 4), min_size=15, max_size=15), st.integers(1, 6))
def test_no_set_has_more_nvlinks_than_the_chosen_one(counts, size):
    pairs = dict(zip(combinations(GPUS[:6], 2), counts, strict=True))
    chosen = allocator.best_connected(
        GPUS[:6], size, [Link(a.uuid, b.uuid, "SYS", n) for (a, b), n in pairs.items()]
    )

    def nvlinks(gpus):
        return sum(pairs[pair] for pair in combinations(gpus, 2))

    assert len(set(chosen)) == size
    assert nvlinks(chosen) == max(map(nvlinks, combinations(GPUS[:6], size)))


def test_a_large_host_still_finds_its_island():
    island = GPUS[5:24:2][:8]
    links = [Link(a.uuid, b.uuid, "SYS", 2 * (a in island and b in island)) for a, b in combinations(GPUS, 2)]
    assert allocator.best_connected(GPUS, 8, links) == island


def test_a_schedulers_grant_skips_the_queue_but_not_a_holder(tmp_path):
    leases = Leases(str(tmp_path))
    leases.take("a", "task a", GPUS[:1], 1)
    with pytest.raises(Busy):
        leases.take("b", "task b", GPUS[:2], 2, queue=True)
    with pytest.raises(Busy, match="promised to task b"):
        leases.take("c", "task c", GPUS[1:2], 1)
    assert leases.take("d", "task d", GPUS[1:2], 1, granted=True) == GPUS[1:2]
    with pytest.raises(Busy, match="held by task a"):
        leases.take("e", "task e", GPUS[:1], 1, granted=True)


def test_usage_and_policy():
    health = Health(HealthSettings(double_bit_ecc="note"), GPUS[:1])
    for utilization, memory in ((10, 5), (None, 9), (50, 1)):
        health.record(Sample("GPU-0", utilization, memory))
    assert (health.usage["GPU-0"].mean_utilization, health.usage["GPU-0"].peak_memory) == (30, 9)
    assert not health.judge(Incident("GPU-1", "xid", 79)) and not health.notes
    assert not health.judge(Incident("GPU-0", "double_bit_ecc")) and len(health.notes) == 1
    assert health.judge(Incident("GPU-0", "xid", 79)).quarantined_uuid == "GPU-0"


@pytest.mark.parametrize("xid", [46, 109, 110, 136, 143, 155, 156, 158])
def test_an_xid_after_which_nvidia_asks_for_a_reset_is_fatal(xid):
    assert Health(HealthSettings(), GPUS[:1]).judge(Incident("GPU-0", "xid", xid)).ends_task


def test_a_drain_spares_only_the_work_that_was_running():
    health = Health(HealthSettings(), GPUS[:1])
    assert not health.judge(Incident("GPU-0", "recovery", action=4)).ends_task
    assert health.judge(Incident("GPU-0", "recovery", action=4, is_older=True)).ends_task
    assert health.judge(Incident("GPU-0", "recovery", action=5)) is None


@pytest.mark.parametrize(
    ("other", "level"),
    [
        ("host root in out2", "PIX"),
        ("host root in out2 in2 out3", "PXB"),
        ("host root2", "PHB"),
        ("host2", "NODE"),
    ],
)
def test_the_pcie_level_follows_the_bridges(other, level):
    assert topology.pcie_level(["host", "root", "in", "out"], other.split(), same_numa_node=True) == level
