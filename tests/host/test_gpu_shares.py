"""Shares of a GPU: how they are packed, limited and counted."""

import subprocess

import pytest
from support import assert_refused, eventually
from support.cuda import OUT_OF_MEMORY, MpsDaemon, cuda_rootfs, real_cuda
from support.team import Team, holding

NODES = "echo /dev/nvidia[0-9]"


def start(host, rootfs, share, *steps):
    """A task that has taken those steps of `allocate`, and now waits for a line."""
    argv = (
        "gpuexec",
        "run",
        "-i",
        f"--image={rootfs}",
        f"--gpu-memory={share}",
        "--",
        "allocate",
        *steps,
        "info",
        "read",
    )
    task = host.spawn(*argv, stdin=subprocess.PIPE)
    assert any("MiB free" in line for line in task.stdout), task.stderr.read()
    return task


def test_shares_are_packed_and_never_put_on_a_gpu_that_a_task_has_whole(host, rootfs):
    tasks = [host.start(rootfs, f"--gpu-memory={size}", before=NODES) for size in ("24g", "8g")]
    tasks.append(host.start(rootfs, "--gpus=1", before=NODES))
    assert [task.lines for task in tasks] == [["/dev/nvidia0"], ["/dev/nvidia0"], ["/dev/nvidia1"]]
    assert_refused(host.run(rootfs, ":", "--gpu-memory=9g"), "9 GiB of one GPU", "shared, with 8 GiB left")
    assert_refused(host.run(rootfs, ":", "--gpus=device=0"), "shared, with 8 GiB left")
    assert_refused(host.run(rootfs, ":", "--gpu-memory=41g"), "has 40 GiB")
    first, second = host.json("gpus")["gpus"]
    assert sorted(share["memory"] >> 30 for share in first["shares"]) == [8, 24]
    assert (first["state"], second["state"], second["shares"]) == ("shared", "held", [])
    tasks.pop().communicate("\n")
    tasks.append(host.start(rootfs, "--gpu-memory=30g", before=NODES))
    assert host.says(rootfs, NODES, "--gpu-memory=9g") == ["/dev/nvidia1"]
    assert host.says(rootfs, NODES, "--gpu-memory=8g") == ["/dev/nvidia0"]
    for task in tasks:
        task.communicate("\n")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [(["--gpu-memory=8"], "give a unit"), (["--gpu-memory=8g", "--gpus=2"], "a share of one GPU")],
)
def test_a_share_that_makes_no_sense_is_refused(host, flags, phrase):
    assert_refused(host.run(None, ":", *flags), phrase, code=2)


def assert_only_the_greedy_one_is_stopped(host, rootfs):
    neighbour = start(host, rootfs, "8g", "7g")
    result = host.run(rootfs, "allocate 3g hold & allocate 3g hold", "--gpu-memory=4g")
    assert result.returncode == 137 and "more than its share of 4 GiB" in result.stderr, result.stderr
    assert neighbour.communicate("\n")[0].endswith("done\n") and neighbour.returncode == 0


def test_a_task_that_is_over_its_share_is_stopped_and_its_neighbour_is_not(host, rootfs, runtime):
    assert_only_the_greedy_one_is_stopped(host, rootfs)


def test_that_holds_with_nvidias_own_libcuda_and_nvml(boot, rootfs):
    assert_only_the_greedy_one_is_stopped(boot(gpus=1, **real_cuda()), cuda_rootfs(rootfs))


def test_a_driver_that_has_limits_refuses_the_allocation_itself_on_cgroup_v2(boot, rootfs):
    host = boot(gpus=1, driver="615.20.01")
    task = start(host, rootfs, "4g", "1g", "info", "read", "4g", "hold")
    # The monitor sets the limit before it takes its first sample.
    eventually(lambda: host.json("usage")[0]["gpu_hours_measured"], "a sample", 600)
    said = "".join(task.communicate("\n"))
    if host.path("/sys/fs/cgroup/cgroup.controllers").exists():
        assert task.returncode == 1 and OUT_OF_MEMORY in said
    else:
        assert task.returncode == 137 and "more than its share" in said


def test_that_holds_without_root_and_between_users(boot, rootfs):
    (host := boot(gpus=1)).output("gpuexec", "gpus")
    roots, user = start(host, rootfs, "30g", "20g"), host.as_user(2001)
    assert_refused(user.run(None, ":", "--gpu-memory=11g"), "shared, with 10 GiB left")
    assert user.run(None, f"{rootfs}/bin/allocate 1g sleep=1", "--gpu-memory=2g").returncode == 0
    result = user.run(None, f"{rootfs}/bin/allocate 3g hold", "--gpu-memory=2g")
    assert result.returncode == 137 and "more than its share" in result.stderr and roots.poll() is None


def test_a_mig_instance_that_is_large_enough_serves(boot, rootfs):
    host = boot(gpus=[{}, {"mig_instances": 2}])
    size = next(gpu["memory"] for gpu in host.json("gpus")["gpus"] if gpu["mig_parent"])
    script = "echo ${NVIDIA_VISIBLE_DEVICES%%-*}"
    assert [host.says(rootfs, script, f"--gpu-memory={each}") for each in (size, size + 1)] == [
        ["MIG"],
        ["GPU"],
    ]


