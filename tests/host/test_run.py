"""`gpuexec run` on real crun and runc."""

import json
import os
import pty
import signal
import stat
import subprocess

import pytest
from support import DRIVER, LIB64, assert_refused, eventually
from support.host import STATE
from support.images import link, put

from executor.simulator.scenario import uuid_of

GPU = ("--gpus", "1")
TREE = "setsid sleep 1000 & (sleep 1000 &)"
# Runs gpuexec with a launcher that names the Nth step that it has finished, and then kills itself.
KILL_AFTER_STEPS = """
import importlib, os, pkgutil, sys
from executor.cli.main import main
from executor.launch import steps

last, done = int(sys.argv.pop(1)), []

def wrap(name, run):
    def dying(launch):
        run(launch)
        done.append(name)
        if len(done) == last:
            os.write(1, name.encode())
            os.kill(os.getpid(), 9)
    return dying

for found in pkgutil.iter_modules(steps.__path__):
    step = importlib.import_module(f"{steps.__name__}.{found.name}")
    step.run = wrap(found.name, step.run)
main()
"""


@pytest.fixture(params=["image", "host"])
def either_root(request, rootfs):
    return rootfs if request.param == "image" else None


def test_a_driverless_root_gets_the_driver(host, runtime, either_root, rootfs):
    probe = "probe" if either_root else rootfs / "bin/probe"
    lines = host.says(either_root, f"nvidia-smi; {probe} load libcuda.so.1; {probe} cuda", *GPU)
    assert lines[1:] == [
        "Running from /usr/local/nvidia/bin/nvidia-smi",
        f"GPU 0: Simulated A100-SXM4-40GB (UUID: {uuid_of(0)})",
        f"{LIB64}/libcuda.so.1 {DRIVER}",
        "error=0 devices=1",
    ]
    assert not host.path("/usr/local/nvidia").exists()
    assert not (rootfs / "usr/local").exists()


def test_the_driver_is_read_only(host, runtime, either_root):
    result = host.run(either_root, f"touch {LIB64}/new || echo x > {LIB64}/libcuda.so.1", *GPU)
    assert result.returncode != 0
    assert result.stderr.count("Read-only file system") == 2


def test_a_node_made_for_another_gpu_cannot_be_opened(host, runtime, either_root, rootfs):
    host.configure(runtime + 'security.capabilities = ["MKNOD"]')
    probe = "probe" if either_root else rootfs / "bin/probe"
    script = f"mknod /dev/stolen c 195 0; {probe} open /dev/nvidia0 /dev/nvidia1 /dev/stolen"
    lines = host.says(either_root, script, "--gpus", "device=1")
    assert lines == ["/dev/nvidia0 absent", "/dev/nvidia1 allowed", "/dev/stolen denied"]


def test_streams_and_exit_code_pass_through(host, runtime, either_root):
    result = host.run(either_root, "cat; echo oops >&2; exit 42", "-i", input="hello\n")
    assert (result.returncode, result.stdout, result.stderr) == (42, "hello\n", "oops\n")


def test_files_as_streams_are_not_given_to_the_task(host, runtime, rootfs, folder):
    (folder / "in").write_text("x" * 300_000)
    (folder / "out").write_text("earlier\n")
    script = "wc -c; echo two > /dev/stderr; echo three; echo spoilt > /proc/self/fd/0"
    with open(folder / "in") as stdin, open(folder / "out", "a") as stdout:
        host.run(rootfs, script, "-i", "--user", "alice", stdin=stdin, stdout=stdout, stderr=stdout)
    assert (folder / "out").read_text() == "earlier\n300000\ntwo\nthree\n"
    assert (folder / "in").read_text() == "x" * 300_000
    assert (folder / "out").stat().st_uid == 0


def test_the_callers_terminal_keeps_its_owner(host, runtime, rootfs):
    ours, theirs = pty.openpty()
    os.write(ours, b"typed\n")
    assert host.says(rootfs, "head -1", "-i", "--user", "alice", stdin=theirs) == ["typed"]
    assert os.fstat(theirs).st_uid == 0
    os.close(ours), os.close(theirs)


