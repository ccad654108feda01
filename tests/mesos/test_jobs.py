"""Jobs of many instances on two real agents: queues, gangs, placement, and a scheduler that comes and goes."""

import json
import os
import pty
import re
import signal
import time
from contextlib import suppress

import pytest
from support import assert_refused, eventually
from support.cluster import MASTER

from executor.scheduler.pools.mesos.api import transport
from executor.scheduler.pools.mesos.cluster_view import read_cluster
from executor.scheduler.store.records import Destination

IMAGE = "--taskfs", "driverless"
# The agents differ in their GPUs' numbers and in their ports.
WHERE = "case $(ls /dev/nvidia[0-9]) in *[01]) echo a;; *) echo b;; esac"


def lines(result):
    assert result.returncode == 0, result.stderr
    return sorted(result.stdout.splitlines())


def hostnames(fleet):
    newest = fleet.host.json("ps", "--jobs", "--all")[0]["id"]
    return sorted(instance["hostname"] for instance in fleet.host.json("ps", newest))


def until_exists(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


@pytest.mark.default_allocation
def test_a_queue_longer_than_the_cluster(fleet):
    script = "printf {{instance}}/$GPUEXEC_INSTANCES; echo e$GPUEXEC_INSTANCE >&2; exit $(({{instance}} == 4 ? 7 : 0))"
    result = fleet.submit(*IMAGE, "--instances", "6", "--gpus", "1", "--", "sh", "-c", script)
    assert sorted(result.stdout.splitlines()) == [f"[{n}] {n}/6" for n in range(6)]
    assert result.returncode == 7 and "[5] e5\n" in result.stderr
    assert re.search(r"\[4\] e4\n(.*\n)*gpuexec: instance 4 on agent-.: .*status 7", result.stderr)
    assert result.stderr.endswith(": 5 finished, 1 failed\n")


@pytest.mark.default_allocation
def test_packing_spreading_and_constraints(fleet, folder):
    job = "--instances", "2", "--gpus", "1"
    assert len(set(lines(fleet.submit(*job, "--", "true")) + hostnames(fleet))) == 1
    assert lines(fleet.submit(*job, "--placement", "spread", "--", "true")) == []
    assert hostnames(fleet) == ["agent-a", "agent-b"]
    for constraint, agent in ("rack!=r1", "b"), ("gpu_memory>=16g", "a"), ("gpu_driver>550.9", "a"):
        assert lines(
            fleet.submit(*IMAGE, "--gpus=1", "--constraint", constraint, "--", "sh", "-c", WHERE)
        ) == [agent]


def test_an_agent_under_maintenance_gets_no_task(fleet):
    def schedule(*windows):
        with fleet.host.network():
            transport.send(
                MASTER, fleet.access, "/maintenance/schedule", {"windows": windows}
            ).connection.close()

    window = {"start": {"nanoseconds": time.time_ns()}, "duration": {"nanoseconds": 3600 * 10**9}}
    schedule({"machine_ids": [{"hostname": "agent-a", "ip": "127.0.0.2"}], "unavailability": window})
    try:
        assert lines(fleet.submit("--instances=2", "--placement=spread", "--", "true")) == []
        assert hostnames(fleet) == ["agent-b", "agent-b"]
        result = fleet.submit("--constraint=rack=r1", "--wait=1s", "--", "true")
        assert_refused(result, "every agent that has room is under maintenance")
    finally:
        schedule()


def test_the_clusters_view_says_who_holds_which_gpus(fleet):
    began = time.time()
    job = fleet.submit("-d", "--gpus=1", "--constraint=rack=r2", "--", "sleep", "1000").stdout.strip()
    with fleet.host.network():
        a, b = read_cluster(Destination(master=MASTER))
    [task] = fleet.host.json("ps")
    fleet.host.output("gpuexec", "kill", job)
    assert (a.hostname, a.state, a.gpus, a.free_gpus, a.holders) == ("agent-a", "active", 2, 2, [])
    assert (b.address, b.free_gpus, b.attributes["rack"]) == ("127.0.0.3:5051", 1, "r2")
    [holder] = b.holders
    assert (holder.task_id, holder.state, holder.gpu_uuids) == (f"{job}.0.1", "running", task["gpus"])
    assert began < holder.since < time.time()


def test_a_gang_spans_both_agents_and_meets_at_master_addr(fleet):
    script = f"""{WHERE}; echo $PET_NODE_RANK/$PET_NNODES $PET_NPROC_PER_NODE
        [ $PET_MASTER_ADDR:$PET_MASTER_PORT = $MASTER_ADDR:$MASTER_PORT ] || exit 9
        if [ $NODE_RANK = 0 ]; then echo $MASTER_ADDR; nc -l -p $MASTER_PORT -e echo from-0
        else until nc $MASTER_ADDR $MASTER_PORT 2>/dev/null; do sleep 0.1; done; fi"""
    said = lines(fleet.submit(*IMAGE, "--instances=2", "--gang", "--gpus=2", "--", "sh", "-c", script))
    first, second, address = ("a", "b", "127.0.0.2") if "[0] a" in said else ("b", "a", "127.0.0.3")
    expected = f"[0] {first}|[0] 0/2 2|[0] {address}|[1] {second}|[1] 1/2 2|[1] from-0"
    assert said == sorted(expected.split("|"))


def test_one_failure_stops_a_gang_and_a_retry_restarts_it_all(fleet, folder):
    script = f"""echo >> {folder}/$RANK; [ $RANK = 0 ] && exec sleep 1000
        until cmp -s {folder}/0 {folder}/1; do sleep 0.05; done; exit 5"""
    result = fleet.submit("--instances=2", "--gang", "--retries=1", "--", "sh", "-c", script)
    assert result.returncode == 5 and result.stderr.count("the gang is launched again") == 1, result.stderr
    assert [(folder / rank).read_text() for rank in "01"] == ["\n\n", "\n\n"]
    assert result.stderr.endswith(": 1 failed, 1 killed\n")


@pytest.mark.default_allocation
def test_a_gang_starts_none_until_all_fit_and_hoards_no_offer(fleet, folder):
    holder = fleet.submit("-d", "--gpus=1", "--", "sleep", "1000").stdout.strip()
    gang = fleet.start("--instances=2", "--gang", "--gpus=2", "--", "touch", folder / "started")
    assert "room for 2 at once; the offers have room for 1" in gang.stderr.readline()
    # Another user's scheduler is another framework, from which no room is kept.
    other = {"GPUEXEC_STATE_DIR": str(folder / "other")}
    assert fleet.submit("--gpus=2", "--", "true", env=other).returncode == 0
    assert not (folder / "started").exists()
    assert fleet.host.gpuexec("kill", holder).returncode == 0
    assert gang.wait() == 0 and fleet.states(holder) == ["killed"]


@pytest.mark.default_allocation
def test_a_running_job_holds_no_offer_and_ctrl_c_stops_its_queue_too(fleet):
    client = fleet.start("--gpus=1", "--", "sh", "-c", "echo up; exec sleep 1000")
    assert client.stdout.readline() == "up\n"
    assert [entry.get("offers") for entry in fleet.listed("frameworks")] == [None]
    queue = fleet.start("--instances=9", "--gpus=2", "--", "sh", "-c", "echo up; exec sleep 1000")
    assert queue.stdout.readline() == "[0] up\n"
    for each in (queue, client):
        each.send_signal(signal.SIGINT)
        assert (each.wait(), each.stdout.read()) == (130, "")
    assert fleet.host.json("ps", "--jobs", "--all")[0]["instances"] == {"killed": 9}


def test_detach_ps_logs_attach_and_cp(fleet, folder):
    host = fleet.host
    script = f"""echo begin; {until_exists(folder / "go")}; echo end
        mkdir -p out/sub; echo {{{{instance}}}} > out/sub/n; ln -s /etc/hostname out/link; mkfifo out/pipe"""
    result = fleet.submit("--detach", "--instances=3", "--gpus=2", "--name=x", "--", "sh", "-c", script)
    job = result.stdout.strip()
    assert (result.returncode, result.stderr) == (0, "")
    fleet.host.kill_scheduler()
    assert fleet.states(job) == ["running", "running", "waiting"]
    assert re.search(rf"{job} +x .* no +1 waiting, 2 running", host.output("gpuexec", "ps", "--jobs"))
    eventually(lambda: host.output("gpuexec", "logs", job) == "[0] begin\n[1] begin\n")
    follower = host.spawn("gpuexec", "logs", "-f", f"{job[:9]}.1")
    assert follower.stdout.readline() == "begin\n"
    (folder / "go").touch()
    assert (follower.stdout.read(), follower.wait()) == ("end\n", 0)
    eventually(lambda: fleet.states(job) == ["finished"] * 3)
    assert lines(host.gpuexec("attach", job)) == [
        f"[{n}] {word}" for n in range(3) for word in ("begin", "end")
    ]
    assert [instance["attempts"] for instance in host.json("ps", job)] == [1, 1, 1]
    assert lines(host.gpuexec("attach", job)) == [] and host.json("ps", "--jobs") == []
    assert "starting container" in host.output("gpuexec", "logs", "--executor", f"{job}.2")

    assert host.output("gpuexec", "cp", f"{job}.2:/mnt/mesos/sandbox/out/sub/n", "-") == "2\n"
    result = host.gpuexec("cp", f"{job}:out", folder / "all")
    assert result.returncode == 0 and (folder / "all/0/out/pipe").is_fifo(), result.stderr
    assert str((folder / "all/0/out/link").readlink()) == "/etc/hostname"
    files = (path for path in (folder / "all").rglob("*") if path.is_file() and not path.is_symlink())
    copied = {str(path.relative_to(folder / "all")): path.read_text() for path in files}
    assert copied == {f"{n}/out/sub/n": f"{n}\n" for n in range(3)}
    assert_refused(host.gpuexec("cp", f"{job}.0:absent", folder), "the sandbox has no absent")
    assert_refused(host.gpuexec("cp", f"{job}.0:../stdout", folder), "not in the task's sandbox", code=2)
    assert_refused(host.gpuexec("logs", f"{job}.3"), "no instance 3", code=2)
    assert_refused(host.gpuexec("attach", "job-0000000"), "is not a job of yours", code=2)


def test_two_commands_follow_one_job_and_a_third_kills_it(fleet):
    client = fleet.start("--", "sh", "-c", "echo up; exec sleep 1000")
    assert client.stdout.readline() == "up\n"
    [job] = fleet.host.json("ps", "--jobs")
    second = fleet.host.spawn("gpuexec", "attach", job["id"])
    assert second.stdout.readline() == "up\n" and job["attached"]
    assert fleet.host.gpuexec("kill", job["id"]).returncode == 0
    assert fleet.states(job["id"]) == ["killed"] and client.wait() == second.wait() == 143


def test_15_a_hang_up_a_crash_and_a_full_disk_leave_the_task_running(fleet, folder):
    (state := folder / "state").mkdir()
    fleet.host.sh(f"mount -t tmpfs -o size=2m tmpfs {state}")
    env = {"GPUEXEC_STATE_DIR": str(state)}
    script = f"echo up; [ $GPUEXEC_INSTANCE = 0 ] && exec sleep 1000; {until_exists(folder / 'go')}; printf %3000s >&2; exit 1"
    client = fleet.start("--instances=3", "--retries=99", "--", "sh", "-c", script, env=env)
    assert sorted(client.stdout.readline() for _ in range(3)) == [f"[{n}] up\n" for n in range(3)]
    client.send_signal(signal.SIGHUP)
    job = re.search(r"the job goes on .*(job-\w+)", client.stderr.read())[1]
    fleet.host.kill_scheduler()
    fleet.host.output("gpuexec", "ps", job, env=env)
    fleet.host.sh(f"cat /dev/zero > {state}/filler 2>/dev/null || touch {folder}/go")
    watcher = fleet.host.spawn("gpuexec", "attach", "--keep-running", job, env=env)
    assert any("disk is full" in line for line in watcher.stderr)
    running = [task["task_id"]["value"] for task in fleet.listed("tasks") if task["state"] == "TASK_RUNNING"]
    assert f"{job}.0.1" in running
    fleet.host.sh(f"rm {state}/filler")
    assert fleet.host.gpuexec("kill", job, env=env).returncode == 0 and watcher.wait()


def test_a_job_that_the_master_has_removed_ends(fleet):
    job = fleet.submit("-d", "--", "sleep", "1000").stdout.strip()
    fleet.ask("TEARDOWN", framework_id=fleet.listed("frameworks")[0]["framework_info"]["id"])
    assert_refused(fleet.host.gpuexec("attach", job), "the master has removed the job")
    assert fleet.host.json("ps", "--jobs") == []


def test_secrets_and_files_arrive_and_no_secret_is_stored(fleet, folder):
    (folder / "run.sh").write_text(f'echo "$A $B" | tr a-z A-Z; {until_exists("/out/go")}')
    job = {"command": "sh run.sh", "files": ["run.sh"], "volumes": [".:/out"], "gpus": 2, "instances": 3}
    (file := folder / "job.json").write_text(json.dumps(job | {"secrets": {"A": "text:swordfish"}}))
    flags, env = (file, *IMAGE, "--secret", "B"), {"B": "hunter2"}
    shown = fleet.submit(*flags, "--dry-run", env=env).stdout
    assert "secret      B" in shown and "gpus 2" in shown and not re.search("swordfish|hunter2", shown)
    job_id = fleet.submit(*flags, "--detach", "--verbose", env=env).stdout.strip()
    search = (
        "grep",
        "-rlE",
        "-D",
        "skip",
        "--exclude-dir=mount-0",
        "--exclude-dir=provisioner",
        "swordfish|hunter2",
    )
    assert fleet.host.call(*search, fleet.folder, "/var/lib/gpuexec").stdout == ""
    # The key goes as it would with a reboot.
    fleet.host.kill_scheduler(), fleet.host.sh("rm /run/gpuexec-*.key")
    (folder / "run.sh").unlink(), (folder / "go").touch()
    assert_refused(fleet.host.gpuexec("wait", job_id), "its secrets are gone", "attach -d")
    assert_refused(fleet.host.gpuexec("attach", job_id), "$B, which is not set", code=2)
    assert lines(fleet.host.gpuexec("attach", job_id, env=env)) == [
        f"[{n}] SWORDFISH HUNTER2" for n in range(3)
    ]


def test_a_terminal_gets_a_live_table_under_the_output(fleet):
    ours, theirs = pty.openpty()
    script = r"printf 'hi\033]0;title\007\n'; sleep 1"
    streams = {"stdout": theirs, "stderr": theirs, "env": {"TERM": "xterm", "COLUMNS": "100"}}
    client, screen = fleet.start("--instances=2", "--", "sh", "-c", script, **streams), b""
    os.close(theirs)
    with suppress(OSError), open(ours, "rb", 0) as terminal:
        while data := terminal.read(65536):
            screen += data
    assert client.wait() == 0 and b"[1] hi" in screen and b"\033]0;" not in screen
    assert re.search(rb"1 +running +agent-", screen) and b": 2 running" in screen


def test_a_reader_that_leaves_does_not_take_the_job_with_it(fleet):
    client = fleet.start("--", "sh", "-c", "while echo y; do sleep 0.05; done")
    assert client.stdout.readline() == "y\n"
    client.stdout.close()
    assert client.wait() == 141
    job = re.search(r"the job goes on .*(job-\w+)", client.stderr.read())[1]
    assert fleet.states(job) == ["running"]
    fleet.host.output("gpuexec", "kill", job)


@pytest.mark.default_allocation
def test_a_wait_that_runs_out_keeps_the_rest_of_a_queue(fleet):
    flags = "-d", "--gpus=2", "--constraint=rack=r1"
    job = fleet.submit(*flags, "--instances=99", "--", "true").stdout.strip()
    holder = fleet.submit(*flags, "--priority=high", "--", "sleep", "1000").stdout.strip()
    result = fleet.host.gpuexec("attach", "--wait=1s", job)
    assert result.returncode == 125 and "no offer fitted" in result.stderr
    assert set(fleet.states(job)) == {"finished", "waiting"}
    fleet.host.output("gpuexec", "kill", job, holder)


def test_a_gpu_fault_moves_the_task_without_spending_a_retry(fleet):
    script = "gpu=$(ls /dev/nvidia[0-9]); echo ${gpu#*a}; case {{task_id}} in *.1) exec sleep 1000;; esac"
    client = fleet.start(*IMAGE, "--gpus=1", "--", "sh", "-c", script)
    fleet.host.output("gpuexec-sim", "xid", first := client.stdout.readline().strip(), "79")
    try:
        assert client.wait() == 0 and "launched again, because" in client.stderr.read()
        assert int(client.stdout.read()) // 2 != int(first) // 2
    finally:
        fleet.host.sh(f"gpuexec-sim heal {first}; gpuexec gpus clear {first}")
