"""`gpuexec gpus check`, from the single file, and the replay of its report."""

import json
import subprocess

from support import assert_refused
from support.cuda import real_cuda
from support.host import BIN
from support.nvml import real_nvml

from executor.simulator.scenario import uuid_of

GPUS = [
    {"minor": 1, "pci": "0000:07:00.0", "uuid": "GPU-0a1b2c3d-1111-2222-3333-444455556666", "memory": "80g"},
    {"minor": 0, "pci": "0001:0f:00.0", "model": "NVIDIA H100", "compute_capability": "9.0", "numa_node": 1},
    {"minor": 5, "pci": "0001:47:00.0", "health": "lost"},
]


def test_the_single_file_checks_a_host_and_its_report_is_replayed(boot, folder):
    subprocess.run([BIN / "gpuexec", "bundle", "executor", "-o", folder / "gpuexec"], check=True)
    libraries = {"libnvidia-future.so.535.261.03": "libnvidia-future.so.7"}
    host = boot(gpus=GPUS, nvlinks=[[0, 1, 6]], layout="debian", libraries=libraries, **real_nvml("535"))
    result = host.call("env", "-i", "PATH=/usr/bin:/bin", folder / "gpuexec", "gpus", "check", cwd=folder)
    report = json.loads((path := folder / "gpuexec-report.json").read_text())
    doctor, smi, kernel, nothing, share = report["checks"]
    assert (result.returncode, doctor["passed"], "fallen off the PCI bus" in doctor["output"]) == (
        1,
        False,
        True,
    )
    assert (smi["passed"], GPUS[0]["uuid"] in smi["output"], nothing["passed"]) == (True, True, True)
    # It has loaded the simulated libcuda and started it, and that can do no more.
    assert (kernel["passed"], "this libcuda has no cuModuleLoadData" in kernel["output"]) == (False, True)
    # The simulated module lists no processes for this NVML.
    assert not share["passed"] and "a share cannot be enforced here" in share["output"]
    assert (result.stdout.count("PASS  "), result.stdout.count("FAIL  ")) == (2, 3) and str(
        path
    ) in result.stdout

    replayed = boot(**report)
    assert replayed.json("gpus") == host.json("gpus")
    files = "cd /proc/driver/nvidia; cat version gpus/*/information; ls /usr/lib/*/nvidia/current"
    assert replayed.sh(files) == host.sh(files) and "libnvidia-future.so.7" in replayed.sh(files)


def test_a_task_that_goes_past_its_share_is_seen_to_be_stopped(boot, folder):
    boot(**real_cuda()).gpuexec("gpus", "check", cwd=folder)
    share = json.loads((folder / "gpuexec-report.json").read_text())["checks"][-1]
    assert share["passed"] and "more than its share of 2 GiB" in share["output"], share


def test_a_host_with_no_driver_is_reported_and_replayed_too(boot, folder):
    result = boot(driver_installed=False).gpuexec("gpus", "check", "--report", path := folder / "r.json")
    assert (result.returncode, result.stdout.count("FAIL  ")) == (1, 4)
    assert (
        "at 0000:1a:00.0, but no NVIDIA driver"
        in boot(**json.loads(path.read_text())).gpuexec("doctor").stdout
    )


def test_a_report_cannot_name_a_path_to_write(host, folder):
    assert_refused(
        host.gpuexec("gpus", "check", "--report", folder / "absent/r.json"), "cannot write", code=2
    )
    (config := folder / "c.toml").write_text('gpu.leasable = ["1"]')
    host.gpuexec("gpus", "check", "--config", config, "--report", path := folder / "r.json")
    assert uuid_of(1) in json.loads(path.read_text())["checks"][1]["output"]
    good = path.read_text()
    for old, new, phrase in (
        ('"pci0100:00"', '"../../../var/tmp"', "each of bridges must be like"),
        ('"libnvcuvid.so.1"', '"../../../../var/tmp/libx.so"', "each name in libraries must be like"),
        ('"nvml": [', '"nvml": [1, ', "is damaged"),
        ('"format": 1', '"format": 2', "a later gpuexec"),
    ):
        path.write_text(good.replace(old, new))
        command = [BIN / "gpuexec", "simulate", "--scenario", path, "--", "true"]
        assert_refused(subprocess.run(command, capture_output=True, text=True), phrase, code=2)
