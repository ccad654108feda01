"""`gpuexec run` by a user who is not root, on real crun and runc."""

import json
import os
import signal

import pytest
from support import DRIVER, LIB64, assert_refused, eventually, images
from support.images import entry, put, tar_of

from executor.simulator.scenario import uuid_of

UID = 4321
GPU = ("--gpus", "1")
TREE = "setsid sleep 1000 & (sleep 1000 &)"


@pytest.fixture(scope="module", autouse=True)
def _user(_shared_host):
    return _shared_host.as_user(UID)


@pytest.fixture(params=["crun", "runc"])
def runtime(request, host):
    host.configure(f'runtime.program = "{request.param}"')


@pytest.fixture
def user(host, _user):
    yield _user
    assert not unfinished(_user)


def unfinished(user):
    return [
        *user.folder.glob(".local/state/gpuexec/*/tasks/*"),
        *user.folder.glob(".local/state/gpuexec/*/leases/*"),
    ]


@pytest.fixture(scope="module")
def image(workspace, base_layer):
    return images.docker_archive(workspace / "rootless.tar", [base_layer])


@pytest.mark.parametrize("has_image", [True, False], ids=["image", "host"])
def test_a_gpu_task_is_confined_to_the_gpu_that_cuda_visible_devices_names(
    user, runtime, image, rootfs, has_image
):
    probe = "probe" if has_image else rootfs / "bin/probe"
    script = f"nvidia-smi -L; {probe} load libcuda.so.1; {probe} cuda; {probe} open /dev/nvidia0 /dev/nvidia1; touch {LIB64}/new"
    result = user.run(
        image if has_image else None, script, "--gpus", "all", env={"CUDA_VISIBLE_DEVICES": "1"}
    )
    assert result.stdout.splitlines() == [
        f"GPU 0: Simulated A100-SXM4-40GB (UUID: {uuid_of(1)})",
        f"{LIB64}/libcuda.so.1 {DRIVER}",
        "error=0 devices=1",
        "/dev/nvidia0 absent",
        "/dev/nvidia1 allowed",
    ], result.stderr
    assert result.returncode == 1 and "Read-only file system" in result.stderr


def test_the_user_has_leases_of_their_own(host, user, image):
    slurm = {"env": {"CUDA_VISIBLE_DEVICES": "0"}}
    assert_refused(user.run(image, ":", "--gpus", "2", **slurm), "CUDA_VISIBLE_DEVICES")
    task = user.start(image, *GPU, "--name", "first")
    assert_refused(user.run(image, ":", *GPU, **slurm), "held by `gpuexec run` 'first'")
    assert host.json("ps") == []
    task.communicate("\n")


def test_who_the_task_is(host, user, image):
    script = "id -u; echo $HOME; touch made"
    volume = "-v", f"{user.folder}:/data", "-w", "/data"
    assert user.says(None, script) == [str(UID), str(user.folder)]
    assert user.says(image, script, *volume) == ["0", "/root"]
    (user.folder / "made").unlink()
    assert user.says(image, script, *volume, "-u", "alice") == ["1000", "/home/alice"]
    assert (user.folder / "made").stat().st_uid == UID
    host.configure('runtime.program = "runc"')
    assert user.says(None, script) == ["0", str(user.folder)]
    assert_refused(user.run(image, ":", "-u", "alice"), "runc cannot run a task as the user alice", "crun")


def test_a_limit_that_needs_root_is_a_warning(user, image):
    result = user.run(
        image,
        "probe allocate 100; ulimit -Hc",
        "-m",
        "64m",
        "--cpus",
        "1",
        "--ulimit",
        "nofile=unlimited",
        "--ulimit",
        "core=0",
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "0")
    assert "warning: without root, these limits are not enforced: cpus, memory" in result.stderr
    assert "warning: without root, the rlimit nofile cannot be raised" in result.stderr


def test_layers_with_other_owners_whiteouts_and_closed_folders(user, base_layer, folder):
    lower = tar_of(
        entry("gone", "x"),
        entry("old"),
        entry("old/a", "x"),
        entry("shut", mode=0, uid=7),
        entry("shut/b", "kept\n", uid=8),
    )
    upper = tar_of(entry(".wh.gone", ""), entry("old"), entry("old/.wh..wh..opq", ""), entry("old/c", "x"))
    archive = images.docker_archive(folder / "layers.tar", [base_layer, lower, upper])
    user.output("gpuexec", "image", "pull", archive)
    assert user.says(
        archive, "ls /old; cat /shut/b; test -e /gone || echo gone; mkdir -p /x/y; chmod 0 /x"
    ) == ["c", "kept", "gone"]
    user.output("gpuexec", "image", "rm", archive)
    assert not list(user.folder.rglob("shut"))


