"""What only a queue with no Mesos does: a user's own scheduler, `run` beside the queue, and a laptop's ssh."""

import random
import re
import shutil
import subprocess
import time

import pytest
from support import assert_refused, eventually, need
from support.sshd import start_sshd
from support.team import Team, holding


@pytest.fixture(scope="module")
def box(boot_for_module):
    return boot_for_module(gpus=4)


@pytest.fixture
def team(box, rootfs):
    yield (team := Team(box, rootfs))
    team.close()


@pytest.mark.parametrize("uid", [0, 2001])
def test_a_users_own_scheduler_comes_survives_a_kill_and_goes_by_itself(boot, uid):
    host = boot(gpus=1)
    user, before = host.as_user(uid) if uid else host, host.snapshot()
    (project := user.folder / "project").mkdir()
    (project / "train.sh").write_text(
        """echo $1 >>/w/order; until [ -e /w/go ]; do sleep 0.05; done
        [ -e /w/failed ] || { touch /w/failed; exit 1; }; nvidia-smi -L | wc -l >$GPUEXEC_OUTPUT/gpus"""
    )
    flags = (
        f"--image={host.image(programs=['touch', 'wc'])}",
        f"-v={user.folder}:/w",
        "--code=project",
        "--output=out",
        "--retries=1",
    )
    command = "--gpus=1", "--param=n=a,b", "--", "sh", "train.sh", "{{params.n}}"
    job = user.output("gpuexec", "submit", "-d", *flags, *command, cwd=user.folder).strip()
    eventually((user.folder / "order").exists)
    host.kill_scheduler()
    (user.folder / "go").touch()
    assert user.gpuexec("wait", job).stdout == "0\n"
    assert (user.folder / "order").read_text().split() == ["a", "a", "b"]
    assert [path.read_text() for path in sorted(user.folder.glob("out/*/gpus"))] == ["1\n", "1\n"]
    host.wait_until_like(before, "processes", "mounts")


def test_gpus_that_are_promised_are_not_free_and_run_cannot_take_them(team, rootfs):
    small = team.held(team.ann, "small", "--gpus=1")
    team.wait_for_starts(1)
    large = team.quick(team.bob, "large", "--gpus=4")
    team.wait_for_reason("large", "room is kept for it")
    promised = [gpu["promised_to"] for gpu in team.host.json("gpus")["gpus"]]
    assert sum(large in (name or "") for name in promised) >= 3
    assert team.cy.output("gpuexec", "gpus").count(f"promised to {large} of 2002") == 3
    assert f"{small}.0.1 of 2001" in team.cy.output("gpuexec", "gpus")
    assert [each["state"] for each in team.bob.json("ps", large)] == ["waiting"]
    assert team.host.run(rootfs, ":", "--gpus=1").returncode == 125
    team.release("small")
    assert team.succeed(large)
    eventually(lambda: not any(gpu["promised_to"] for gpu in team.cy.json("gpus")["gpus"]))


def start_waiting_run(team, name):
    process = team.host.spawn("gpuexec", "run", *team.argv(holding(name), "--gpus=4", "--wait=2m"))
    assert "waiting" in process.stderr.readline()
    return process


def test_the_queue_and_run_take_turns(team):
    team.held(team.ann, "queued-1", "--gpus=4")
    team.wait_for_starts(1)
    runs = [start_waiting_run(team, "run-1")]
    assert "waiting" in [task["state"] for task in team.host.json("ps")]
    jobs = [team.held(team.ann, name, "--gpus=4") for name in ("queued-2", "queued-3")]
    runs.append(start_waiting_run(team, "run-2"))
    team.release(*(order := ["queued-1", "run-1", "queued-2", "run-2", "queued-3"]))
    assert team.succeed(*jobs) and [run.wait(60) for run in runs] == [0, 0]
    assert team.started() == order


def test_a_low_job_gives_way_to_a_run_that_waits(team):
    low = team.held(team.ann, "low", "--gpus=2", "--priority=low")
    team.wait_for_starts(1)
    run = start_waiting_run(team, "run")
    assert team.wait_for_starts(2) == ["low", "run"]
    team.release("run", "low")
    assert run.wait(60) == 0 and team.succeed(low) and team.started() == ["low", "run", "low"]


