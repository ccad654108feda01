"""NVIDIA's own libcuda, NVML and MPS on the simulated kernel module. No kernel runs on any GPU."""

from subprocess import PIPE

import pytest
from support import images
from support.cuda import OUT_OF_MEMORY, MpsDaemon, cuda_rootfs, real_cuda
from support.nvml import ask_nvml, gpu_processes, real_nvml, used_mib

from executor.simulator.scenario import uuid_of

# The indices and the minors differ, as they do on real hosts.
GPUS = [{"minor": 1}, {"minor": 0}]
CONTEXT_MIB = range(100, 1000)


@pytest.fixture(scope="module")
def _shared_host(boot_for_module):
    host = boot_for_module(gpus=GPUS, **real_cuda())
    host.user = host.as_user(4321)
    return host


@pytest.fixture(scope="module")
def stand_in(boot_for_module):
    return boot_for_module(gpus=GPUS)


@pytest.fixture(scope="module")
def image(rootfs, workspace):
    return images.docker_archive(workspace / "cuda.tar", [images.tar_of_folder(cuda_rootfs(rootfs))])


@pytest.fixture
def host(host):
    yield host
    host.sh("for gpu in 0 1; do gpuexec-sim vacate $gpu; done")


def check_a_task_allocates_on_its_gpu_alone(host, starter, *root, allocate="allocate"):
    steps = "2g", "1g", "read", "free", "read", "device=1"
    task = starter.spawn(
        "gpuexec", "run", "-i", *root, "--gpus", "device=1", "--", allocate, *steps, stdin=PIPE
    )
    assert [task.stdout.readline() for _ in range(2)] == ["allocated 2048 MiB\n", "allocated 3072 MiB\n"]
    [(pid, mib)] = gpu_processes(host, 1).items()
    assert host.processes()[pid].startswith(f"{allocate} 2g") and mib - 3072 in CONTEXT_MIB
    assert (used_mib(host, 0), used_mib(host, 1)) == (0, pytest.approx(mib, abs=1))
    print(file=task.stdin, flush=True)
    assert (task.stdout.readline(), gpu_processes(host, 1)) == ("freed\n", {pid: mib - 1024})
    assert task.communicate("\n")[0] == "cuCtxCreate failed with CUDA error 101\n"
    assert (gpu_processes(host, 1), used_mib(host, 1)) == ({}, 0)


def test_a_task_allocates_in_an_image_with_no_driver(host, image, runtime):
    check_a_task_allocates_on_its_gpu_alone(host, host, "--image", image)


def test_a_task_with_no_image_allocates(host, rootfs):
    check_a_task_allocates_on_its_gpu_alone(host, host, allocate=rootfs / "bin/allocate")


@pytest.mark.parametrize("program", ["crun", "runc"])
def test_a_task_allocates_without_root(host, image, program):
    host.configure(f'runtime.program = "{program}"')
    check_a_task_allocates_on_its_gpu_alone(host, host.user, "--image", image)


def test_a_task_sees_its_own_process_and_runs_out_of_what_others_have_left(host, image):
    script = (
        "allocate 4g hold | (read _; nvidia-smi --query-compute-apps=pid,name --format=csv,noheader;"
        "pidof allocate; allocate 4g 4g; killall allocate)"
    )
    task = host.start(image, "--gpus", "device=0", after=f"read _; {script}")
    host.occupy_gpu(0, "20g"), host.leave_memory(0, "10g")
    listed, pid, *rest = task.communicate("\n")[0].splitlines()
    assert (listed, rest) == (f"{pid}, allocate", ["allocated 4096 MiB", OUT_OF_MEMORY])


def test_a_destroyed_context_frees_its_memory(host):
    question = """(
        cuda := ctypes.CDLL("libcuda.so.1"), cuda.cuInit(0),
        cuda.cuCtxCreate_v2(ctypes.byref(context := ctypes.c_void_p()), 0, 0),
        during := nvmlDeviceGetMemoryInfo(gpu).used >> 20,
        cuda.cuCtxDestroy_v2(context),
        [during, nvmlDeviceGetMemoryInfo(gpu).used >> 20],
    )[-1]"""
    during, after = ask_nvml(host, 0, question)
    assert during in CONTEXT_MIB and after == 0


