"""gpuexec-executor under a real master and agent, in both deployments."""

import json

import pytest
from support import DRIVER, LIB64, eventually, images
from support.cluster import Framework
from support.host import BIN, STATE

from executor.simulator.scenario import uuid_of

TREE = "setsid sleep 1000 & (sleep 1000 &)"
WAIT = "echo ready; while [ ! -e go ]; do sleep 0.05; done"
SHARED_STATE = {"host_path": STATE, "container_path": STATE, "mode": "RW"}
MESOS_VOLUMES = "/run/mesos/isolators/gpu"


@pytest.fixture(params=[False, True], ids=["on-host", "own-rootfs"])
def launch(request, framework):
    def launch(command, job=None, **options):
        options = {"taskfs": "driverless", "own_rootfs": request.param, **options}
        return framework.launch({"command": command, **(job or {})}, **options)

    launch.own_rootfs = request.param
    return launch


def let_go(task):
    (task.sandbox / "sandbox/go").touch()
    return task.until("TASK_FINISHED")


def executor_pid(host):
    return min(pid for pid, line in host.processes().items() if line.rstrip().endswith("gpuexec-executor"))


@pytest.mark.parametrize("runtime_name", ["crun", "runc"])
def test_a_taskfs_with_no_driver_runs_nvidia_smi(cluster, launch, runtime_name):
    if not launch.own_rootfs:
        cluster.host.configure(f'runtime.program = "{runtime_name}"')
    task = launch("nvidia-smi && probe load libcuda.so.1 && probe cuda", gpus=1)
    last = task.until("TASK_FINISHED")
    assert task.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]
    assert (last.label("cause"), last.label("exit_code")) == ("task", "0")
    for line in (
        "Running from /usr/local/nvidia/bin/nvidia-smi",
        f"{LIB64}/libcuda.so.1 {DRIVER}",
        "error=0 devices=1",
    ):
        assert line in task.read("stdout").splitlines()


def test_the_same_taskfs_has_no_driver_without_gpuexec(launch):
    enter = "import os; os.chroot('taskfs'); os.execv('/bin/sh', ['sh', '-c', 'nvidia-smi; /bin/probe cuda'])"
    command = (
        f'/opt/gpuexec/bin/python3 -c "{enter}"'
        if launch.own_rootfs
        else "chroot taskfs /bin/sh -c 'nvidia-smi; probe cuda'"
    )
    task = launch(None, gpus=1, executor_command=command)
    assert task.until().state == "TASK_FAILED"
    assert "nvidia-smi: not found" in task.read("stderr")
    assert "libcuda.so.1 missing" in task.read("stdout")


def test_the_executor_in_its_own_rootfs_passes_the_inherited_volume_on(framework):
    task = framework.launch({"command": ["nvidia-smi"]}, gpus=1, own_rootfs=True, taskfs="driverless")
    assert task.until("TASK_RUNNING").label("driver_volume") == "/usr/local/nvidia"
    task.until("TASK_FINISHED")
    assert "lacks libnvidia-nvvm, libnvidia-gpucomp" in task.read("stderr")


def test_with_the_state_folder_shared_it_takes_the_hosts_complete_volume(cluster, framework):
    cluster.host.output("gpuexec", "driver", "build")
    job = {"command": "probe load libnvidia-nvvm.so.4"}
    task = framework.launch(job, gpus=1, own_rootfs=True, taskfs="driverless", volumes=[SHARED_STATE])
    task.until("TASK_FINISHED")
    assert f"{LIB64}/libnvidia-nvvm.so.4 {DRIVER}" in task.read("stdout")


def test_two_tasks_each_open_only_their_own_gpus(launch):
    script = f"probe open /dev/nvidia0 /dev/nvidia1 /dev/nvidia2; nvidia-smi -L; {WAIT}"
    tasks = [launch(script, gpus=count) for count in (1, 2)]
    minors = {uuid_of(0): 2, uuid_of(1): 0, uuid_of(2): 1}
    granted = []
    for task in tasks:
        task.wait_for_output("ready")
        granted += (uuids := task.until("TASK_RUNNING").label("gpus").split(","))
        for uuid, minor in minors.items():
            assert f"/dev/nvidia{minor} {'allowed' if uuid in uuids else 'absent'}" in task.read("stdout")
            assert (uuid in task.read("stdout")) == (uuid in uuids)
    assert sorted(granted) == sorted(minors)
    for task in tasks:
        let_go(task)


