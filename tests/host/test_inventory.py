"""What is remembered of the GPUs between launches, when it is dropped, and the driver's recovery actions."""

import json

import pytest
from support import assert_refused, eventually
from support.host import STATE
from support.nvml import held_gpus

from executor.simulator.scenario import uuid_of
from isolators.gpu.inventory import kernel

NODES = "echo /dev/nvidia[0-9]"
RECENT = "570.86.10"


def listed(host):
    return {gpu["id"]: gpu["fault"] for gpu in host.json("gpus")["gpus"]}


def test_a_command_starts_while_its_gpu_is_still_being_opened(boot, rootfs):
    host = boot()
    host.output("gpuexec", "gpus")
    state = host.path("/run/gpuexec-simulator/state")
    state.write_text(state.read_text().replace(" 510 0\n", " 510 3600000\n"))
    assert " 3600000\n" in state.read_text()
    assert host.says(rootfs, NODES, "--gpus", "2") == ["/dev/nvidia0 /dev/nvidia1"]


def test_a_monitor_that_is_only_slow_blames_no_gpu(boot, rootfs):
    host = boot(gpus=4, open_time="400ms")
    host.configure('gpu.nvml_timeout = "1500ms"')
    task = host.start(rootfs, "--gpus", "all")
    eventually(lambda: held_gpus(host) == {0, 1, 2, 3})
    host.sh("gpuexec-sim xid 3 13")
    assert ("XID 13" in task.communicate("\n")[1], task.returncode) == (True, 0)
    assert not host.path(f"{STATE}/quarantine").exists()


def test_facts_are_learnt_again_after_a_reload_and_after_a_boot(boot, rootfs):
    host = boot()
    host.output("gpuexec", "gpus")
    host.sh("gpuexec-sim reload; gpuexec-sim fail 0")
    assert host.says(rootfs, NODES, "--gpus", "1") == ["/dev/nvidia1"]
    host.sh("gpuexec-sim heal 0")
    assert host.says(rootfs, NODES, "--gpus", "1") == ["/dev/nvidia1"]
    host.sh(
        f'sed -i "s/$(cat /proc/sys/kernel/random/boot_id)/earlier/" {STATE}/gpus/*.json {STATE}/gpus/facts/*'
    )
    assert host.says(rootfs, NODES, "--gpus", "1") == ["/dev/nvidia0"]


def test_a_mig_change_is_noticed(boot, rootfs):
    host = boot(gpus=1)
    host.sh("gpuexec gpus; gpuexec-sim mig 0 2")
    assert host.says(rootfs, "echo $NVIDIA_VISIBLE_DEVICES", "--gpus", "device=0:1")[0].startswith("MIG-02")
    host.sh("gpuexec-sim mig 0 off")
    assert host.says(rootfs, NODES, "--gpus", "device=0") == ["/dev/nvidia0"]
    # With no instance, the kernel shows nothing of it.
    host.sh("gpuexec-sim mig 0 0")
    assert_refused(host.run(rootfs, "sleep 100", "--gpus", "device=0"), "has changed: it is now in MIG mode")
    assert_refused(host.run(rootfs, "echo started", "--gpus", "device=0"), "cannot be used whole")
    host.sh("gpuexec-sim mig 0 off")
    assert host.says(rootfs, NODES, "--gpus", "device=0") == ["/dev/nvidia0"]


def test_numbers_stay_when_a_gpu_vanishes_or_is_closed_to_the_caller(boot, rootfs):
    host = boot("--cgroup-v1", gpus=4)
    host.output("gpuexec", "gpus")
    # The first is removed from the bus, and the second is handed to another driver.
    host.sh("rm -r /proc/driver/nvidia/gpus/0000:1[ab]:00.0 /sys/bus/pci/devices/0000:1a:00.0")
    assert listed(host) == {"0": "it has fallen off the PCI bus", "2": None, "3": None}
    confine = "cd /sys/fs/cgroup/devices; mkdir -p job; echo c 195:2 rw > job/devices.deny; echo 0 > job/cgroup.procs"
    run = f"{confine}; exec gpuexec run --image {rootfs} --gpus device=$0 -- sh -c '{NODES}'"
    assert host.output("sh", "-ec", run, "3") == "/dev/nvidia3\n"
    assert_refused(host.call("sh", "-ec", run, "2"), "no GPU 2 that this process may open, only 0, 3")


