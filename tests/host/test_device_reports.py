"""Public bug reports about device nodes, health and requirements, and the choice of GPUs."""

import json

import pytest
from support import DRIVER, LIB64, assert_refused, images
from support.host import STATE

from executor.simulator.scenario import uuid_of

GPU = ("--gpus", "1")
WORKS = "probe load libcuda.so.1; probe cuda"
WORKED = [f"{LIB64}/libcuda.so.1 {DRIVER}", "error=0 devices=1"]
NODES = "echo /dev/nvidia[0-9]"
QUICK = 'gpu.health.sample_interval = "20ms"\n'


def faults(host):
    return [bool(gpu["fault"]) for gpu in host.json("gpus")["gpus"]]


def test_b16_missing_nodes_are_made_before_the_launch(boot, rootfs):
    host = boot(uvm_loaded=False, missing_nodes=["nvidiactl", "nvidia0", "nvidia1"])
    assert host.says(rootfs, WORKS, *GPU) == WORKED
    assert host.path("/dev/nvidia-uvm").exists()


@pytest.mark.parametrize(
    ("modprobe", "phrases"),
    [
        ("fails", ["`/usr/bin/nvidia-modprobe -u -c 0` exited with status 1", "Key was rejected by service"]),
        ("hangs", ["`/usr/bin/nvidia-modprobe -u -c 0` did not finish within 1 s"]),
        ("absent", ["nvidia-modprobe is not installed", "modprobe nvidia-uvm"]),
    ],
)
def test_b16_a_failure_shows_the_command_and_its_output(boot, rootfs, modprobe, phrases):
    host = boot(uvm_loaded=False, modprobe=modprobe)
    host.configure('gpu.modprobe_timeout = "1s"' * (modprobe == "hangs"))
    before = host.snapshot()
    assert_refused(host.run(rootfs, WORKS, *GPU), "/dev/nvidia-uvm", *phrases)
    host.wait_until_like(before)


def test_b17_the_live_major_is_used_over_a_stale_node(boot, rootfs):
    host = boot(uvm_major=510)
    host.says(rootfs, WORKS, *GPU)
    host.output("gpuexec-sim", "reload", "--uvm-major", "509")
    result = host.run(rootfs, f"{WORKS}; stat -c %t /dev/nvidia-uvm /dev/nvidia-uvm-tools", *GPU)
    assert result.stdout.splitlines() == [*WORKED, f"{509:x}", f"{509:x}"]
    assert "has major 510, but the kernel now uses 509" in result.stderr


def test_b18_an_index_is_not_a_minor(boot, rootfs):
    host = boot(gpus=[{"minor": minor} for minor in (2, 3, 0, 1)])
    script = f"{WORKS}; {NODES}; stat -c %t:%T /dev/nvidia2; echo $CUDA_VISIBLE_DEVICES $NVIDIA_VISIBLE_DEVICES; nvidia-smi -L"
    for name in ("0", uuid_of(0)):
        *lines, listed = host.says(rootfs, script, "--gpus", f"device={name}")
        assert lines == [*WORKED, "/dev/nvidia2", "c3:2", f"0 {uuid_of(0)}"]
        assert uuid_of(0) in listed


def test_b19_neither_the_image_nor_the_environment_grants_a_gpu(host, base_layer, folder):
    image = images.docker_archive(folder / "cuda.tar", [base_layer], {"Env": ["NVIDIA_VISIBLE_DEVICES=all"]})
    host.configure('security.capabilities = ["MKNOD"]')
    script = "mknod /dev/other c 195 1; probe open /dev/other; probe load libcuda.so.1; echo $NVIDIA_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES"
    assert host.says(image, script) == ["/dev/other denied", "libcuda.so.1 missing", "void"]
    greedy = "-e", f"NVIDIA_VISIBLE_DEVICES={uuid_of(1)}", "-e", f"CUDA_VISIBLE_DEVICES={uuid_of(1)}"
    assert host.says(image, script, *GPU, *greedy) == [
        "/dev/other denied",
        WORKED[0],
        f"{uuid_of(0)} 0",
    ]