def test_of_two_versions_on_the_host_the_loaded_one_is_mounted(new_cluster, markers):
    """AURORA-1763. With the host's own files gone, only Mesos's volumes are left to choose from."""
    cluster = new_cluster(driver="352.39")
    for stem in ("libcuda", "libnvidia-ml"):
        newer = cluster.host.path(f"{MESOS_VOLUMES}/nvidia_535.104.05")
        images.put(newer, f"lib64/{stem}.so.535.104.05", markers.library(f"{stem}.so.1", "535.104.05"))
        images.link(newer, f"lib64/{stem}.so.1", f"{stem}.so.535.104.05")
    cluster.host.output("gpuexec-sim", "upgrade", "535.104.05")
    task = Framework(cluster).launch(
        {"command": "nvidia-smi; probe load libcuda.so.1"}, gpus=1, taskfs="driverless"
    )
    assert task.until("TASK_RUNNING").label("driver_volume") == f"/var{MESOS_VOLUMES}/nvidia_352.39"
    task.until("TASK_FINISHED")
    assert "Driver Version: 352.39" in task.read("stdout")
    assert f"{LIB64}/libcuda.so.1 352.39" in task.read("stdout")


def test_the_image_may_come_from_the_job(launch, base_layer, folder):
    archive = images.docker_archive(folder / "job.tar", [base_layer], {"Env": ["FROM=the image"]})
    volume = {"host_path": str(archive), "container_path": "job.tar", "mode": "RO"}
    task = launch("echo $FROM; probe cuda", {"image": "job.tar"}, gpus=1, taskfs=None, volumes=[volume])
    task.until("TASK_FINISHED")
    assert "the image\nerror=0 devices=1" in task.read("stdout")


def test_a_task_with_no_image_sees_none_of_the_executors_files(launch):
    script = f'nvidia-smi -L; echo seen: * .[a-z]* {STATE}/* "$MESOS_EXECUTOR_ID"; echo kept > "$MESOS_SANDBOX/file"'
    task = launch(script, gpus=1, taskfs=None, volumes=[SHARED_STATE] * launch.own_rootfs)
    task.until("TASK_FINISHED")
    assert f"seen: output .[a-z]* {STATE}/* \n" in task.read("stdout")
    assert task.read("stdout").count("GPU-5151") == 1
    assert task.read("sandbox/file") == "kept\n"


def test_the_task_stays_inside_the_mesos_containers_cgroups(cluster, launch):
    host, task = cluster.host, launch(f"sleep 1002 & {WAIT}", gpus=1)
    [pid] = eventually(lambda: [pid for pid, line in host.processes().items() if line == "sleep 1002 "])
    outer, inner = (host.sh(f"cat /proc/{who}/cgroup").splitlines() for who in (executor_pid(host), pid))
    assert any(f"devices:/mesos/{task.sandbox.name}/gpuexec-" in line for line in inner)
    assert all(below.startswith(above) for above, below in zip(outer, inner, strict=True))
    let_go(task)


@pytest.mark.parametrize("end", ["TASK_FINISHED", "TASK_FAILED", "TASK_KILLED"])
def test_nothing_is_left(cluster, launch, end):
    launch("true").until(), cluster.wait_until_idle()
    before = cluster.host.snapshot()
    last = {"TASK_FINISHED": "exit 0", "TASK_FAILED": "exit 3", "TASK_KILLED": WAIT}[end]
    task = launch(f"{TREE}; {last}", gpus=1)
    if end == "TASK_KILLED":
        task.wait_for_output("ready"), task.kill()
    task.until(end)
    assert not any(line.startswith("sleep 1000") for line in cluster.host.processes().values())
    cluster.host.wait_until_like(before)
    assert not list(task.sandbox.glob(".gpuexec/*/upper"))