def test_a_rootfs_folder_must_be_the_users_own(host, user, own_rootfs):
    assert_refused(user.run(own_rootfs, ":"), "must be your own")
    host.output("chown", "-R", f"{UID}:{UID}", own_rootfs)
    assert user.says(own_rootfs, "probe cuda", *GPU) == ["error=0 devices=1"]


def test_ps_logs_exec_checks_and_kill(user, runtime, image, folder):
    child = "trap 'sleep 0.2; echo orphan done; exit' TERM; echo ready; while :; do usleep 20000; done"
    job = {
        "name": "mine",
        "image": str(image),
        "gpus": 1,
        "network": "none",
        "command": f'(setsid sh -c "{child}" &); httpd -f -p 127.0.0.1:8000',
        "health_check": {"port": 8000, "interval": "50ms", "grace": "1m"},
    }
    task = user.spawn("gpuexec", "run", put(folder, "job.json", json.dumps(job)))
    assert task.stdout.readline() == "ready\n", task.stderr.read()
    eventually(lambda: "says healthy" in user.output("gpuexec", "logs", "--executor", "mine"))
    [row] = user.json("ps")
    assert (row["state"], row["gpus"], row["memory"] > 0) == ("running", [uuid_of(0)], True)
    result = user.gpuexec("exec", "mine", "sh", "-c", "probe cuda; exit 5")
    assert (result.returncode, result.stdout) == (5, "error=0 devices=1\n")
    assert user.output("gpuexec", "exec", "-t", "mine", "tty") == "/dev/pts/0\n"
    user.output("gpuexec", "kill", "mine")
    assert task.wait() == 143 and user.output("gpuexec", "logs", "mine") == "ready\norphan done\n"


def test_a_kill_leaves_nothing(host, user, runtime, image):
    before = host.snapshot()
    for moment in ("granted", "starting container", "the task is running"):
        task = user.spawn(
            "gpuexec", "run", "--verbose", "--image", image, *GPU, "--", "sh", "-c", f"{TREE}; sleep 1000"
        )
        assert any(moment in line for line in task.stderr)
        os.kill(task.pid, signal.SIGKILL)
        host.wait_until_like(before)
        assert not unfinished(user)


def test_with_the_guard_killed_too_the_next_command_ends_the_task(host, user, image):
    before = host.snapshot()
    task = user.start(image, "--gpus", "all", before=TREE)
    pids = {
        name: pid
        for pid, line in host.processes().items()
        for name in ("gpuexec-guard", "/dev/init -- ")
        if name in line
    }
    # Stopped, the init does not notice that its supervisor has gone.
    host.sh(f"kill -9 {pids['gpuexec-guard']}; kill -STOP {pids['/dev/init -- ']}")
    task.kill(), task.wait()
    assert "sleep 1000 " in host.processes().values()
    assert user.says(image, "echo mine", "--gpus", "all") == ["mine"]
    host.wait_until_like(before)


def test_a_host_that_allows_no_user_namespace(user):
    # The limit belongs to the namespace that this makes, and the second one hides our privileges in it.
    script = "echo 1 > /proc/sys/user/max_user_namespaces; exec unshare --map-user=7 --map-group=7 gpuexec run -- true"
    assert_refused(user.call("unshare", "-r", "sh", "-c", script), "cannot make a user namespace", "sudo")


def test_doctor_examines_an_image(user, base_layer):
    needs = {"Env": ["NVIDIA_REQUIRE_CUDA=cuda>=99.0"]}
    image = images.docker_archive(user.folder / "too-new.tar", [base_layer], needs)
    findings = user.json("doctor", "--image", image)["findings"]
    assert [(f["check"], "cuda>=99.0" in f["detail"]) for f in findings if f["status"] == "fault"] == [
        ("image", True)
    ]


def test_a_config_that_cannot_be_reached_is_not_taken_for_none(host, user):
    host.configure("")
    host.path("/etc/gpuexec").chmod(0o700)
    try:
        assert_refused(user.run(None, "true"), "cannot read", "Permission denied", code=2)
    finally:
        host.path("/etc/gpuexec").chmod(0o755)