def test_a_job_may_narrow_its_own_grant(host, rootfs):
    assert host.says(rootfs, "echo $CUDA_VISIBLE_DEVICES", "--gpus", "2", "-e", "CUDA_VISIBLE_DEVICES=1") == [
        "1"
    ]


def test_b20_lost_access_is_reported_as_the_hosts_fault(boot, rootfs):
    host = boot("--cgroup-v1")
    host.configure(QUICK)
    task = host.start(rootfs, *GPU, before=WORKS)
    assert task.lines == WORKED
    host.sh("echo c 195:0 rw | tee /sys/fs/cgroup/devices/gpuexec-*/devices.deny")
    assert task.wait() == 125
    assert "lost its access to /dev/nvidia0" in task.stderr.read()
    assert faults(host) == [False, False]


def test_b21_a_mig_instance_gets_its_parent_and_only_its_own_capabilities(boot, rootfs):
    host = boot(gpus=[{"mig_instances": 2}, {}])
    ids = {gpu["id"]: gpu["uuid"] for gpu in host.json("gpus")["gpus"]}
    script = f"{WORKS}; echo /dev/nvidia? /dev/nvidia-caps/* $CUDA_VISIBLE_DEVICES"
    first = host.start(rootfs, "--gpus", "device=0:0", before=script)
    assert first.lines == [
        *WORKED,
        f"/dev/nvidia0 /dev/nvidia-caps/nvidia-cap21 /dev/nvidia-caps/nvidia-cap22 {ids['0:0']}",
    ]
    assert (
        "cap30 /dev/nvidia-caps/nvidia-cap31"
        in host.says(rootfs, script, "--gpus", f"device={ids['0:1']}")[-1]
    )
    assert_refused(host.run(rootfs, ":", "--gpus", "device=0:0"), "GPU 0:0 is held by")
    assert_refused(host.run(rootfs, ":", "--gpus", "device=0"), "is in MIG mode")
    assert host.says(rootfs, NODES, "--gpus", "all") == ["/dev/nvidia1"]
    host.sh("gpuexec-sim xid 0 48 --gpu-instance 3; gpuexec-sim xid 0 95 --gpu-instance 2")
    assert (first.wait(), "XID 95" in first.stderr.read()) == (125, True)
    assert faults(host) == [False, True, False, False]


@pytest.mark.parametrize("health", ["lost", "hung"])
def test_b22_one_bad_gpu_does_not_block_the_others(boot, rootfs, health):
    host = boot(gpus=[{}, {"health": health}, {}, {}])
    host.configure('gpu.nvml_timeout = "2s"')
    result = host.run(rootfs, f"probe load libcuda.so.1; probe cuda; {NODES}", "--gpus", "all")
    assert result.stdout.splitlines() == [
        WORKED[0],
        "error=0 devices=3",
        "/dev/nvidia0 /dev/nvidia2 /dev/nvidia3",
    ]
    assert f"GPU 1 ({uuid_of(1)}) is left out" in result.stderr
    # A GPU that has hung once is not asked again, so even this long a limit costs nothing.
    host.configure('gpu.nvml_timeout = "1h"')
    assert_refused(host.run(rootfs, ":", "--gpus", "device=1"), "has a hardware fault")
    assert faults(host) == [False, True, False, False]


