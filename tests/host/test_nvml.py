"""Inventory, leases, launches and the monitor, on NVIDIA's own NVML and on the stand-in that must match it."""

import json
import shutil
from pathlib import Path
from subprocess import PIPE

import pytest
from support import assert_refused, eventually
from support.host import STATE
from support.nvml import add_its_libc, held_gpus, real_nvml

from executor.simulator.scenario import uuid_of

NODES = "echo /dev/nvidia[0-9]"
QUICK = 'gpu.health.sample_interval = "20ms"\n'
GPUS = [
    {"minor": 2, "memory_used": "1g"},
    {"minor": 3, "pcie_switch": 1},
    {"minor": 0, "numa_node": 1, "persistence_mode": False},
    {"minor": 1, "numa_node": 1, "brand": "geforce"},
]


@pytest.fixture(scope="module")
def image(rootfs, workspace):
    return add_its_libc(Path(shutil.copytree(rootfs, workspace / "with-libm", symlinks=True)))


@pytest.fixture(scope="module", params=["535", "550", "stand-in"])
def _host(request, boot_for_module):
    library = {} if request.param == "stand-in" else real_nvml(request.param)
    host = boot_for_module(gpus=GPUS, nvlinks=[[1, 3, 4]], **library)
    host.user = host.as_user(4321)
    return host


@pytest.fixture
def host(_host):
    """Each test finds it as after a boot, and may break GPU 1."""
    before = _host.snapshot()
    yield _host
    _host.configure("")
    _host.sh(f"gpuexec-sim heal 1; rm -rf {STATE}/gpus {STATE}/quarantine")
    _host.wait_until_like(before)


def quarantined(host):
    return [path.stem for path in host.path(f"{STATE}/quarantine").glob("*")]


def test_the_inventory(host):
    gpus = host.json("gpus")["gpus"]
    assert [(gpu["id"], gpu["uuid"], gpu["minor"], gpu["pci"]) for gpu in gpus] == [
        (str(n), uuid_of(n), minor, f"0000:{0x1A + n:x}:00.0") for n, minor in enumerate((2, 3, 0, 1))
    ]
    facts = {(gpu["model"], gpu["memory"], gpu["compute_capability"], gpu["fault"]) for gpu in gpus}
    assert facts == {("Simulated A100-SXM4-40GB", 40 << 30, "8.0", None)}
    assert [gpu["brand"] for gpu in gpus] == ["nvidia", "nvidia", "nvidia", "geforce"]
    assert gpus[1]["links"] == {uuid_of(0): "NODE", uuid_of(2): "SYS", uuid_of(3): "NV4"}
    assert gpus[2]["links"][uuid_of(3)] == "PIX"
    [warning] = [f for f in host.json("doctor")["findings"] if f["status"] != "ok"]
    assert (
        "persistence mode is off on GPU 2," in warning["detail"]
        and "nvidia-persistenced" in warning["remedy"]
    )


def test_a_task_and_its_monitor_open_only_their_own_gpus(host, image):
    task = host.start(image, "--gpus", "2", before="nvidia-smi -L")
    assert [line.rpartition(" ")[2] for line in task.lines] == [f"{uuid_of(1)})", f"{uuid_of(3)})"]
    assert eventually(lambda: len(held := held_gpus(host)) > 1 and held) == {1, 3}
    assert "in use by another process" in host.call("gpuexec-sim", "reset", "1").stderr
    host.output("gpuexec-sim", "reset", "0")
    assert (task.communicate("\n")[1], task.returncode) == ("", 0)


def test_without_root_too(host):
    task = host.user.spawn(
        "gpuexec", "run", "-i", "--gpus", "device=2", "--", "sh", "-c", "echo; read _", stdin=PIPE
    )
    assert task.stdout.readline(), task.stderr.read()
    assert eventually(lambda: held_gpus(host)) == {2}
    host.sh("gpuexec-sim xid 2 13")
    assert held_gpus(host) == {2}
    assert f"XID 13 (a graphics engine exception) on GPU 2 ({uuid_of(2)})" in task.communicate("\n")[1]


def test_a_gpu_that_fails_to_open_moves_no_number_and_is_used_again_once_it_works(host, image):
    host.configure('gpu.leasable = ["0", "1"]')
    host.sh("gpuexec-sim fail 1")
    result = host.run(image, NODES, "--gpus", "all")
    assert (result.stdout, f"GPU 1 ({uuid_of(1)}) is left out" in result.stderr) == ("/dev/nvidia2\n", True)
    host.sh("gpuexec-sim heal 1")
    assert host.says(image, NODES, "--gpus", "2") == ["/dev/nvidia2 /dev/nvidia3"]


def test_a_gpu_that_hangs_at_the_first_survey_is_quarantined_alone_and_can_be_reset(host, image):
    host.configure('gpu.nvml_timeout = "1s"')
    host.sh("gpuexec-sim hang 1")
    task = host.start(image, "--gpus", "3", before=NODES)
    assert (task.lines, quarantined(host)) == (["/dev/nvidia0 /dev/nvidia1 /dev/nvidia2"], [uuid_of(1)])
    assert eventually(lambda: len(held := held_gpus(host)) > 2 and held) == {0, 2, 3}
    host.sh("gpuexec-sim reset 1; gpuexec gpus clear 1")
    assert host.says(image, NODES, "--gpus", "1") == ["/dev/nvidia3"]
    task.communicate("\n")


def test_a_warm_launch_does_not_ask_nvml_but_never_starts_on_a_lost_gpu(host, image):
    host.configure('gpu.nvml_timeout = "1h"')
    host.sh("gpuexec gpus; gpuexec-sim hang 1")
    assert host.says(image, NODES, "--gpus", "1") == ["/dev/nvidia2"]
    host.sh("gpuexec-sim lose 1")
    assert_refused(host.run(image, "echo started", "--gpus", "device=1"), "GPU 1 (", "fallen off the PCI bus")


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("xid 1 143", "XID 143"),
        ("ecc 1", "double-bit"),
        ("lose 1", "is lost"),
        ("hang 1", "did not answer for it within 1 s"),
    ],
)
def test_the_monitor_blames_the_one_gpu_at_fault(host, image, trouble, words):
    host.configure(QUICK + 'gpu.nvml_timeout = "1s"' * trouble.startswith("hang"))
    task = host.start(image, "--gpus", "device=0,1")
    eventually(lambda: held_gpus(host) == {0, 1})
    host.sh(f"gpuexec-sim {trouble}")
    assert (task.wait(), quarantined(host)) == (125, [uuid_of(1)])
    said = task.stderr.read()
    assert words in said and f"on GPU 1 ({uuid_of(1)})" in said


def test_a_gpu_that_has_begun_to_fail_since_the_survey_ends_its_task(host, image):
    host.sh("gpuexec gpus; gpuexec-sim fail 1")
    assert_refused(host.run(image, "sleep 100", "--gpus", "device=1"), "NVML cannot open the GPU", "GPU 1 (")
    assert quarantined(host) == [uuid_of(1)]


def test_the_cuda_version_is_the_drivers_whatever_libcuda_is_on_the_path(boot, folder):
    host = boot(**real_nvml("550"))
    (source := folder / "cuda.c").write_text("int cuDriverGetVersion(int *v) { *v = 13020; return 0; }")
    host.output("gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", source)
    env = {"LD_LIBRARY_PATH": str(folder)}
    assert "CUDA Version: 13.2" in host.output("nvidia-smi", env=env)
    assert json.loads(host.output("gpuexec", "gpus", "--json", env=env))["cuda"] == "12.4"