@pytest.mark.slow
def test_a_session_outlasts_a_restart_of_the_scheduler_but_not_its_command(team):
    team.configure('queue.session_timeout = "3s"')
    argv = team.argv("echo shell >>/w/order; cat", "-i", "--gpus=4")
    session = team.ann.spawn("gpuexec", "submit", *argv, stdin=subprocess.PIPE)
    eventually(lambda: team.started() or session.poll() is not None, "the session")
    assert session.poll() is None, session.stderr.read()
    team.kill(), team.start()
    time.sleep(5)
    print("still here", file=session.stdin, flush=True)
    assert session.stdout.readline() == "still here\n"
    session.kill()
    assert team.succeed(team.quick(team.bob, "next", "--gpus=4"))
    [job] = team.ann.json("ps", "--jobs", "--all")
    assert "session was lost" in team.ann.json("ps", job["id"])[0]["message"]


def test_a_session_says_what_ended_it(team):
    result = team.submit(team.ann, "sleep 1000", "-i", "--deadline=2s")
    assert result.returncode == 137 and "reached its deadline" in result.stderr


@pytest.mark.slow
def test_no_grace_outlasts_a_deadline_or_holds_the_queue_up(team):
    stubborn = "trap '' TERM; echo up >>/w/order; sleep 1000"
    result = team.submit(team.ann, stubborn, "--priority=low", "--kill-grace=1h")
    assert_refused(result, "a low job must stop within 300 s", code=2)
    job = team.detach(team.ann, "stubborn", stubborn, "--deadline=5s", "--kill-grace=24h")
    team.wait_for_starts(1)
    killer = team.ann.spawn("gpuexec", "kill", job)
    eventually(lambda: [row["why"] for row in team.cy.json("queue")] == ["it is stopping"])
    assert killer.wait(60) == 0


def test_a_success_stays_counted_and_results_that_have_not_come_stay(team):
    first, second = team.quick(team.ann, "first"), team.held(team.ann, "second")
    last = team.quick(team.ann, "last", f"--after={first}", f"--after={second}")
    script = f"{holding('owing')}; echo model >$GPUEXEC_OUTPUT/model"
    owing = team.detach(team.ann, "owing", script, f"--output={(out := team.ann.folder / 'out')}")
    out.chmod(0o500), team.release("owing")
    assert team.succeed(first) and team.ann.gpuexec("wait", owing).returncode == 125
    assert f"{owing} stays" in team.ann.gpuexec("prune").stderr
    assert first not in team.ann.output("gpuexec", "ps", "--jobs", "--all")
    out.chmod(0o700), team.release("second")
    assert team.succeed(last) and team.ann.gpuexec("attach", owing).returncode == 0
    assert (out / "model").read_text() == "model\n"


@pytest.mark.slow
def test_a_broken_config_stops_no_kill_and_doctor_finds_a_dead_scheduler(team):
    job = team.held(team.ann, "held")
    team.configure("queue.gpus_per_usr = 1")
    assert job in team.cy.output("gpuexec", "queue") and team.ann.gpuexec("kill", job).returncode == 0
    team.configure("")
    assert re.search("ok +scheduler", team.host.gpuexec("doctor").stdout)
    team.kill()
    result = team.host.gpuexec("doctor")
    assert result.returncode == 1 and re.search("fault +scheduler", result.stdout)


@pytest.mark.slow
def test_a_detached_submit_says_why_its_task_is_slow_to_start(team):
    flags = "-d", "--name=twin", f"--resume={team.shared}"
    assert team.submit(team.ann, holding("twin"), *flags).returncode == 0
    second = team.ann.spawn("gpuexec", "submit", *team.argv(":", *flags))
    assert re.search("is still starting: waiting .* to leave the resume folder", second.stderr.readline())
    team.release("twin")
    assert second.wait(60) == 0


def test_a_closed_folder_on_the_path_is_passed_over(team):
    (closed := team.shared / "closed").mkdir(0o700)
    env = {"PATH": f"{closed}:{team.ann.env['PATH']}"}
    assert team.ann.output("gpuexec", "run", "--rm", "--", "echo", "ran", env=env) == "ran\n"