def test_a_task_with_no_gpu_cannot_start_cuda(host, rootfs):
    result = host.run(None, f"unset CUDA_VISIBLE_DEVICES; {rootfs}/bin/allocate")
    # Error 304 says that the operating system has refused a call, here the opening of /dev/nvidiactl.
    assert (result.returncode, result.stdout) == (1, "cuInit failed with CUDA error 304\n")


@pytest.mark.parametrize(
    ("visible", "gpu_or_error"),
    [("1,0", 1), ("1,7,0", 1), (uuid_of(1), 1), ("0,0", 101), ("GPU-5151", 100), ("", 100), ("-1", 100)],
)
def test_the_stand_in_reads_cuda_visible_devices_as_the_real_one_does(
    host, stand_in, rootfs, visible, gpu_or_error
):
    for each in host, stand_in:
        env = {"CUDA_VISIBLE_DEVICES": visible}
        process = each.spawn(rootfs / "bin/allocate", "1g", "read", env=env, stdin=PIPE)
        if gpu_or_error < len(GPUS):
            assert process.stdout.readline() == "allocated 1024 MiB\n"
            assert len(gpu_processes(each, gpu_or_error)) == 1
        else:
            assert process.stdout.readline() == f"cuInit failed with CUDA error {gpu_or_error}\n"
        process.communicate()


def test_the_stand_in_for_nvidia_smi_lists_processes_as_the_real_one_does(host, stand_in):
    query = "--query-compute-apps=pid,name,used_memory,gpu_uuid,gpu_name,gpu_bus_id", "--format=csv"
    answers = []
    for each in host, stand_in:
        each.occupy_gpu(0, "64m", graphics=True)
        pid = each.occupy_gpu(1, "3g")
        answers.append(each.output("nvidia-smi", *query).replace(f"\n{pid},", "\nPID,"))
    stand_in.vacate_gpu(0), stand_in.vacate_gpu(1)
    assert answers[0] == answers[1] and f"/python, 3072 MiB, {uuid_of(1)}" in answers[0]


@pytest.mark.parametrize("series", ["535", "550"])
def test_the_real_nvml_tells_of_kinds_of_process_their_load_and_remapped_rows(boot, series):
    host = boot(**real_nvml(series))
    first, second = host.occupy_gpu(0, "8g", percent=40), host.occupy_gpu(0, "1g", percent=25)
    desktop = host.occupy_gpu(0, "64m", graphics=True)
    assert gpu_processes(host, 0) == {first: 8192, second: 1024}
    assert gpu_processes(host, 0, "Graphics") == {desktop: 64}
    samples = ask_nvml(host, 0, "[[s.pid, s.smUtil] for s in nvmlDeviceGetProcessUtilization(gpu, 0)]")
    assert dict(samples) == pytest.approx({first: 40, second: 25}, abs=2)
    rows = "nvmlDeviceGetRemappedRows(gpu)"
    assert ask_nvml(host, 0, rows) == [0, 0, 0, 0]
    host.remap_row(0), host.remap_row(1, failed=True)
    assert (ask_nvml(host, 0, rows), ask_nvml(host, 1, rows)) == ([0, 1, 1, 0], [0, 1, 0, 1])


def test_the_real_mps_daemon_serves_a_client_and_limits_it(host, rootfs):
    mps = MpsDaemon(host)
    env = mps.env | {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=2G"}
    client = host.spawn(rootfs / "bin/allocate", "1g", "read", "2g", env=env, stdin=PIPE)
    assert client.stdout.readline() == "allocated 1024 MiB\n"
    [pid] = mps.clients()
    assert gpu_processes(host, 0)[pid] - 1024 in CONTEXT_MIB
    assert client.communicate("\n")[0] == f"{OUT_OF_MEMORY}\n"
    mps.stop()


def test_the_real_libcuda_is_refused_a_gpu_that_it_would_misreport(boot):
    with pytest.raises(ValueError, match=r"only on GPUs of compute capability 8\.0"):
        boot(gpus=[{"compute_capability": "9.0"}], **real_cuda())
