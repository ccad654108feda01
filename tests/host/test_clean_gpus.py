"""A task gets no GPU that another's process occupies, or that someone has taken out of use."""

import subprocess

import pytest
from support import assert_refused, eventually
from support.team import Team

NODES = "echo /dev/nvidia[0-9]"


@pytest.fixture
def warm(boot):
    """Three GPUs, of which NVML's answers are kept already."""
    (host := boot(gpus=3)).says(None, ":", "--gpus=all")
    return host


def listed(host, key):
    return [gpu[key] for gpu in host.json("gpus")["gpus"]]


def start_waiting(host, *flags):
    process = host.spawn("gpuexec", "run", "--wait=2m", *flags, "--", "sh", "-c", NODES)
    assert "waiting" in process.stderr.readline()
    return process


def test_anothers_process_is_passed_over_named_and_awaited(warm):
    pid = warm.occupy_gpu(0, "30g", name="train", uid=65534)
    warm.occupy_gpu(1, "3g", graphics=True)
    assert warm.says(None, NODES, "--gpus=1") == ["/dev/nvidia1"]
    assert warm.as_user(2001).says(None, NODES, "--gpus=1") == ["/dev/nvidia1"]
    result = warm.run(None, NODES, "--gpus=all")
    assert result.stdout == "/dev/nvidia1 /dev/nvidia2\n" and "is left out: it is occupied" in result.stderr
    assert listed(warm, "state") == ["occupied", "free", "free"]
    for flags in ["--gpus=device=0"], ["--gpus=3"], ["--gpus=device=0", "--gpu-memory=1g"]:
        assert_refused(warm.run(None, ":", *flags), f"occupied by nobody's train (pid {pid}, with 30 GiB)")
    waiter = start_waiting(warm, "--gpus=device=0")
    warm.vacate_gpu(0)
    assert waiter.communicate(timeout=60)[0] == "/dev/nvidia0\n" and listed(warm, "state") == ["free"] * 3


@pytest.mark.parametrize(
    "seen_by", [["gpus"], ["run", "--gpus=1", "--", "sleep", "1"]], ids=["gpus", "a task"]
)
def test_leftover_memory_is_passed_over_once_it_has_been_seen(warm, seen_by):
    warm.leave_memory(0, "8g")
    warm.output("gpuexec", *seen_by)
    assert warm.says(None, NODES, "--gpus=1") == ["/dev/nvidia1"]
    assert "8 GiB of memory that no process accounts for" in warm.output("gpuexec", "gpus")
    warm.vacate_gpu(0)
    assert warm.says(None, NODES, "--gpus=1") == ["/dev/nvidia0"]


def test_a_pending_row_remap_takes_a_gpu_out_of_use(warm):
    warm.remap_row(0)
    assert_refused(warm.run(None, "sleep 60", "--gpus=1"), "to remap a bad row of its memory")
    warm.remap_row(1, failed=True)
    assert listed(warm, "state") == ["faulty", "faulty", "free"]
    assert warm.says(None, NODES, "--gpus=1") == ["/dev/nvidia2"]


def test_a_gpu_that_hangs_stops_no_launch_on_another(warm):
    warm.occupy_gpu(0, "1g"), warm.hang_gpu(2)
    assert warm.says(None, NODES, "--gpus=1") == ["/dev/nvidia1"]


def test_a_drain_spares_the_running_task_and_binds_waiting_ones_and_all_users(warm, rootfs):
    user, holder = warm.as_user(2001), warm.start(rootfs, "--gpus=3")
    one, three = start_waiting(user, "--gpus=1"), start_waiting(warm, "--gpus=3")
    assert_refused(user.gpuexec("gpus", "drain", "0"), "root")
    assert_refused(warm.gpuexec("gpus", "drain", "0", "7"), "no GPU 7", code=2)
    assert "keeps it until it ends" in warm.gpuexec("gpus", "drain", "0", "--reason=new\nfans").stderr
    assert "drained: new\\nfans (by root)" in user.output("gpuexec", "gpus") and holder.poll() is None
    holder.communicate("\n")
    assert one.communicate(timeout=60)[0] == "/dev/nvidia1\n"
    assert "is drained: new" in three.communicate(timeout=60)[1] and three.returncode == 125

    warm.sh("""echo 00000000-0000-4000-8000-000000000002 >/run/boot_id
        mount --bind /run/boot_id /proc/sys/kernel/random/boot_id""")
    assert listed(warm, "state") == ["drained", "free", "free"]
    assert_refused(user.gpuexec("gpus", "clear"), "Only root can clear it")
    warm.output("gpuexec", "gpus", "clear", "0")
    assert listed(user, "state") == ["free"] * 3


def test_a_change_of_the_leasable_gpus_binds_a_task_that_waits(warm, rootfs):
    holder = warm.start(rootfs, "--gpus=3")
    waiter = start_waiting(warm, "--gpus=1")
    warm.configure("gpu.leasable = [2]")
    holder.communicate("\n")
    assert waiter.communicate(timeout=60)[0] == "/dev/nvidia2\n"


def test_roots_leases_and_quarantines_bind_users_by_default(warm, rootfs):
    user, holder = warm.as_user(2001), warm.start(rootfs, "--gpus=device=0")
    assert user.says(None, NODES, "--gpus=1") == ["/dev/nvidia1"]
    warm.ecc_error(0)
    assert holder.wait(60) == 125
    assert user.says(None, NODES, "--gpus=1") == ["/dev/nvidia1"]
    assert "quarantined" in listed(user, "fault")[0]
    warm.output("gpuexec", "gpus", "share", "--off"), warm.says(None, ":", "--gpus=1")
    assert user.says(None, NODES, "--gpus=1") == ["/dev/nvidia0"]


def test_the_queue_waits_for_a_gpu_that_is_occupied_or_drained(warm, rootfs):
    team = Team(warm, rootfs)
    warm.occupy_gpu(0, "30g"), warm.output("gpuexec", "gpus", "drain", "1")
    assert team.submit(team.ann, NODES, "--gpus=1").stdout == "/dev/nvidia2\n"
    large = team.quick(team.ann, "large", "--gpus=3")
    team.wait_for_reason("large", "this host has 1")
    assert team.submit(team.bob, NODES, "--gpus=1").stdout == "/dev/nvidia2\n"
    warm.vacate_gpu(0), warm.output("gpuexec", "gpus", "clear")
    assert team.succeed(large)


def test_a_monitor_that_dies_is_restarted_and_its_gap_is_not_billed_as_measured(warm):
    warm.configure('gpu.health.sample_interval = "100ms"')
    task = warm.spawn("gpuexec", "run", "--gpus=device=0", "--", "sleep", "1000", stderr=subprocess.PIPE)

    def monitors():
        maps = {pid: warm.call("grep", "-q", "libnvidia-ml", f"/proc/{pid}/maps") for pid in warm.processes()}
        return [pid for pid, found in maps.items() if found.returncode == 0]

    [first] = eventually(monitors)
    eventually(lambda: warm.json("usage")[0]["gpu_hours_measured"])
    warm.output("kill", "-9", first)
    warm.xid(0, 79)
    assert task.wait(60) == 125 and "monitor is started again" in task.stderr.read()
    [hours] = warm.json("usage", "--since=1h", "--by=user")
    [*_, last] = warm.json("ps", "--all")[::-1]
    assert last["usage"]["gpus"][0]["unmeasured_seconds"] >= 0.1
    assert hours["gpu_hours_measured"] < hours["gpu_hours_held"]