def test_a_laptop_sends_its_project_and_fetches_its_results_through_ssh(team, folder, rootfs):
    server, config = start_sshd(team.host, folder, "127.0.0.2")
    (laptop := folder / "laptop").mkdir()
    (laptop / "config.toml").write_text(f'{config}submit.scheduler = "ssh://agent-a"')
    (laptop / "project").mkdir()
    (laptop / "project/data").write_bytes(data := random.Random(1).randbytes(3 << 20))

    def on_laptop(*argv, **options):
        # The laptop has its own /run, so the scheduler's socket is not there.
        script = 'mount -t tmpfs none /run/gpuexec; exec gpuexec "$@"'
        env = {"GPUEXEC_STATE_DIR": f"{laptop}/state", "GPUEXEC_CONFIG": f"{laptop}/config.toml"}
        return team.host.call(
            "unshare", "-m", "sh", "-ec", script, "sh", *argv, cwd=laptop, env=env, **options
        )

    flags = "-d", "--name=far", "--gpus=1", "--code=project", "--output=out"
    result = on_laptop("submit", *team.argv(f"{holding('far')}; cp data $GPUEXEC_OUTPUT; echo done", *flags))
    assert result.returncode == 0, result.stderr
    team.wait_for_starts(1)
    assert re.search(r"far +root +normal +running", on_laptop("queue").stdout)
    counted = on_laptop("exec", "-it", "far", "sh", "-c", "[ -t 0 ] && echo lines=$(wc -l)", input="a\nb\n")
    assert "lines=2" in counted.stdout, counted.stderr
    team.release("far")
    eventually(lambda: not team.cy.json("queue"), "the job to end")
    assert not (laptop / "out/data").exists()
    result = on_laptop("attach", "far")
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
    assert (laptop / "out/data").read_bytes() == data
    server.terminate(), server.wait()
    result = on_laptop("queue")
    assert result.returncode == 125 and "cannot reach the scheduler on agent-a" in result.stderr
    assert_refused(on_laptop("queue", "--scheduler=ssh://-oProxyCommand=x"), "not a scheduler's", code=2)


def test_a_jobs_host_ports_are_shown(team):
    need(shutil.which("slirp4netns"), "slirp4netns")
    script = f"httpd -h /etc -p 80; {holding('web')}"
    job = team.detach(team.ann, "web", script, "-p=80", "-p=8080:81")
    team.wait_for_starts(1)
    fixed, free = team.ann.json("ps", job)[0]["published"]
    assert fixed == "0.0.0.0:8080->81/tcp" and f"{fixed} {free}" in team.ann.output("gpuexec", "ps", job)
    port = re.fullmatch(r"0\.0\.0\.0:(\d+)->80/tcp", free)[1]
    assert "alice" in team.host.output("busybox", "wget", "-qO-", f"http://127.0.0.1:{port}/passwd")


def test_a_job_waits_while_another_task_of_the_queue_has_its_host_port(team):
    need(shutil.which("slirp4netns"), "slirp4netns")
    jobs = [team.held(team.ann, f"on{n}", f"-p=127.0.0.{n}:8080:80") for n in (1, 2)]
    jobs.append(team.held(team.ann, "udp", "-p=8080:80/udp"))
    team.wait_for_starts(3)
    jobs.append(team.held(team.bob, "all", "-p=8080:80", "--instances=2"))
    team.wait_for_reason("all", "port 8080/tcp")
    team.kill(), team.start()
    team.wait_for_reason("all", "port 8080/tcp")
    team.release("on1", "on2", "udp")
    team.wait_for_starts(4)
    team.wait_for_reason("all", "port 8080/tcp")
    team.release("all")
    assert team.succeed(*jobs)
    assert [each["attempts"] for each in team.bob.json("ps", jobs[-1])] == [1, 1]
    assert_refused(team.submit(team.ann, ":", "-p=8085:80", "-p=8085:81"), "published twice", code=2)


def test_a_session_leaves_the_input_that_it_does_not_read_and_passes_its_end_on(team, rootfs):
    for user in team.ann, team.host:
        submit = f"gpuexec submit --image={rootfs}"
        script = f"{{ {submit} -i -- sh -c 'read n; echo got $n'; cat; }}"
        for line in f"seq 3 | {script}", f"seq 3 > {user.folder}/in; {script} < {user.folder}/in":
            assert user.sh(line) == "got 1\n2\n3\n"
        assert "lines=3" in user.sh(f"seq 3 | {submit} -it -- sh -c 'echo lines=$(wc -l)'")
