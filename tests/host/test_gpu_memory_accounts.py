"""The simulator's accounts of GPU memory, as the stand-ins for libcuda and NVML show them."""

import json
import shutil
from subprocess import PIPE

import pytest
from support import images, need
from support.cuda import OUT_OF_MEMORY
from support.nvml import ask_nvml, gpu_processes, used_mib

CONTEXT_MIB = 256


@pytest.fixture
def host(host):
    yield host
    host.sh("for gpu in 0 1; do gpuexec-sim vacate $gpu; gpuexec-sim heal $gpu; done")


def start(host, rootfs, *steps, flags=("--gpus", "device=0")):
    """Returns a task that has taken these steps, and now waits for a line before each further step."""
    command = "gpuexec", "run", "-i", "--image", rootfs, *flags, "--", "allocate"
    task = host.spawn(*command, *steps, stdin=PIPE)
    for _ in range(steps.index("read")):
        assert task.stdout.readline().startswith(("allocated", "busy")), task.communicate()
    return task


def test_a_tasks_memory_is_listed_under_its_pid_on_the_host_until_it_is_freed_or_dies(host, rootfs, runtime):
    task = start(host, rootfs, "1g", "2g", "read", "free", "read")
    [(pid, mib)] = gpu_processes(host, 0).items()
    assert host.processes()[pid].startswith("allocate 1g")
    assert (mib, used_mib(host, 0), used_mib(host, 1)) == (3072 + CONTEXT_MIB, 3072 + CONTEXT_MIB, 0)
    print(file=task.stdin, flush=True)
    assert task.stdout.readline() == "freed\n"
    assert gpu_processes(host, 0) == {pid: 1024 + CONTEXT_MIB}
    host.output("kill", "-9", pid)
    task.communicate()
    assert (gpu_processes(host, 0), used_mib(host, 0)) == ({}, 0)


def test_a_pid_namespace_sees_its_own_processes_and_everyones_memory(host, rootfs):
    host.occupy_gpu(0, "4g")
    inside = "unshare", "--pid", "--fork", "--mount-proc"
    question = """(
        cuda := ctypes.CDLL("libcuda.so.1"), cuda.cuInit(0),
        cuda.cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0),
        [[p.pid for p in nvmlDeviceGetComputeRunningProcesses(gpu)], nvmlDeviceGetMemoryInfo(gpu).used >> 20],
    )[-1]"""
    assert ask_nvml(host, 0, question, under=inside) == [[1], 4096 + CONTEXT_MIB]


@pytest.mark.parametrize("take", ["occupy_gpu", "leave_memory"])
def test_a_task_gets_no_more_than_others_have_left(host, rootfs, take):
    task = start(host, rootfs, "1g", "read", "info", "8g", "1g")
    getattr(host, take)(0, "30g")
    lines = task.communicate("\n")[0].splitlines()
    assert lines == [f"{9216 - CONTEXT_MIB} of 40960 MiB free", "allocated 9216 MiB", OUT_OF_MEMORY]
    assert (used_mib(host, 0), len(gpu_processes(host, 0))) == (30720, int(take == "occupy_gpu"))


def test_processes_that_race_for_memory_never_get_more_than_there_is(host, rootfs):
    racers = [host.spawn(rootfs / "bin/allocate", "info", "read", "9g", "read", stdin=PIPE) for _ in range(8)]
    for racer in racers:
        assert racer.stdout.readline().endswith("MiB free\n")
    for racer in racers:
        print(file=racer.stdin, flush=True)
    answers = sorted(racer.stdout.readline().strip() for racer in racers)
    assert answers == ["allocated 9216 MiB"] * 4 + [OUT_OF_MEMORY] * 4
    for racer in racers:
        racer.communicate()


def test_two_hosts_have_accounts_of_their_own(host, boot):
    host.occupy_gpu(0, "30g")
    other = boot()
    assert (gpu_processes(other, 0), used_mib(other, 0), used_mib(host, 0)) == ({}, 0, 30720)


def test_occupants_have_a_kind_a_name_a_user_and_a_load(host):
    trainer, desktop = (
        host.occupy_gpu(1, "8g", percent=70, uid=4321),
        host.occupy_gpu(1, "64m", graphics=True),
    )
    assert gpu_processes(host, 1) == {trainer: 8192}
    assert gpu_processes(host, 1, "Graphics") == {desktop: 64}
    assert [host.path(f"/proc/{pid}/comm").read_text() for pid in (trainer, desktop)] == [
        "python\n",
        "Xorg\n",
    ]
    assert ask_nvml(host, 1, f"nvmlSystemGetProcessName({desktop})").endswith("/Xorg")
    assert host.path(f"/proc/{trainer}").stat().st_uid == 4321
    assert "does not have 32" in host.call("gpuexec-sim", "occupy", "1", "32g").stderr
    assert "in use by another process" in host.call("gpuexec-sim", "reset", "1").stderr
    host.vacate_gpu(1)
    assert (used_mib(host, 1), {trainer, desktop} & set(host.processes())) == (0, set())