def test_a_hang_in_nvml_does_not_block_supervision(boot, rootfs):
    host = boot()
    host.configure(QUICK)
    before = host.snapshot()
    task = host.start(rootfs, *GPU, before="trap 'exit 7' TERM", after="sleep 1000 & wait")
    host.sh("gpuexec-sim xid 0 13; gpuexec-sim hang 0")
    task.terminate()
    assert task.wait() == 7
    host.wait_until_like(before)


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ("xid 0 48", "XID 48"),
        ("xid 0 79", "fell off the bus"),
        ("ecc 0", "double-bit"),
        ("lose 0", "is lost"),
    ],
)
def test_b23_a_hardware_fault_fails_only_that_gpus_task_until_cleared(boot, rootfs, event, words):
    host = boot()
    host.configure(QUICK)
    victim, bystander = (host.start(rootfs, *GPU, after=f"read _; {WORKS}") for _ in range(2))
    host.sh(f"gpuexec-sim xid 1 13; gpuexec-sim xid 1 94; gpuexec-sim {event}")
    assert victim.wait() == 125
    said = victim.stderr.read()
    assert "the hardware was at fault" in said and words in said
    stdout, stderr = bystander.communicate("\n")
    assert (bystander.returncode, stdout.splitlines()) == (0, WORKED)
    assert "XID 13" in stderr and "XID 94" in stderr

    host.sh("gpuexec-sim heal 0")
    assert host.says(rootfs, NODES, *GPU) == ["/dev/nvidia1"]
    assert_refused(host.run(rootfs, ":", "--gpus", "2"), "quarantined since", "gpuexec gpus clear")
    host.output("gpuexec", "gpus", "clear")
    assert host.says(rootfs, NODES, *GPU) == ["/dev/nvidia0"]


def test_a_fault_that_crashes_the_task_before_its_report_is_still_the_cause(boot, rootfs):
    host = boot()
    host.configure('gpu.health.sample_interval = "1h"')
    task = host.start(rootfs, *GPU, after="read _; exit 1")
    host.sh("gpuexec-sim xid 0 13; gpuexec-sim lose 0")
    assert "the hardware was at fault" in task.communicate("\n")[1]


def test_a_reboot_ends_a_quarantine_and_the_policy_can_be_changed(boot, rootfs):
    host = boot()
    host.configure("gpu.health.fatal_xids = [13]")
    task = host.start(rootfs, *GPU)
    host.sh("gpuexec-sim xid 0 79; gpuexec-sim xid 0 13")
    assert (task.wait(), faults(host)) == (125, [True, False])
    assert "not the task: XID 13" in task.stderr.read()
    entry = host.path(f"{STATE}/quarantine/{uuid_of(0)}.json")
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"boot_id": "an earlier boot"}))
    assert faults(host) == [False, False]


def test_b24_an_unmet_requirement_is_refused_first_with_the_facts_and_the_override(boot, base_layer, folder):
    host = boot(driver="530.30.02")
    env = ["NVIDIA_REQUIRE_CUDA=cuda>=12.2 brand=nvidia,driver>=525,driver<526"]
    image = images.docker_archive(folder / "cuda.tar", [base_layer], {"Env": env})
    assert_refused(
        host.run(image, WORKS, *GPU),
        "cuda>=12.2",
        "driver 530.30.02",
        "CUDA 12.1",
        "brand nvidia",
        "NVIDIA_DISABLE_REQUIRE=1",
    )
    assert_refused(
        host.run(image, WORKS, *GPU, "-e", "NVIDIA_REQUIRE_CUDA=cuda=>12"), "NVIDIA_REQUIRE_CUDA is malformed"
    )
    assert (
        host.says(image, WORKS, *GPU, "-e", "NVIDIA_DISABLE_REQUIRE=1")[0]
        == f"{LIB64}/libcuda.so.1 530.30.02"
    )
    host.sh("gpuexec-sim upgrade 525.60.13; gpuexec-sim reload")
    assert host.says(image, WORKS, *GPU)[0] == f"{LIB64}/libcuda.so.1 525.60.13"


def test_the_jobs_own_needs_choose_the_gpu(boot, rootfs, folder):
    host = boot(gpus=[{"model": "Tesla T4", "memory": "16g", "compute_capability": "7.5"}, {}])

    def run(**needs):
        (job := folder / "job.json").write_text(json.dumps({"requires": needs}))
        return host.run(rootfs, NODES, job, *GPU)

    for needs in ({"gpu_memory": "24g"}, {"compute_capability": 8}, {"model": "a100"}):
        assert run(**needs).stdout == "/dev/nvidia1\n"
    assert_refused(run(driver="560"), f"driver 560 or later, but this host has {DRIVER}")
    assert_refused(run(cuda="12.10"), "CUDA 12.10 or later, but this host has 12.4")


