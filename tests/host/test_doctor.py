import json
import os

import pytest
from support import DRIVER, images


def findings(host, *flags):
    """Returns the exit code, and the text of each finding that is not ok, by check and status."""
    result, report = host.gpuexec("doctor", *flags), host.json("doctor", *flags)
    assert report["ok"] == (result.returncode == 0) and not result.stderr
    bad = [f for f in report["findings"] if f["status"] != "ok"]
    assert all(f["remedy"] and f["remedy"] in result.stdout for f in bad)
    return result.returncode, {(f["check"], f["status"]): f"{f['detail']} {f['remedy']}" for f in bad}


def test_a_healthy_host(host, rootfs):
    assert findings(host, "--image", rootfs) == (0, {})
    checks = [finding["check"] for finding in host.json("doctor")["findings"]]
    assert checks[:7] == ["module", "nodes", "libraries", "volume", "gpus", "cgroups", "runtime"]


def test_a_gpu_on_the_bus_with_no_driver(boot):
    code, found = findings(boot(driver_installed=False))
    assert code == 1
    assert (
        "on the PCI bus at 0000:1a:00.0, but no NVIDIA driver is loaded Install the driver"
        in found["module", "fault"]
    )


def test_a_driver_baked_into_the_image(host, own_rootfs, markers):
    path = f"/usr/lib/{os.uname().machine}-linux-gnu/libcuda.so.470.57.02"
    images.put(own_rootfs, path, markers.library("libcuda.so.1", "470.57.02"))
    text = findings(host, "--image", own_rootfs)[1]["image", "warning"]
    assert "driver 470.57.02 baked into /usr/lib/" in text and f"the host's is {DRIVER}" in text


def test_an_image_that_needs_a_newer_driver(host, base_layer, folder):
    image = images.docker_archive(
        folder / "new.tar", [base_layer], {"Env": ["NVIDIA_REQUIRE_CUDA=cuda>=13.0"]}
    )
    code, found = findings(host, "--image", image)
    assert (code, "cuda>=13.0" in found["image", "fault"]) == (1, True)
    assert "No such file" in findings(host, "--image", "/absent.tar")[1]["image", "fault"]


def test_uvm_missing(boot):
    code, found = findings(boot(uvm_loaded=False, modprobe="absent"))
    assert (code, "/dev/nvidia-uvm is missing" in found["nodes", "fault"]) == (1, True)
    result = boot(uvm_loaded=False).gpuexec("doctor")
    assert (result.returncode, "/dev/nvidia-uvm was missing" in result.stdout) == (0, True)


@pytest.mark.parametrize("has_volume", [False, True])
def test_a_version_mismatch_after_an_upgrade(boot, has_volume):
    host = boot()
    host.sh("gpuexec driver build; " * has_volume + "gpuexec-sim upgrade 570.86.10")
    code, found = findings(host)
    assert (
        f"the loaded module is {DRIVER}, the installed libraries are 570.86.10"
        in found["libraries", "warning"]
    )
    assert (code, ("volume", "fault") in found) == ((0, False) if has_volume else (1, True))


@pytest.mark.parametrize("compute_capability", ["8.0", "9.0"])
def test_the_fabric_manager(boot, compute_capability):
    scenario = {"gpus": [{"compute_capability": compute_capability}], "nvswitches": 2}
    assert findings(boot(**scenario)) == (0, {})
    code, found = findings(boot(**scenario, fabric_manager=False))
    assert (code, "systemctl start nvidia-fabricmanager" in found["fabric", "fault"]) == (1, True)


def test_a_lost_gpu_a_bad_config_and_no_runtime(boot):
    host = boot(gpus=[{}, {"health": "lost"}])
    host.configure('runtime.program = "absent"')
    assert set(findings(host)[1]) == {("gpus", "fault"), ("runtime", "fault")}
    host.configure("[gpu]\nleasible = [0]")
    assert "did you mean `gpu.leasable`" in findings(host)[1]["config", "fault"]


def test_a_docker_backend_with_no_daemon(host):
    host.configure('runtime.backend = "docker"')
    result = host.gpuexec("doctor")
    assert result.returncode == 1 and "cannot reach Docker" in result.stdout


def test_the_fabric_manager_from_another_pid_namespace(boot):
    host = boot(nvswitches=2)

    def fabric(before):
        # The module's files are in every /proc on a real host, but here only in the simulated one.
        own_proc = (
            "mkdir -p d; mount --bind /proc/driver d; mount -t proc proc /proc; mount --bind d /proc/driver"
        )
        script = f"{own_proc}; {before}; gpuexec doctor --json"
        report = json.loads(host.call("unshare", "-pfm", "sh", "-c", script).stdout)
        return [finding["status"] for finding in report["findings"] if finding["check"] == "fabric"]

    assert fabric(":") == ["ok"]
    assert fabric("mount -t tmpfs own /run") == ["warning"]
