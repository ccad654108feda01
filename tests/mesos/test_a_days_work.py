"""A researcher's day on real Mesos: send a project, walk away, look in, and get the results."""

import json
import os
import pty
import re
import signal
from collections import Counter
from contextlib import suppress

import pytest
from support import assert_refused, eventually
from support.cluster import MASTER
from support.images import put
from support.projects import tree
from support.services import Registry, password_auth
from support.sshd import start_sshd

IMAGE = "--taskfs", "driverless"


def detached(fleet, *argv, **options):
    result = fleet.submit("--detach", *argv, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def until_exists(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


@pytest.mark.parametrize("count", [12, 40])
@pytest.mark.timeout(400)
def test_a_detached_sweep_finishes_although_its_scheduler_and_the_master_are_each_killed(
    new_fleet, folder, count
):
    # An agent looks for a new master only once the pings have stopped for this long, by default 75 s.
    pings = {"agent_ping_timeout": "2secs", "max_agent_ping_timeouts": 5}
    master = (fleet := new_fleet()).spawn_master("master", **pings)
    fleet.start_agent("a"), fleet.start_agent("b")
    host, runs = fleet.host, folder / "runs"
    # Each third of the sweep waits for the test, so that both kills come while it runs.
    script = f"""{until_exists(f"/test/go$(($1 * 3 / {count}))")}; probe cuda || exit
        echo $1 >> /test/runs; echo $1 $TOKEN > $GPUEXEC_OUTPUT/result"""
    put(folder, "project/train.sh", script), runs.touch(), (folder / "go0").touch()
    flags = (
        *IMAGE,
        "--name=sweep",
        "--gpus=1",
        "--code=project",
        "--output=results",
        "-v",
        ".:/test",
        "--secret=TOKEN",
    )
    values, env = [str(n) for n in range(count)], {"TOKEN": "hunter2"}
    job = detached(
        fleet,
        *flags,
        f"--param=n={','.join(values)}",
        "--",
        "sh",
        "train.sh",
        "{{params.n}}",
        cwd=folder,
        env=env,
    )

    eventually(lambda: len(runs.read_text().split()) >= count / 3, "the first third", 120)
    fleet.host.kill_scheduler(), (folder / "go1").touch()
    # Any command starts the scheduler again, and that still has the secret.
    assert job in host.output("gpuexec", "queue")

    eventually(lambda: len(runs.read_text().split()) >= count * 2 / 3, "the second third", 120)
    master.kill(), master.wait(), (folder / "go2").touch()
    fleet.spawn_master("master")
    assert host.spawn("gpuexec", "wait", "sweep").wait(240) == 0
    assert Counter(runs.read_text().split()) == Counter(values)
    assert tree(folder / "results") == {f"{n}/result": f"{n} hunter2\n" for n in values}
    assert [(i["params"], i["state"], i["retries"]) for i in host.json("ps", "sweep")] == [
        ({"n": n}, "finished", 0) for n in values
    ]
    fleet.wait_until_no_framework()


def test_a_project_goes_in_and_a_sweeps_results_are_copied_out(fleet, folder):
    put(folder, "project/lib/train.sh", 'echo "lr=$1" >"$GPUEXEC_OUTPUT/result"')
    flags = *IMAGE, "--name=copied", "--gpus=2", "--code=project", "--param=lr=0.1,0.2,0.3"
    detached(fleet, *flags, "--", "sh", "lib/train.sh", "{{params.lr}}", cwd=folder)
    fleet.host.sh(f"gpuexec wait copied && gpuexec cp copied:output {folder}/results")
    assert tree(folder / "results") == {f"{n}/output/result": f"lr=0.{n + 1}\n" for n in range(3)}
    assert re.search(
        r"\n1 +finished +agent-. .* 127\.0\.0\.. +lr=0\.2 ", fleet.host.output("gpuexec", "ps", "copied")
    )


def test_large_code_goes_once_through_a_folder_or_a_registry(fleet, folder):
    host, store = fleet.host, folder / "store"
    put(folder, "project/lib/weights", os.urandom(400_000).hex()), store.mkdir()
    job = (
        *IMAGE,
        "--code",
        folder / "project",
        "-u",
        "1000",
        "--",
        "sh",
        "-c",
        "echo >> lib/weights; wc -c < lib/weights",
    )
    assert_refused(fleet.submit(*job), "a job can carry 256 KiB; most is in lib", "submit.code_store", code=2)

    def submit(place, *flags, **options):
        config = put(folder, "config.toml", f'submit.code_store = "{place}"')
        return fleet.submit("--config", config, *flags, *job, **options)

    assert submit(store, "--executor-image=gpuexec").stdout == "800001\n"
    [archive] = store.iterdir()
    inode, content = archive.stat().st_ino, archive.read_bytes()
    archive.write_bytes(content[:-20] + bytes(20))
    assert_refused(submit(store), "the archive of the job's code is damaged")
    assert archive.stat().st_ino == inode

    registry = Registry(host, 5000, auth=password_auth(folder))
    try:
        place = f"{registry.address}/team/code"
        assert_refused(submit(place), "cannot push the code", "docker login")
        put(folder, "config.json", json.dumps({"auths": {registry.address: {"auth": "YWxpY2U6c2VjcmV0"}}}))
        assert_refused(submit(place, env={"DOCKER_CONFIG": str(folder)}), "wants credentials")
        registry.stop()
        registry = Registry(host, 5000)
        assert [submit(place).stdout for _ in range(2)] == ["800001\n"] * 2
        log = (host.folder / "registry-5000.log").read_text()
        assert '"PUT ' not in log and '"POST ' not in log and registry.blob_downloads() == 2
    finally:
        registry.stop()


def test_retry_resumes_the_failed_and_every_attempt_can_be_reached(fleet, folder):
    host, results = fleet.host, folder / "results"
    script = """echo >> $GPUEXEC_RESUME/runs; run=$(wc -l < $GPUEXEC_RESUME/runs); echo run $run
        echo $run > $GPUEXEC_OUTPUT/run; [ $run -ge {{params.needs}} ]"""
    flags = *IMAGE, "--name=flaky", "--retries=1", "--resume", folder, "--output", results, "-u", "1000"
    first = fleet.submit(*flags, "--param=needs=1,3", "--", "sh", "-c", script)
    assert first.returncode == 1 and "instance 1 (needs=3) on agent-" in first.stderr
    assert tree(results) == {"0/run": "1\n", "1/run": "2\n"}
    again = host.gpuexec("retry", "flaky")
    assert (again.returncode, again.stdout) == (0, "[1] run 3\n"), again.stderr
    assert tree(results) == {"0/run": "1\n", "1/run": "3\n"}

    assert [host.output("gpuexec", "logs", f"flaky.1.{n}") for n in (1, 3)] == ["run 1\n", "run 3\n"]
    assert host.output("gpuexec", "cp", "flaky.1.2:output/run", "-") == "2\n"
    rows = host.output("gpuexec", "ps", "flaky.1").splitlines()[1:]
    assert [row.split()[1] for row in rows] == ["failed", "failed", "finished"]
    assert_refused(host.gpuexec("logs", "flaky.1.4"), "attempt 4 of", "does not exist", code=2)
    assert_refused(host.gpuexec("retry", "flaky"), "nothing of", "2 finished", code=0)


def test_one_instance_is_killed_and_retried_while_the_rest_go_on(fleet, folder):
    host = fleet.host
    job = detached(
        fleet,
        "--name=some",
        "--instances=4",
        "--gpus=2",
        "--retries=3",
        "--",
        "sh",
        "-c",
        until_exists(folder / "go"),
    )
    host.output("gpuexec", "kill", "some.0", "some.2")
    eventually(lambda: fleet.states(job) == ["killed", "running", "killed", "running"])
    host.output("gpuexec", "retry", "-d", "some.2")
    fleet.host.kill_scheduler()
    host.output("gpuexec", "kill", "some.1")
    eventually(lambda: fleet.states(job) == ["killed", "killed", "running", "running"])
    (folder / "go").touch()
    result = host.gpuexec("attach", "some")
    assert result.returncode == 143 and result.stderr.endswith("2 finished, 2 killed\n")


def test_attach_can_leave_again_and_outlives_the_scheduler(fleet, folder):
    host = fleet.host
    script = f"echo begin; [ $GPUEXEC_INSTANCE = 0 ] || {until_exists(folder / 'go')}; echo end; exit $GPUEXEC_INSTANCE"
    job = detached(fleet, "--instances=2", "--", "sh", "-c", script)
    eventually(lambda: fleet.states(job) == ["finished", "running"])
    for flags, number in (["--keep-running"], signal.SIGINT), ([], signal.SIGHUP), ([], None):
        watcher = host.spawn("gpuexec", "attach", *flags, job)
        assert sorted(watcher.stdout.readline() for _ in range(3)) == [
            "[0] begin\n",
            "[0] end\n",
            "[1] begin\n",
        ]
        if number:
            watcher.send_signal(number)
            assert watcher.wait() == 128 + number and "the job goes on" in watcher.stderr.read()
    host.kill_scheduler()
    (folder / "go").touch()
    assert (watcher.stdout.read(), watcher.wait()) == ("[1] end\n", 1)


@pytest.mark.default_allocation
def test_a_job_outlives_its_terminal_and_can_be_queued_on_a_full_cluster(fleet, folder):
    client = fleet.start(
        "--instances=3", "--gpus=2", "--", "sh", "-c", f"echo up; {until_exists(folder / 'go')}"
    )
    assert client.stdout.readline() and client.stdout.readline()
    client.send_signal(signal.SIGHUP)
    job = re.match(r"gpuexec: submitted (job-\w+)\n", client.stderr.read())[1]
    queued = detached(fleet, "--gpus=1", "--", "true")
    assert fleet.states(queued) == ["waiting"]
    (folder / "go").touch()
    fleet.host.output("gpuexec", "wait", job, queued)
    assert fleet.states(job) + fleet.states(queued) == ["finished"] * 4


def test_addresses_ports_health_and_holders_are_shown(fleet, folder):
    host, keys = (
        fleet.host,
        {"ports": ["http"], "health_check": {"port": "http", "interval": "50ms"}, "gpus": 1},
    )
    file = put(
        folder, "job.json", json.dumps(keys | {"command": "id -u; exec busybox httpd -f -p $PORT_HTTP"})
    )
    config, sudo = put(folder, "config.toml", "submit.own_ids = true"), {"SUDO_UID": "1", "SUDO_GID": "1"}
    client = fleet.start(file, *IMAGE, "--config", config, "--name=web", "--constraint=rack=r2", env=sudo)
    assert client.stdout.readline() == "1\n"
    said = next(line for line in client.stderr if "healthy" in line and "unhealthy" not in line)
    assert said == "gpuexec: the task is healthy on agent-b, http at 127.0.0.3:32000\n"
    assert re.search(
        r"running +agent-b .* 127.0.0.3 +http=32000 +healthy", host.output("gpuexec", "ps", "web")
    )
    [job] = host.json("ps", "--jobs")
    gpus, tasks = (host.output("gpuexec", command, "--master", MASTER) for command in ("gpus", "ps"))
    host.output("gpuexec", "kill", "web")
    assert job["submitter"] == "daemon" and gpus.startswith("3 of 4 GPUs are free\n")
    assert re.search(rf"agent-b .* 1 +{job['id']}.0.1 +web +daemon +20\d\d-.* GPU-", gpus)
    assert re.search(rf"{job['id']}.0.1 +web +daemon +running \(healthy\) +agent-b +1 ", tasks)


@pytest.mark.parametrize(
    ("script", "code", "said", "listed"),
    [
        ("kill -SEGV $$", 139, "SIGSEGV", "SIGSEGV"),
        ("exec probe allocate 200", 137, "ran out of memory", "out of memory"),
    ],
)
def test_a_signal_or_the_oom_killer_is_named(fleet, script, code, said, listed):
    result = fleet.submit(*IMAGE, "--name=ended", "-m", "32m", "--", "sh", "-c", script)
    assert result.returncode == code and said in result.stderr
    assert f"failed ({code}, {listed})" in fleet.host.output("gpuexec", "ps", "ended")


def test_exec_and_a_shell_go_through_ssh(fleet, folder):
    host, (server, config) = fleet.host, start_sshd(fleet.host, folder, "127.0.0.2", "127.0.0.3")
    # With a state folder of its own, the client is as one on another machine.
    env = {"GPUEXEC_STATE_DIR": f"{folder}/state", "GPUEXEC_CONFIG": str(put(folder, "config.toml", config))}
    try:
        detached(fleet, *IMAGE, "--name=pair", "--instances=2", "--gpus=2", "--", "sleep", "1000", env=env)
        script, odd = 'cat; echo "$GPUEXEC_INSTANCE $A $1"; probe cuda; exit 7', "it's $(id) ; *"
        result = host.gpuexec(
            "exec", "-i", "-e", f"A={odd}", "pair.1", "sh", "-c", script, "sh", odd, env=env, input="in\n"
        )
        assert (result.returncode, result.stdout) == (7, f"in\n1 {odd} {odd}\nerror=0 devices=2\n"), (
            result.stderr
        )
        assert_refused(host.gpuexec("exec", "pair", "true", env=env), "has 2 instances", code=2)
        host.output("gpuexec", "kill", "pair", env=env)
        assert_refused(host.gpuexec("exec", "pair.0", "true", env=env), "is not running: it is killed")

        ours, theirs = pty.openpty()
        flags = *IMAGE, "-it", "--gpus=1", "--output", folder / "results"
        shell, screen = fleet.start(*flags, stdin=theirs, stdout=theirs, stderr=theirs, env=env), b""
        os.close(theirs)
        with suppress(OSError), open(ours, "r+b", 0) as terminal:
            while b"# " not in screen:
                screen += terminal.read(4096)
            terminal.write(b"[ -t 0 ] && probe cuda > $GPUEXEC_OUTPUT/seen; exit 5\n")
            while data := terminal.read(4096):
                screen += data
        assert shell.wait() == 5 and tree(folder / "results") == {"seen": "error=0 devices=1\n"}, screen
        # The variable of the first command has a connection of its own.
        assert (folder / "sshd.log").read_text().count("Accepted publickey") == 3
    finally:
        server.kill(), server.wait()
