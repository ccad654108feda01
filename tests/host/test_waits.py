"""No wait is without a bound: stalled readers, suspended supervisors, and tasks that cannot be killed."""

import json
import os
import re
import signal
from contextlib import contextmanager

from support import eventually
from support.host import STATE

FILL_THE_QUEUE = f"""import glob, socket
for _ in range(200):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
        caller.setblocking(False), caller.connect_ex(glob.glob("{STATE}/tasks/*/control")[0])"""


def job_file(folder, **keys):
    (path := folder / "job.json").write_text(json.dumps(keys))
    return path


def state_of(host, name):
    return next((task["state"] for task in host.json("ps", "--all") if task["name"] == name), None)


@contextmanager
def suspended(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def unread_pipe():
    reader, writer = os.pipe()
    with open(reader, "rb") as file, open(writer, "wb") as end:
        yield file, end


@contextmanager
def frozen(host):
    """A v1 freezer holds even SIGKILL back, as a hung driver does."""
    [state] = host.path("/sys/fs/cgroup/freezer").glob("**/gpuexec-*/freezer.state")
    state.write_text("FROZEN")
    try:
        yield
    finally:
        state.write_text("THAWED")


def test_a_follower_that_falls_behind_misses_no_rotated_file(host, rootfs, folder):
    script = "while read n; do seq $((1000000 + n * 512)) $((1000511 + n * 512)) >/t; cat /t; done"
    job = job_file(folder, name="rotating", logs={"max_size": "4k", "backups": 5}, command=script)
    task = host.spawn("gpuexec", "run", "-i", job, "--image", rootfs, stdin=-1)
    eventually(lambda: state_of(host, "rotating") == "running")
    follower = host.spawn("gpuexec", "logs", "-f", "rotating")

    def block(number):
        print(number, file=task.stdin, flush=True)
        return task.stdout.read(4096)

    for number in range(12):
        assert block(number) == follower.stdout.read(4096)
    with suspended(follower):
        missed = "".join(map(block, range(12, 16)))
    task.communicate()
    assert follower.communicate(timeout=30)[0] == missed


def test_a_stalled_reader_of_its_own_messages_does_not_stop_the_supervisor(host, rootfs):
    with unread_pipe() as (reader, writer):
        flags = "--verbose", "--name=unread", "--image", rootfs, "--gpus=1", "--deadline=1s"
        task = host.spawn("gpuexec", "run", *flags, "--", "yes", stdout=writer, stderr=writer)
        writer.close()
        eventually(lambda: state_of(host, "unread") == "failed", "the deadline")
        assert not list(host.path(f"{STATE}/leases").glob("*"))
        assert b"reached its deadline" in reader.read()
    assert task.wait() == 137


def test_restarts_wait_for_a_stalled_reader_and_lose_nothing(host, rootfs, folder):
    process = {
        "name": "p",
        "command": "head -c 60000 /dev/zero; false",
        "max_failures": 30,
        "min_duration": 0,
    }
    job = job_file(folder, name="restarting", logs={"destination": "console"}, processes=[process])

    def runs():
        return host.gpuexec("logs", "--executor", "restarting").stdout.count("starting p")

    with unread_pipe() as (reader, writer):
        task = host.spawn("gpuexec", "run", job, "--image", rootfs, stdout=writer)
        writer.close()
        # The pipe's 64 KiB and the backlog's 1 MiB take 19 runs to fill.
        eventually(lambda: runs() >= 19, "the backlog to fill", 60)
        assert [runs() for _ in range(3)] == [19] * 3
        assert len(reader.read()) == 30 * 60000
    assert task.wait() == 1


def test_ps_is_not_held_up_by_a_suspended_supervisor(host, rootfs):
    task = host.start(rootfs, "--name=asleep")
    with suspended(task):
        host.output("python", "-c", FILL_THE_QUEUE)
        listing, killing = host.gpuexec("ps"), host.gpuexec("kill", "asleep")
    assert listing.returncode == 0 and "asleep" in listing.stdout and "does not answer" in listing.stderr
    assert killing.returncode == 125 and "does not answer" in killing.stderr
    task.communicate("\n")


def test_kill_and_exec_give_up_on_a_suspended_supervisor(host, rootfs):
    task, other = host.start(rootfs, "--name=asleep"), host.start(rootfs, "--name=awake")
    inside = host.spawn("gpuexec", "exec", "asleep", "sh", "-c", "echo; sleep 1000")
    inside.stdout.readline()
    with suspended(task):
        inside.terminate()
        asks = ("exec", "asleep", "true"), ("kill", "asleep", "awake"), ("kill", "-s", "CONT", "asleep")
        for caller in [inside, *[host.spawn("gpuexec", *words) for words in asks]]:
            assert "does not answer" in caller.communicate(timeout=60)[1] and caller.returncode == 125
        assert other.wait(30) == 143
    assert task.wait(30) == 143


def test_a_stop_by_signal_does_not_wait_for_a_stalled_reader(host, rootfs):
    with unread_pipe() as (_, writer):
        task = host.spawn("gpuexec", "run", "--name=flood", "--image", rootfs, "--", "yes", stdout=writer)
        eventually(lambda: len(host.gpuexec("logs", "flood").stdout) > 1 << 16)
        task.terminate()
        assert "reader has stopped" in task.communicate(timeout=60)[1] and task.returncode == 143


def test_a_task_that_cannot_be_killed_is_reported_and_keeps_its_gpu(boot, rootfs):
    host = boot("--cgroup-v1", gpus=1)
    before, task = host.snapshot(), host.start(rootfs, "--name=stuck", "--gpus=1")
    with frozen(host):
        killing = host.gpuexec("kill", "--grace=0", "stuck")
        assert killing.returncode == 125
        assert re.search("(?s)waiting for task.*cannot be killed", killing.stderr)
        assert task.wait(60) == 143
        assert [each["state"] for each in host.json("ps")] == ["unkillable"]
        assert "cannot be killed" in host.json("gpus")["gpus"][0]["holder"]
        assert "cannot be killed" in host.run(rootfs, ":", "--gpus=1").stderr
    assert "cannot be killed" in task.stderr.read()
    eventually(lambda: state_of(host, "stuck") == "killed")
    host.says(rootfs, ":", "--gpus=1")
    host.wait_until_like(before)


@contextmanager
def locked_by_another(host, folder):
    holder = host.spawn("flock", folder, "sh", "-c", "echo; read _", stdin=-1)
    assert holder.stdout.readline()
    try:
        yield
    finally:
        holder.communicate("\n")


def leases_of(host):
    return [path.stem for path in host.path(f"{STATE}/leases").glob("*.json")]


def assert_supervisors_answer(host):
    listing = host.gpuexec("ps")
    assert (listing.returncode, listing.stderr) == (0, "")


def test_an_ending_task_answers_and_frees_its_gpus_while_another_process_holds_its_lock(host, rootfs):
    task = host.start(rootfs, "--name=ending", "--gpus=2", before="echo precious > /kept")
    [task_id] = leases_of(host)
    with locked_by_another(host, f"{STATE}/history/{task_id}"):
        print(file=task.stdin, flush=True)
        eventually(lambda: not leases_of(host), "its lease to be released")
        assert_supervisors_answer(host)
        successor = host.start(rootfs, "--gpus=2")
        [successors_id] = leases_of(host)
        assert task.poll() is None
    assert task.wait(30) == 0 and leases_of(host) == [successors_id]
    assert host.path(f"{STATE}/history/{task_id}/root/kept").read_text() == "precious\n"
    successor.communicate("\n")


def test_a_task_answers_and_keeps_its_gpu_while_its_release_waits_for_a_process(boot, rootfs):
    host = boot("--cgroup-v1", gpus=1)
    before, task = host.snapshot(), host.start(rootfs, "--name=ending", "--gpus=1")
    [cgroup] = host.path("/sys/fs/cgroup/freezer").glob("**/gpuexec-*")
    (below := cgroup / "straggler").mkdir()
    # This process is below the task's cgroup but outside its PID namespace, so it outlives the container.
    inside = f"/{below.relative_to(host.path('/'))}"
    straggler = host.spawn("sh", "-ec", f"echo $$ > {inside}/cgroup.procs; echo; exec sleep 1000")
    assert straggler.stdout.readline()
    (below / "freezer.state").write_text("FROZEN")
    try:
        print(file=task.stdin, flush=True)
        eventually(lambda: list(host.path(f"{STATE}/history").glob("*/root")), "the container to end")
        assert_supervisors_answer(host)
        assert len(leases_of(host)) == 1 and task.poll() is None
    finally:
        (below / "freezer.state").write_text("THAWED")
    assert task.wait(30) == 0
    straggler.wait(30)
    host.wait_until_like(before)


def test_a_launch_can_be_stopped_while_the_recovery_of_a_crashed_task_waits_for_a_lock(host, rootfs):
    crashed = host.start(rootfs, "--gpus=2", before="echo precious > /kept")
    [task_id] = leases_of(host)
    [guard] = [pid for pid, line in host.processes().items() if "gpuexec-guard" in line]
    host.sh(f"kill -9 {guard}"), crashed.kill(), crashed.wait()
    with locked_by_another(host, f"{STATE}/history/{task_id}"):
        task = host.spawn("gpuexec", "run", "--image", rootfs, "--gpus=2", "--", "true")
        assert "for another process to unlock" in task.stderr.readline()
        task.terminate()
        assert task.wait(10) == 143
    host.says(rootfs, ":", "--gpus=2")
    assert host.path(f"{STATE}/history/{task_id}/root/kept").read_text() == "precious\n"


def with_1024_files(host, *argv):
    return host.spawn("sh", "-c", 'ulimit -Sn 1024; exec gpuexec "$@"', "sh", *argv)


def test_1024_descriptors_are_enough_for_many_processes(host, rootfs, folder):
    script = "trap 'echo term; exit' TERM; for i in $(seq 1100); do sleep 200 & done; echo ready; wait"
    task = with_1024_files(host, "run", "--name=many", "--image", rootfs, "--", "sh", "-c", script)
    assert task.stdout.readline() == "ready\n"
    host.output("gpuexec", "kill", "many")
    assert task.stdout.read() == "term\n"
    processes = [{"name": f"p{n}", "command": "echo up; exec sleep 200"} for n in range(200)]
    task = with_1024_files(host, "run", job_file(folder, processes=processes), "--image", rootfs)
    assert [task.stdout.readline() for _ in processes] == ["up\n"] * 200
    task.terminate()
    assert task.communicate()[1] == ""