def test_the_hosts_null_device_is_never_given_to_the_tasks_user(host, runtime, rootfs, folder):
    os.mknod(null := folder / "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    before = null.stat().st_ctime_ns
    with null.open() as stdin:
        script = "cat; stat -L -c %t:%T /proc/self/fd/0"
        assert host.says(rootfs, script, "-i", "--user", "alice", stdin=stdin) == ["1:3"]
    assert null.stat().st_ctime_ns == before


def test_words_arrive_unchanged(host, rootfs):
    words = ["it's", '"$HOME"', "a\nb", "", "--gpus", "--", "`id`", "é✓"]
    result = host.gpuexec(
        "run", "--image", rootfs, "-e", "A=b=c d", "--", "sh", "-c", 'printf "%s|" "$A" "$@"', "-", *words
    )
    assert result.stdout == "|".join(["b=c d", *words, ""])


def test_commands_that_cannot_start(host, runtime, own_rootfs):
    put(own_rootfs, "/bin/plain", "text", 0o644)
    put(own_rootfs, "/bin/windows", "#!/bin/sh\r\necho\r\n")
    for name, code, phrase in (
        ("absent", 127, "'absent' was not found"),
        ("nvidia-smi", 127, "--gpus 1"),
        ("plain", 126, "/bin/plain is not a program"),
        ("/etc", 126, "/etc is not a program"),
        ("windows", 127, "Unix line ends"),
    ):
        assert_refused(host.gpuexec("run", "--image", own_rootfs, "--", name), phrase, code=code)


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_a_signal_reaches_the_task(host, runtime, rootfs, name):
    task = host.start(rootfs, before=f"trap 'echo caught; exit 7' {name}", after="sleep 1000 & wait")
    task.send_signal(signal.Signals[f"SIG{name}"])
    assert (task.stdout.read(), task.wait()) == ("caught\n", 7)


def test_a_task_that_ignores_sigterm_is_killed_after_its_grace(host, runtime, rootfs):
    task = host.start(rootfs, *GPU, "--kill-grace", "200ms", before=f"trap '' TERM; {TREE}")
    task.terminate()
    assert task.wait() == 137


@pytest.mark.parametrize("code", [0, 1])
def test_nothing_outlives_a_task(host, runtime, either_root, code):
    before = host.snapshot()
    assert host.run(either_root, f"{TREE}; exit {code}", *GPU, "--cpus", "1").returncode == code
    assert not host.added_since(before)


def test_the_guard_ends_a_task_whose_supervisor_is_killed(host, runtime, rootfs):
    before = host.snapshot()
    task = host.start(rootfs, *GPU, before=TREE)
    assert set(host.added_since(before)) == {"processes", "mounts", "cgroups", "files"}
    task.kill()
    host.wait_until_like(before)


def test_with_the_guard_killed_too_the_next_command_cleans_up_before_it_leases(host, runtime, rootfs):
    before = host.snapshot()
    task = host.start(rootfs, "--gpus", "all", before=TREE)
    [guard] = [pid for pid, line in host.processes().items() if "gpuexec-guard" in line]
    host.sh(f"kill -9 {guard}")
    task.kill(), task.wait()
    host.wait_until_like(before, "processes", "mounts")
    assert set(host.added_since(before)) - {"cgroups"} == {"files"}
    assert host.says(rootfs, "echo mine", "--gpus", "all") == ["mine"]
    assert not host.added_since(before)
    assert "lost" in [task["state"] for task in host.json("ps", "--all")]


def test_a_kill_at_any_point_of_the_launch_leaves_nothing(host, runtime, rootfs):
    before = host.snapshot()
    for moment in ("driver 550", "granted", "starting container", "starting command", "the task is running"):
        for number in (signal.SIGKILL, signal.SIGTERM):
            task = host.spawn(
                "gpuexec",
                "run",
                "--verbose",
                "--image",
                rootfs,
                *GPU,
                "--kill-grace=1",
                "--",
                "sleep",
                "1000",
            )
            assert any(moment in line for line in task.stderr)
            task.send_signal(number)
            assert task.wait() in (-9, 137, 143)
            host.wait_until_like(before)


def test_a_launcher_that_is_killed_after_any_step_leaves_nothing(host, rootfs, folder):
    (folder / "resume").mkdir()
    flags = *GPU, "--network=private", f"--resume={folder}/resume", "--name=steps", "-v", "/scratch"
    before, killed_after = host.snapshot(), []
    while True:
        script = KILL_AFTER_STEPS, str(len(killed_after) + 1)
        result = host.call("python", "-c", *script, "run", "--image", rootfs, *flags, "--", "true")
        host.wait_until_like(before)
        if result.returncode == 0:
            break
        assert "the launch ended with no word" in result.stderr
        killed_after.append(result.stdout.strip())
    assert {"backend", "volumes", "resume", "gpus", "start", "hold_resume", "connect"} <= set(killed_after)


def test_none_of_a_tasks_mounts_shows_on_the_host(host, rootfs, folder):
    before = host.sh("cat /proc/self/mountinfo")
    task = host.start(rootfs, *GPU, "-v", f"{folder}:/data")
    assert host.sh("cat /proc/self/mountinfo") == before
    task.communicate("\n")
    assert host.sh("cat /proc/self/mountinfo") == before


def test_a_launch_that_fails_at_any_step_undoes_only_its_own_work(host, rootfs, folder):
    holder = host.start(rootfs, "--gpus=device=0", "--name=holder", after="read _; probe cuda")
    # Its monitor starts a moment after its command, and hides the other GPU from itself.
    eventually(lambda: any(mount.endswith(" /dev/nvidia1") for mount in host.mounts()))
    before = host.snapshot()

    def fails(flags, phrase):
        assert_refused(host.run(rootfs, ":", *flags.split()), phrase)
        host.wait_until_like(before)
        assert host.snapshot()["files"] == before["files"]

    fails("--gpus=1 --image=./absent.tar", "No such file")
    fails("--gpus=1 -u nobody-at-all", "no user")
    fails("--gpus=1 --mount type=bind,src=/absent,dst=/x", "does not exist")
    fails("--gpus=2", "holder")
    fails("--gpus=1 -v /tmp:/usr/local/nvidia", "different things")
    for verb in ("create", "start", "exec"):
        script = f'#!/bin/sh\ncase " $* " in *" {verb} "*) exit 1; esac\nexec crun "$@"\n'
        host.configure(f'runtime.program = "{put(folder, "crun", script)}"')
        fails("--gpus=1", "exited with status 1")
    assert holder.communicate("\n")[0] == "error=0 devices=1\n"


def test_two_runs_never_share_a_gpu(host, rootfs):
    tasks = [
        host.start(rootfs, *GPU, "--name", name, before="ls /dev/nvidia?") for name in ("first", "second")
    ]
    assert [task.lines for task in tasks] == [["/dev/nvidia0"], ["/dev/nvidia1"]]
    assert_refused(
        host.run(rootfs, ":", *GPU), "GPU 0 is held by `gpuexec run` 'first'", "'second'", "--wait"
    )
    assert "'first'" in host.json("gpus")["gpus"][0]["holder"]
    tasks[0].communicate("\n")
    assert host.says(rootfs, "ls /dev/nvidia?", *GPU) == ["/dev/nvidia0"]
    tasks[1].communicate("\n")


def test_a_crowd_queues_for_two_gpus_and_never_shares(host, rootfs, folder):
    script = "mkdir /locks/$NVIDIA_VISIBLE_DEVICES && sleep 0.2 && rmdir /locks/$NVIDIA_VISIBLE_DEVICES"
    argv = (
        "gpuexec",
        "run",
        "--image",
        rootfs,
        *GPU,
        "--wait",
        "1m",
        "-v",
        f"{folder}:/locks",
        "--",
        "sh",
        "-c",
        script,
    )
    assert [task.wait() for task in [host.spawn(*argv) for _ in range(8)]] == [0] * 8


def test_a_large_request_keeps_its_place_in_the_queue(host, rootfs):
    holder = host.start(rootfs, *GPU)
    large = host.spawn(
        "gpuexec", "run", "--image", rootfs, "--gpus=2", "--wait=1m", "--name=large", "--", "nvidia-smi", "-L"
    )
    assert "waiting up to 60 s" in large.stderr.readline()
    assert_refused(
        host.run(rootfs, ":", *GPU, "--wait", "100ms"),
        "after waiting 0.1 s",
        "promised to `gpuexec run` 'large'",
    )
    holder.communicate("\n")
    assert len(large.communicate()[0].splitlines()) == 2


def test_the_config_says_which_gpus_may_be_leased(host, rootfs):
    host.configure("gpu.leasable = [1]")
    assert host.says(rootfs, "ls /dev/nvidia?", "--gpus", "all") == ["/dev/nvidia1"]
    assert_refused(host.run(rootfs, ":", "--gpus", "device=0"), "not in the config's gpu.leasable")
    assert_refused(host.run(rootfs, ":", "--gpus", "2"), "gpu.leasable allows 1")


def test_volumes_user_and_workdir(host, runtime, rootfs, folder):
    (rw := folder / "a b,c").mkdir(), rw.chmod(0o777), put(folder, "note", "hello\n", 0o666)
    flags = "-v", f"{rw}:/data", "-v", f"{folder}/note:/data/note:ro", "-u", "alice", "-w", "/data"
    script = "id -u; id -G; echo $HOME $PWD; cat note; touch made; echo >> note 2>&1 || echo refused"
    assert host.says(rootfs, script, *flags) == ["1000", "100 44", "/home/alice /data", "hello", "refused"]
    assert (rw / "made").stat().st_uid == 1000


def test_a_task_with_no_image_shares_the_callers_files_but_not_the_state(host, runtime, folder):
    script = f"echo $PWD > made; ls {STATE}; cat /data/made; touch /usr/local/lost 2>&1 || :"
    lines = host.says(None, script, *GPU, "-v", f"{folder}:/data", cwd=folder)
    assert lines[0] == str(folder) and "Read-only file system" in lines[1]
    assert (folder / "made").exists() and not host.path("/data/made").exists()


def test_an_image_link_cannot_put_a_mount_point_on_the_host(host, runtime, own_rootfs, folder):
    (canary := folder / "canary").mkdir()
    link(own_rootfs, "/usr/local/nvidia", canary / "driver")
    link(own_rootfs, "/etc/ld.so.conf", canary / "conf")
    link(own_rootfs, "/etc/OpenCL", f"../../../../../../../../{canary}")
    assert host.says(own_rootfs, "probe cuda", *GPU) == ["error=0 devices=1"]
    assert not list(canary.iterdir())


def test_an_image_whose_proc_is_a_link_is_refused(host, own_rootfs):
    link(own_rootfs, "/proc", "/tmp")
    assert_refused(host.run(own_rootfs, ":"), "/proc is not a plain folder")


def test_a_job_file_with_flags_on_top(host, rootfs, folder):
    put(folder, "data/file", "from the volume\n")
    job = {"image": str(rootfs), "gpus": 2, "command": "echo $A $B; cat /d/file; nvidia-smi -L | wc -l"}
    put(folder, "job.json", json.dumps(job | {"env": {"A": 1, "B": 2}, "volumes": ["data:/d:ro"]}))
    result = host.gpuexec("run", folder / "job.json", "-e", "B", *GPU, env={"B": "mine"})
    assert result.stdout.splitlines() == ["1 mine", "from the volume", "1"]


def test_a_strict_umask_does_not_lock_the_tasks_user_out(boot, rootfs):
    assert boot().says(rootfs, "probe cuda; nvidia-smi -L | wc -l", *GPU, "-u", "alice", umask=0o077) == [
        "error=0 devices=1",
        "1",
    ]


@pytest.mark.parametrize(
    ("argv", "code", "phrase"),
    [
        ("--gpus 3 -- true", 125, "needs 3 GPUs, but this host has 2"),
        ("--gpus 0.5 -- true", 2, "not a whole number of GPUs"),
        ("--gpus device=7 -- true", 125, "no GPU 7"),
        ("--image ./absent.tar -- true", 125, "No such file"),
        ("--image /etc/passwd -- true", 125, "not a whole tar archive"),
        ("--memory lots -- true", 2, "'lots' is not a size"),
        ("--mount type=bind,src=/absent,dst=/x -- true", 125, "/absent does not exist"),
        ("--gpus 1 -v /tmp:/usr/local/nvidia -- true", 125, "different things at /usr/local/nvidia"),
        ("-u nobody-at-all -- true", 125, "no user 'nobody-at-all'"),
        ("--backend oci -- true", 2, "needs an image"),
        ("--config /absent.toml -- true", 2, "cannot read"),
        ("--frobnicate", 2, "unrecognized arguments"),
        ("--image ./app.tar nvidia-smi", 2, "Put the command after --"),
        ("absent.toml", 2, "No such file"),
        ("", 2, "no command to run"),
    ],
)
def test_bad_input_gets_one_message(host, argv, code, phrase):
    assert_refused(host.gpuexec("run", *argv.split()), phrase, code=code)


def test_no_runtime_and_no_static_init(host, rootfs):
    host.configure('runtime.program = "/absent/crun"')
    assert_refused(host.run(rootfs, ":"), "no OCI runtime was found", "apt-get install crun")
    host.configure('runtime.init = "/bin/sh"')
    assert_refused(host.run(rootfs, ":"), "no statically linked init")


def test_a_runtime_that_is_killed_is_the_hosts_fault_and_not_the_commands(host, rootfs, folder):
    dying = put(folder, "crun", '#!/bin/sh\ncase " $* " in *" exec "*) kill -9 $$; esac\nexec crun "$@"\n')
    host.configure(f'runtime.program = "{dying}"')
    assert_refused(host.run(rootfs, ":"), "the runtime was ended by signal 9", "dmesg")


def test_a_task_that_ends_on_a_full_disk_is_not_listed_as_running(boot, rootfs):
    (host := boot()).sh(f"mount -t tmpfs -o size=4m small {STATE}")
    task = host.start(rootfs)
    host.sh(f"! cat /dev/zero > {STATE}/filler")
    task.communicate("\n")
    assert task.returncode == 0 and not host.json("ps")
    assert [entry["state"] for entry in host.json("ps", "--all")] == ["lost"]


def test_a_task_ends_although_a_failed_runtime_has_left_orphans_outside_and_inside(host, rootfs, folder):
    script = '#!/bin/sh\ncase " $* " in *" exec "*) (true &); crun "$@"; exit 1; esac\nexec crun "$@"\n'
    host.configure(f'runtime.program = "{put(folder, "crun", script)}"')
    assert_refused(host.run(rootfs, "sleep 1000"), "the runtime exited with status 1", "doctor")


def test_tini_serves_as_the_init(host, rootfs):
    host.configure('runtime.init = "tini-static"')
    assert "tini" in host.says(rootfs, "/proc/1/exe --version")[0]


def test_with_no_driver_a_gpu_task_never_starts(boot, rootfs):
    host = boot(gpus=0, driver_installed=False)
    assert_refused(host.run(rootfs, "echo started", *GPU), "no NVIDIA driver is loaded", "gpuexec simulate")
    assert host.says(rootfs, "echo started") == ["started"]


def test_the_task_lands_inside_the_callers_cgroups(host, runtime, rootfs):
    task = host.start(rootfs, before="sleep 1001 & :")
    [pid] = eventually(lambda: [pid for pid, line in host.processes().items() if line == "sleep 1001 "])
    ours, theirs = (host.sh(f"cat /proc/{who}/cgroup").splitlines() for who in ("self", pid))
    assert ours != theirs
    assert all(inner.startswith(outer) for outer, inner in zip(ours, theirs, strict=True))
    task.communicate("\n")


def test_a_closed_pipe_ends_the_task_quietly(host, rootfs):
    task = host.spawn("gpuexec", "run", "--image", rootfs, "--", "yes", stderr=subprocess.PIPE)
    task.stdout.close()
    assert (task.wait(), task.stderr.read()) == (128 + signal.SIGPIPE, "")


def test_the_supervisor_of_a_gpu_task_loads_nothing_that_only_its_children_need(host, rootfs):
    script = "import sys; from executor.cli.main import exit_code; print(exit_code(), *sys.modules)"
    task = "run", "--image", rootfs, "--gpus=1", "--", "sleep", "0.3"
    code, *loaded = host.output("python", "-c", script, *task).split()
    assert code == "0" and "executor.supervisor.gpu_watch" in loaded
    slow = {
        "pynvml",
        "subprocess",
        "typing_extensions",
        "tarfile",
        "urllib3",
        "isolators.gpu.driver.driver_files",
    }
    assert slow.isdisjoint(loaded)