def test_when_nvml_itself_hangs_no_gpu_is_blamed(boot, rootfs, folder):
    host = boot()
    host.configure('gpu.nvml_timeout = "500ms"')
    (source := folder / "hang.c").write_text(
        "#include <string.h>\n#include <unistd.h>\nunsigned la_version(unsigned v) { return v; }\n"
        'char *la_objsearch(char *name) { if (strstr(name, "libnvidia-ml")) pause(); return name; }'
    )
    host.output("gcc", "-shared", "-fPIC", "-o", folder / "hang.so", source)
    result = host.run(rootfs, ":", "--gpus", "1", env={"LD_AUDIT": str(folder / "hang.so")})
    assert_refused(result, "NVML did not start within 0.5 s")
    assert not host.path(f"{STATE}/quarantine").exists()


def test_a_fault_between_tasks_is_found_by_the_recovery_action(boot, rootfs):
    host = boot(driver=RECENT)
    host.sh("gpuexec gpus; gpuexec-sim needs 0 reset")
    assert_refused(host.run(rootfs, "sleep 100", "--gpus", "1"), "the driver asks for a reset on GPU 0 (")
    host.output("gpuexec", "gpus", "clear")
    assert_refused(host.run(rootfs, "echo started", "--gpus", "device=0"), "the driver asks for a reset")
    host.configure('gpu.health.recovery_action = "note"')
    assert listed(host) == {"0": None, "1": None}
    host.configure("")
    host.sh("gpuexec-sim reset 0")
    assert host.says(rootfs, NODES, "--gpus", "device=0") == ["/dev/nvidia0"]


@pytest.mark.parametrize(("action", "code"), [("reboot", 125), ("drain-and-reset", 0)])
def test_the_recovery_action_decides_what_an_nvlink_5_error_means(boot, rootfs, action, code):
    host = boot(driver=RECENT)
    host.configure('gpu.health.sample_interval = "1h"')
    task = host.start(rootfs, "--gpus", "1")
    host.sh(f"gpuexec-sim xid 0 145; gpuexec-sim needs 0 {action}; gpuexec-sim xid 0 154 --unheard")
    eventually(host.path(f"{STATE}/quarantine/{uuid_of(0)}.json").exists)
    said = task.communicate("\n")[1]
    assert (task.returncode, "XID 145" in said, "the driver asks for a re" in said) == (code, True, True)


def test_a_gpu_with_no_memory_of_its_own_has_the_hosts(boot):
    assert boot(gpus=[{"memory": 0}]).json("gpus")["gpus"][0]["memory"] == kernel.host_memory()


def test_a_mig_instance_needs_no_root(boot):
    user = boot(gpus=[{"mig_instances": 2}]).as_user(4321)
    assert user.says(None, "echo /dev/nvidia-caps/*; sleep 0.3", "--gpus", "device=0:1") == [
        "/dev/nvidia-caps/nvidia-cap30 /dev/nvidia-caps/nvidia-cap31"
    ]


def test_an_imex_channel_needs_no_nvidia_modprobe_that_can_make_it(boot, rootfs, folder):
    node = "nvidia-caps-imex-channels/channel0"
    host = boot(driver=RECENT, imex_channels=1, missing_nodes=[node])
    host.configure("gpu.imex_channels = [0]")
    (job := folder / "job.json").write_text(json.dumps({"imex_channels": [0]}))
    assert host.says(rootfs, f"probe open /dev/{node}", job, "--gpus", "1") == [f"/dev/{node} allowed"]


def test_with_no_nvidia_modprobe_a_gpus_node_is_made_as_nvml_would_make_it(boot):
    parameters = "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 44\nDeviceFileMode: 432\n"
    host = boot(modprobe="absent", missing_nodes=["nvidia1"], proc_files={"params": parameters})
    assert listed(host) == {"0": None, "1": None}
    assert host.sh("stat -c '%a %g %t:%T' /dev/nvidia1") == "660 44 c3:1\n"