def test_each_process_has_its_own_utilisation_and_an_idle_one_has_none(host, rootfs):
    samples = "[[s.pid, s.smUtil] for s in nvmlDeviceGetProcessUtilization(gpu, 0)]"
    task = start(host, rootfs, "1g", "read", "busy=30", "read")
    [pid] = gpu_processes(host, 0)
    assert ask_nvml(host, 0, samples) == "NVMLError_NotFound"
    print(file=task.stdin, flush=True)
    assert task.stdout.readline() == "busy\n"
    other = host.occupy_gpu(0, "1g", percent=45)
    assert dict(ask_nvml(host, 0, samples)) == {pid: 30, other: 45}
    assert ask_nvml(host, 0, "nvmlDeviceGetUtilizationRates(gpu).gpu") == 75
    task.communicate()


def test_a_reset_completes_a_row_remap_and_frees_leftover_memory(host):
    rows = "nvmlDeviceGetRemappedRows(gpu)[2:]"
    host.remap_row(0), host.remap_row(1, failed=True), host.leave_memory(0, "2g")
    assert (ask_nvml(host, 0, rows), ask_nvml(host, 1, rows), used_mib(host, 0)) == ([1, 0], [0, 1], 2048)
    host.output("gpuexec-sim", "reset", "0")
    assert (ask_nvml(host, 0, rows), used_mib(host, 0)) == ([0, 0], 0)


def test_a_mig_instance_has_its_own_part_of_the_memory(boot, rootfs):
    host = boot(gpus=[{"mig_instances": 4}])
    task = start(host, rootfs, "8g", "read", flags=("--gpus", "device=0:0"))
    result = host.run(rootfs, "allocate 9g 1g", "--gpus", "device=0:1")
    assert result.stdout.splitlines() == ["allocated 9216 MiB", OUT_OF_MEMORY]
    assert task.communicate()[0] == "done\n"


def set_limit(cgroup, hard, soft=0):
    limits = f"c_nvmlSetMemoryLimits_v1_t({json.dumps(cgroup)}.encode(), {soft}, {hard})"
    return f"nvmlDeviceSetMemoryLimits_v1(gpu, {limits})"


def test_from_615_a_cgroups_limit_binds_all_its_processes_and_no_others(boot, rootfs):
    host = boot(driver="615.20.01")
    task = host.start(
        rootfs, "--gpus", "device=0", after="read _; allocate 3g sleep=1000 | allocate read 2g 1g"
    )
    [cgroup] = host.sh(
        "find /sys/fs/cgroup -path '*/devices/*' -name 'gpuexec-*' -o -path '*/gpuexec-*' -name task"
    ).split()
    assert ask_nvml(host, 0, set_limit(cgroup, 6 << 30, soft=1 << 30)) is None
    print(file=task.stdin, flush=True)
    assert [task.stdout.readline().strip() for _ in range(2)] == ["allocated 2048 MiB", OUT_OF_MEMORY]
    assert host.output(rootfs / "bin/allocate", "20g").splitlines() == ["allocated 20480 MiB", "done"]

    def limits():
        asked = f"limits := c_nvmlGetMemoryLimits_v1_t({json.dumps(cgroup)}.encode())"
        answer = "[limits.softLimit, limits.hardLimit, limits.currentUsed >> 20]"
        return ask_nvml(host, 0, f"({asked}, nvmlDeviceGetMemoryLimits_v1(gpu, limits), {answer})[-1]")

    assert limits() == [1 << 30, 6 << 30, 3072 + CONTEXT_MIB]
    assert ask_nvml(host.as_user(4321), 0, set_limit(cgroup, 1 << 40)) == "NVMLError_NoPermission"
    assert ask_nvml(host, 0, set_limit("/tmp", 1 << 30)) == "NVMLError_InvalidArgument"
    assert ask_nvml(host, 0, set_limit(cgroup, "NVML_DEVICE_MEMORY_LIMIT_MAX")) is None
    assert limits()[:2] == [0, (1 << 64) - 1]


def test_before_615_there_is_no_limit_to_set(host):
    assert ask_nvml(host, 0, set_limit("/sys/fs/cgroup", 1 << 30)) == "NVMLError_FunctionNotFound"


def test_memory_is_counted_in_an_image_with_musl(host, folder):
    need(shutil.which("musl-gcc"), "musl-gcc")
    lines = host.says(images.make_rootfs(folder / "musl", "musl-gcc"), "allocate 1g info", "--gpus", "1")
    assert lines == ["allocated 1024 MiB", f"{39936 - CONTEXT_MIB} of 40960 MiB free", "done"]


def test_a_destroyed_context_frees_its_allocations_and_leaves_the_list(host):
    question = """(
        cuda := ctypes.CDLL("libcuda.so.1"), cuda.cuInit(0),
        cuda.cuCtxCreate_v2(ctypes.byref(context := ctypes.c_void_p()), 0, 0),
        cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(1)),
        during := nvmlDeviceGetMemoryInfo(gpu).used >> 20,
        cuda.cuCtxDestroy_v2(context),
        [during, nvmlDeviceGetMemoryInfo(gpu).used, nvmlDeviceGetComputeRunningProcesses(gpu)],
    )[-1]"""
    assert ask_nvml(host, 0, question) == [CONTEXT_MIB + 2, 0, []]