def test_use_and_idleness_are_each_tasks_own_and_a_fault_reaches_all(boot, rootfs):
    (host := boot(gpus=1)).configure('gpu = {health.sample_interval = "100ms", idle.after = "500ms"}')
    tasks = [start(host, rootfs, "10g", "4g", "busy=80"), start(host, rootfs, "20g", "1g")]
    eventually(lambda: [bool(task["idle_since"]) for task in host.json("ps")] == [True, False])
    host.ecc_error(0)
    assert [task.wait(60) for task in tasks] == [125, 125]
    idle, busy = (task["usage"] for task in host.json("ps", "--all"))
    (idles,), (busys,) = idle["gpus"], busy["gpus"]
    assert (idles["part"], idles["busy_seconds"], idles["peak_memory"] >> 30) == (0.5, 0, 1)
    assert (busys["part"], busys["peak_memory"] >> 30) == (0.25, 4) and busys["busy_seconds"] > 0
    [hours] = host.json("usage")
    assert hours["gpu_hours_used"] * 3600 == pytest.approx(busys["busy_seconds"] / 4, abs=0.01)
    assert hours["gpu_hours_held"] * 3600 == pytest.approx(
        idle["seconds"] / 2 + busy["seconds"] / 4, abs=0.01
    )


def test_the_queue_packs_shares_and_keeps_room_for_a_whole_gpu(boot, rootfs):
    team = Team(boot(gpus=2), rootfs)
    sweep = team.detach(
        team.ann, "sweep", f"{NODES}; {holding('sweep')}", "--gpu-memory=12g", "--instances=4"
    )
    team.wait_for_starts(4)
    assert [len(gpu["shares"]) for gpu in team.host.json("gpus")["gpus"]] == [3, 1]
    assert [row["gpus"] for row in team.cy.json("queue")] == [0.3]
    whole = team.quick(team.bob, "whole", "--gpus=1")
    later = team.quick(team.bob, "later", "--gpu-memory=12g")
    team.wait_for_reason("later", f"room is kept for {whole}")
    team.release("sweep")
    assert team.succeed(sweep, whole, later)


def test_the_queue_counts_shares_exactly_in_a_gang_and_against_a_limit(boot, rootfs):
    team = Team(boot(gpus=2), rootfs)
    assert_refused(team.submit(team.ann, ":", "--gang", "--gpu-memory=25g", "--instances=3"), "room for 2")
    team.configure("queue.gpus_per_user = 1")
    assert team.submit(team.ann, ":", "--gang", "--gpu-memory=8g", "--instances=5").returncode == 0


def test_a_share_passes_over_a_shared_gpu_whose_memory_a_stranger_has_taken(boot, rootfs):
    first = start(host := boot(gpus=2), rootfs, "4g", "1g")
    host.occupy_gpu(0, "30g")
    assert [host.says(rootfs, NODES, f"--gpu-memory={n}g") for n in (20, 4)] == [
        ["/dev/nvidia1"],
        ["/dev/nvidia0"],
    ]
    first.communicate("\n")


def test_the_queue_and_the_listing_count_a_strangers_memory_on_a_shared_gpu(boot, rootfs):
    team = Team(host := boot(gpus=1), rootfs)
    team.detach(team.bob, "first", "echo first >>/w/order; exec allocate 1g sleep=600", "--gpu-memory=8g")
    team.wait_for_starts(1), host.occupy_gpu(0, "20g")
    [gpu] = host.json("gpus")["gpus"]
    assert [each["memory"] >> 30 for each in gpu["occupants"]] == [20] and gpu["left_to_share"] <= 20 << 30
    assert "; also root's" in host.output("gpuexec", "gpus")
    large = team.quick(team.ann, "large", "--gpu-memory=22g")
    team.wait_for_reason("large", "GPU 0 is occupied")
    host.output("gpuexec-sim", "vacate", "0")
    assert team.succeed(large)
    [gpu] = host.json("gpus")["gpus"]
    assert (gpu["occupants"], gpu["left_to_share"]) == ([], 32 << 30)


def test_a_task_that_asks_for_mps_is_the_real_daemons_client_or_is_refused(boot, rootfs):
    host, image = boot(gpus=1, **real_cuda()), cuda_rootfs(rootfs)
    host.configure('gpu.mps_folder = "/run/nvidia-mps"')
    asks = "--gpu-memory=4g", "--env=CUDA_MPS_PIPE_DIRECTORY=/mps"
    assert_refused(host.run(image, ":", *asks, "--ipc=host"), "no daemon listens")
    daemon = MpsDaemon(host)
    assert_refused(host.run(image, ":", *asks), "--ipc host")
    argv = (
        "gpuexec",
        "run",
        "-i",
        f"--image={image}",
        *asks,
        "--ipc=host",
        "--",
        "allocate",
        "1g",
        "read",
        "4g",
        "hold",
    )
    task = host.spawn(*argv, stdin=subprocess.PIPE)
    assert task.stdout.readline() == "allocated 1024 MiB\n", task.stderr.read()
    assert [host.processes()[pid].split()[0] for pid in daemon.clients()] == ["allocate"]
    assert "more than its share" in task.communicate("\n")[1]
    daemon.stop()
    assert_refused(host.run(image, ":", *asks, "--ipc=host"), "no daemon listens")