def test_after_the_executor_is_killed_the_next_command_removes_the_rest(cluster, launch):
    host = cluster.host
    launch("true").until(), cluster.wait_until_idle()
    before = host.snapshot()
    task = launch(f"{TREE}; {WAIT}", gpus=3, volumes=[SHARED_STATE] * launch.own_rootfs)
    task.wait_for_output("ready")
    guard = next(pid for pid, line in host.processes().items() if "gpuexec-guard" in line)
    host.sh(f"kill -9 {guard} {executor_pid(host)}")
    assert task.until("TASK_FAILED").reason == "REASON_EXECUTOR_TERMINATED"
    host.wait_until_like(before, "processes", "mounts")
    assert host.added_since(before)["files"]
    assert [gpu["holder"] for gpu in host.json("gpus")["gpus"]] == [None] * 3
    assert not host.added_since(before)
    assert not list(task.sandbox.glob(".gpuexec/*/upper"))


def test_the_next_executor_takes_over_a_killed_ones_gpus(cluster, launch):
    volumes = [SHARED_STATE] * launch.own_rootfs
    task = launch(WAIT, gpus=3, volumes=volumes)
    task.wait_for_output("ready")
    guard = next(pid for pid, line in cluster.host.processes().items() if "gpuexec-guard" in line)
    cluster.host.sh(f"kill -9 {guard} {executor_pid(cluster.host)}")
    task.until("TASK_FAILED")
    launch("probe cuda", gpus=3, volumes=volumes).until("TASK_FINISHED")


def test_sigterm_reaches_the_task_and_a_killed_task_is_killed_even_if_it_exits_0(launch):
    task = launch("trap 'echo caught; exit 0' TERM; echo ready; sleep 1000 & wait")
    task.wait_for_output("ready"), task.kill(grace=60)
    assert task.until("TASK_KILLED").label("cause") == "killed"
    assert "caught" in task.read("stdout")
    assert task.states[-2:] == ["TASK_KILLING", "TASK_KILLED"]


def test_a_second_kill_shortens_the_grace(launch):
    policy = {"grace_period": {"nanoseconds": 3600 * 10**9}}
    task = launch(f"trap 'echo ignored' TERM; {WAIT}", kill_policy=policy)
    task.wait_for_output("ready"), task.kill(), task.wait_for_output("ignored")
    assert task.until("TASK_KILLING") and task.states[-1] == "TASK_KILLING"
    task.kill(grace=0)
    assert task.until("TASK_KILLED").label("exit_code") == "137"


def test_shutdown_stops_the_task_with_sigterm(cluster):
    framework = Framework(cluster)
    task = framework.launch(
        {"command": "trap 'echo caught; exit' TERM; echo ready; sleep 1000 & wait"}, taskfs="driverless"
    )
    task.wait_for_output("ready"), framework.close(), task.wait_for_output("caught")
    cluster.wait_until_idle()
    assert "TASK_KILLED" in task.read("gpuexec.log")


def test_a_clash_with_gpuexec_run_fails_the_launch_and_names_the_holder(cluster, launch, rootfs):
    holder = cluster.host.start(rootfs, "--gpus", "all", "--name", "squatter")
    last = launch("echo started", gpus=1, volumes=[SHARED_STATE] * launch.own_rootfs).until("TASK_FAILED")
    assert "held by `gpuexec run` 'squatter'" in last.message and "gpu.leasable" in last.message
    holder.communicate("\n")


def test_gpuexec_run_leaves_a_mesos_tasks_gpus_alone(cluster, launch, rootfs):
    task = launch(WAIT, gpus=2, volumes=[SHARED_STATE] * launch.own_rootfs)
    granted = task.until("TASK_RUNNING").label("gpus")
    assert cluster.host.says(rootfs, "echo $NVIDIA_VISIBLE_DEVICES", "--gpus", "1")[0] not in granted
    assert f"the Mesos task '{task.id}'" in cluster.host.run(rootfs, ":", "--gpus", "2").stderr
    let_go(task)


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b"", "TaskInfo.data is empty"),
        (b"{not json", "not valid JSON"),
        ({"comand": "true"}, "did you mean `command`"),
        ({"command": "true", "image": "./absent.tar"}, "No such file"),
        ({"command": "true", "gpus": 1}, "the TaskInfo's resources hold 0"),
        ({"command": "true", "gpus": 0.5}, "not a whole number"),
        ({"command": ["absent"]}, "'absent' was not found"),
        ({"command": "true", "volumes": ["/usr:/x"]}, "policy.host_paths"),
        ({"command": "true", "volumes": [".:/x"]}, "the executor's own folder"),
        ({"command": "true", "image": "/usr"}, "policy.host_paths"),
    ],
)
def test_bad_input_is_task_failed_with_the_message(framework, data, phrase):
    task = framework.launch(data)
    last = task.until("TASK_FAILED")
    assert phrase in last.message
    assert last.label("cause") == "invalid"
    assert "TASK_RUNNING" not in task.states and "Traceback" not in task.read("stderr")