def test_the_best_connected_free_set_is_chosen(boot, rootfs):
    gpus = [
        {"numa_node": index // 3, "pcie_switch": switch} for index, switch in enumerate((0, 1, 1, 2, 3, 4))
    ]
    host = boot(gpus=gpus, nvlinks=[[3, 5, 4]])
    tasks = [host.start(rootfs, "--gpus", "2", before=NODES) for _ in range(2)]
    assert [task.lines for task in tasks] == [["/dev/nvidia3 /dev/nvidia5"], ["/dev/nvidia1 /dev/nvidia2"]]
    links = host.json("gpus")["gpus"][3]["links"]
    assert [links[uuid_of(index)] for index in (0, 4, 5)] == ["SYS", "NODE", "NV4"]
    assert "NV4" in host.output("gpuexec", "gpus")


def test_nvswitch_and_imex_nodes_are_the_operators_to_give(boot, rootfs, folder):
    host = boot(nvswitches=1, imex_channels=2)
    (job := folder / "job.toml").write_text("imex_channels = [1]")
    script = "probe open /dev/nvidia-nvswitch0 /dev/nvidia-caps-imex-channels/channel0 /dev/nvidia-caps-imex-channels/channel1 | cut -d' ' -f2"
    assert (
        host.says(rootfs, script, *GPU, "-e", "NVIDIA_NVSWITCH=enabled", "-e", "NVIDIA_IMEX_CHANNELS=0")
        == ["absent"] * 3
    )
    assert_refused(host.run(rootfs, script, job, *GPU), "IMEX channel 1 is not open")
    host.configure("[gpu]\nnvswitch = true\nimex_channels = [0, 1]")
    assert host.says(rootfs, script, job, *GPU) == ["allowed", "absent", "allowed"]


def test_a_gpu_that_has_not_joined_its_fabric_is_refused(boot, rootfs):
    host = boot(gpus=[{"compute_capability": "9.0"}], nvswitches=4, fabric_manager=False)
    assert_refused(host.run(rootfs, WORKS, *GPU), "error 802", "nvidia-fabricmanager")


def test_a_gpu_that_the_kernel_has_and_nvml_does_not_is_a_fault(boot):
    host = boot()
    host.sh("""cd /proc/driver/nvidia/gpus; mkdir 0000:1c:00.0; mknod -m 666 /dev/nvidia2 c 195 2
        printf 'GPU UUID: GPU-????\\nDevice Minor: 2\\n' > 0000:1c:00.0/information""")
    assert faults(host) == [False, False, True]
    assert host.gpuexec("doctor").returncode == 1


def test_a_hung_gpu_whose_proc_file_hangs_too_is_quarantined_by_its_address(boot, rootfs):
    host = boot(gpus=[{"health": "hung"}, {}])
    host.sh("cd /proc/driver/nvidia/gpus/0000:1a:00.0; rm information; mkfifo information")
    host.configure('gpu.nvml_timeout = "3s"')
    assert host.says(rootfs, NODES, *GPU) == ["/dev/nvidia1"]
    assert host.path(f"{STATE}/quarantine/PCI-0000:1a:00.0.json").exists()


def test_before_hopper_a_missing_fabric_manager_is_told_from_the_process_list(boot, rootfs):
    host = boot(nvswitches=6, fabric_manager=False)
    assert "no fabric manager is seen" in host.run(rootfs, ":", *GPU).stderr
    host.sh("cp /bin/sleep kthreadd; ./kthreadd 1000 > /dev/null 2>&1 &")
    assert_refused(host.run(rootfs, ":", *GPU), "error 802")