def test_a_host_fault_is_task_failed_with_the_cause_host(cluster, framework):
    cluster.host.configure('runtime.program = "absent"')
    last = framework.launch({"command": "true"}).until("TASK_FAILED")
    assert (last.label("cause"), "no OCI runtime" in last.message) == ("host", True)


def test_an_agent_that_does_not_isolate_gpus_is_named_as_the_cause(cluster, framework):
    widen = (
        "for n in 0 1 2; do echo c 195:$n rw > /sys/fs/cgroup/devices/mesos/${PWD##*/}/devices.allow; done"
    )
    task = framework.launch(
        {"command": "true"}, gpus=1, executor_command=f"{widen}; exec {BIN}/gpuexec-executor"
    )
    assert "the agent granted 1 GPUs, but the executor can open 3" in task.until("TASK_FAILED").message


def test_running_out_of_memory_is_reported_as_such(cluster, launch):
    if not cluster.has_memory_cgroup:
        pytest.skip("beside cgroup v2, a Mesos 1.11 agent cannot limit memory")
    last = launch("probe allocate 200", mem=64).until("TASK_FAILED")
    assert (last.label("cause"), last.reason) == ("oom", "REASON_CONTAINER_LIMITATION_MEMORY")
    assert "its limit is 64 MiB" in last.message


def test_a_task_that_ends_while_the_agent_is_down_is_still_reported(new_cluster):
    cluster = new_cluster()
    task = Framework(cluster).launch({"command": WAIT}, gpus=1, taskfs="driverless")
    task.until("TASK_RUNNING")
    cluster.agent.kill(), cluster.agent.wait()
    (task.sandbox / "sandbox/go").touch()
    eventually(lambda: "TASK_FINISHED" in task.read("gpuexec.log"))
    cluster.start_agent()
    task.until("TASK_FINISHED")
    assert task.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]


def test_a_gpu_fault_fails_the_task_and_then_each_launch_on_that_gpu(new_cluster):
    cluster = new_cluster(gpus=[{"utilization": 80, "memory_used": "3g"}])
    cluster.host.configure('gpu.health.sample_interval = "20ms"')
    framework = Framework(cluster)
    task = framework.launch({"command": WAIT}, gpus=1, taskfs="driverless")
    task.until("TASK_RUNNING")
    for code in (13, 79):
        cluster.host.output("gpuexec-sim", "xid", 0, code)
    last = task.until("TASK_FAILED")
    assert last.label("cause") == "gpu_fault"
    assert "the hardware was at fault, not the task: XID 79" in last.message and "XID 13" in last.message
    [usage] = json.loads(last.label("gpu_usage"))
    assert (usage["uuid"], usage["mean_utilization"], usage["peak_memory"]) == (uuid_of(0), 80, 3 << 30)

    refused = framework.launch({"command": "true"}, gpus=1, taskfs="driverless")
    assert refused.until("TASK_FAILED").label("cause") == "gpu_fault"
    assert "TASK_RUNNING" not in refused.states
    cluster.host.output("gpuexec", "gpus", "clear", "0")
    framework.launch({"command": "true"}, gpus=1, taskfs="driverless").until("TASK_FINISHED")
    cluster.host.output("gpuexec-sim", "lose", 0)
    assert framework.launch({"command": "true"}, gpus=1).until("TASK_FAILED").label("cause") == "gpu_fault"
