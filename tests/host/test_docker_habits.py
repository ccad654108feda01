"""What someone who knows `docker run` types, on a simulated host. test_like_docker.py compares it with Docker."""

import json
import os
import pty

import pytest
from support import assert_refused, eventually
from support.host import STATE
from support.images import docker_archive, entry, put, symlink, tar_of

from executor.state.traces import RUNS


@pytest.fixture(scope="module")
def image(workspace, base_layer):
    owned = {"uid": 1000, "gid": 100}
    layer = tar_of(
        entry("seed", mode=0o750, **owned),
        entry("seed/f", "seeded\n", **owned),
        symlink("seed/l", "/etc/group"),
    )
    config = {
        "Env": ["PATH=/bin", "FROM=image"],
        "Volumes": {"/seed": {}, "/declared": {}},
        "ExposedPorts": {"80/tcp": {}},
        "Healthcheck": {"Test": ["CMD-SHELL", "test ! -e /tmp/sick"], "Interval": 10**8, "Retries": 2},
    }
    return docker_archive(workspace / "habits.tar", [base_layer, layer], config)


def run(host, *words):
    return host.output("gpuexec", "run", *words).splitlines()


def state_of(host, name):
    return host.output("gpuexec", "ps", name).splitlines()[1]


def test_a_server_in_the_background(host, image, folder):
    script = """trap 'exit 7' TERM; mkdir /work; echo one > /work/f; ln -s /etc/passwd /work/link; ln -s /proc/version /work/k
        seq 5; echo said >&2; while :; do sleep 0.1; done"""
    flags = "-d", "--gpus=all", "--name", "server", "-l", "a=b", "--cidfile", folder / "id"
    [task_id] = run(host, *flags, image, "sh", "-c", script)
    [task] = host.json("ps")
    assert (task["id"], (folder / "id").read_text(), task["labels"]) == (task_id, task_id, {"a": "b"})
    waiter = host.spawn("gpuexec", "wait", "server")
    eventually(lambda: host.gpuexec("logs", "server").stderr == "said\n")
    assert host.output("gpuexec", "logs", "--tail", "2", "server") == "4\n5\n"

    inside = "id -u; id -G; pwd; echo $HOME; grep CapEff /proc/self/status"
    said = host.output("gpuexec", "exec", "-u", "alice", "-w", "/work", "server", "sh", "-c", inside)
    assert said.splitlines() == ["1000", "100 44", "/work", "/home/alice", "CapEff:\t0000000000000000"]
    assert_refused(host.gpuexec("exec", "-w", "/absent", "server", "true"), "has no folder /absent")

    host.output("gpuexec", "cp", "server:/work", folder)
    assert (folder / "work/f").read_text() == "one\n" and os.readlink(folder / "work/link") == "/etc/passwd"
    assert "alice" in host.output("gpuexec", "cp", "server:/work/link", "-")
    assert_refused(host.gpuexec("cp", "server:/work/k", "-"), "is the kernel's", code=2)

    eventually(lambda: "running (healthy)" in state_of(host, "server"))
    host.output("gpuexec", "exec", "server", "touch", "/tmp/sick")
    eventually(lambda: "running (unhealthy)" in state_of(host, "server"))
    for _ in range(2):
        assert host.output("gpuexec", "stop", "-t", "60", "server") == "server\n"
    assert (waiter.communicate()[0], waiter.returncode) == ("7\n", 0)
    assert host.output("gpuexec", "cp", "server:/work/f", "-") == "one\n"


def test_a_detached_launch_that_fails_says_so_and_rm_forgets_a_task(host, image):
    assert_refused(host.gpuexec("run", "-d", image, "absent"), "'absent' was not found", code=127)
    [task_id] = run(host, "-di", "--rm", image, "sh", "-c", "echo private; cat")
    eventually(lambda: host.output("gpuexec", "logs", task_id))
    host.output("gpuexec", "kill", task_id)
    assert host.output("gpuexec", "wait", task_id) == "143\n"
    assert task_id not in host.output("gpuexec", "ps", "--all")
    eventually(lambda: not host.path(f"{STATE}/history/{task_id}/stdout").exists())


def test_volumes_names_and_privileges_on_each_backend(host, image, runtime, folder):
    name, mark = folder.name, f"/dev/shm/{folder.name}"
    script = f"""cat /seed/f; stat -c '%u %a' /seed; readlink /seed/l; touch /seed/new /made/new /bare/new /declared/new ~/new
        touch /new 2>/dev/null || echo read-only; id -G; hostname; echo $HOSTNAME; grep db /etc/hosts; grep nameserver /etc/resolv.conf
        readlink /proc/self/ns/ipc; echo shared > {mark}; grep -E 'CapBnd|Seccomp:' /proc/self/status
        stat -c %t:%T /dev/other; : < /dev/other; (: > /dev/other) 2>/dev/null || echo closed"""
    flags = f"""-v {name}:/seed -v {folder}/new/made:/made -v /bare --read-only -u 1000:100 --group-add video --group-add 7
        -h box --add-host db:10.1.2.3 --dns 10.0.0.53 --ipc host --cap-drop ALL --cap-add kill
        --security-opt seccomp=unconfined --device /dev/fuse:/dev/other:r"""
    try:
        said = run(host, *flags.split(), image, "sh", "-ec", script)
        assert host.path(mark).read_text() == "shared\n"
    finally:
        host.sh(f"rm -f {mark}")
    assert said == [
        *("seeded", "1000 750", "/etc/group", "read-only", "100 7 44", "box", "box", "10.1.2.3\tdb"),
        *("nameserver 10.0.0.53", os.readlink("/proc/self/ns/ipc"), "CapBnd:\t0000000000000020"),
        *("Seccomp:\t0", "a:e5", "closed"),
    ]
    assert (folder / "new/made/new").exists()
    [volume] = [each for each in host.json("volume", "ls") if each["name"] == name]
    assert sorted(os.listdir(host.path(volume["path"]))) == ["f", "l", "new"]


def test_a_named_volume_outlives_its_tasks_and_stays_while_one_uses_it(host, image):
    assert host.output("gpuexec", "volume", "create", "kept") == "kept\n"
    task = host.start(image, "-v", "kept:/seed", before="echo changed > /seed/f")
    assert_refused(host.gpuexec("volume", "rm", "kept"), "is using the volume")
    task.communicate("\n")
    assert run(host, "--mount", "src=kept,dst=/seed,ro", image, "cat", "/seed/f") == ["changed"]
    assert_refused(host.gpuexec("volume", "prune"), "kept", "--all --force", code=2)
    assert host.output("gpuexec", "volume", "rm", "kept") == "kept\n"
    assert_refused(host.gpuexec("volume", "inspect", "kept"), "no volume 'kept'", code=2)
    assert_refused(host.gpuexec("volume", "rm", "../images"), "cannot name a volume", code=2)
    assert_refused(host.gpuexec("run", "--mount", "type=bind,src=/absent,dst=/a", image, "true"), "not exist")


@pytest.mark.parametrize("other", ["/in:ro", "/in", "/seed:ro", "/seed"])
def test_an_empty_volume_that_a_task_uses_keeps_its_owner_and_mode(host, image, folder, other):
    name = folder.name
    writer = host.start(image, "-u", "1234", "-v", f"{name}:/out", after="read _; echo model > /out/m")
    path = other.partition(":")[0]
    result = host.run(image, f"stat -c '%u %a' {path}; ls {path}", "-u", "2000", "-v", f"{name}:{other}")
    assert result.stdout == "1234 755\n"
    assert ("stays user 1234's" in result.stderr) == (other == path)
    writer.communicate("\n")
    assert writer.returncode == 0


def test_an_unused_empty_volume_goes_to_a_task_that_writes_and_not_to_one_that_reads(host, image, folder):
    host.output("gpuexec", "volume", "create", folder.name)
    owners = [
        host.says(image, "stat -c %u /v", "-u", user, "-v", f"{folder.name}:/v:{mode}")
        for user, mode in (("1234", "rw"), ("2000", "ro"))
    ]
    assert owners == [["1234"], ["1234"]]


def test_gpus_with_capabilities(host, image):
    script = (
        "echo $NVIDIA_DRIVER_CAPABILITIES; nvidia-smi -L | wc -l; ls /usr/local/nvidia/lib64/libnvcuvid.so.1"
    )
    said = run(host, "--gpus", 'all,"capabilities=video,utility"', image, "sh", "-ec", script)
    assert said[:2] == ["video,utility", "2"]


def test_a_user_has_a_home_to_write_to_with_or_without_an_image(host, image):
    script = "touch ~/f; echo $HOME"
    assert (
        host.says(image, f"{script}; grep 4321 /etc/passwd | cut -d: -f6", "-u", "4321")
        == ["/home/user4321"] * 2
    )
    assert host.says(None, script, "-u", "4321", "-w", "/") == ["/mnt/gpuexec-home"]
    assert host.says(image, script, "-u", "4321", "-e", "HOME=/tmp") == ["/tmp"]


@pytest.mark.parametrize(
    ("words", "message", "shown"),
    [
        (["sh", "-c", "kill -SEGV $$"], "the task was ended by SIGSEGV", "failed (139, SIGSEGV)"),
        (
            ["sh", "-c", "sh -c 'kill -ABRT $$'; exit $?"],
            "when SIGABRT ends its program",
            "failed (134, SIGABRT)",
        ),
        (["probe", "allocate", "200"], "ran out of memory", "failed (137, out of memory)"),
    ],
)
def test_a_task_that_a_signal_ended_says_so(host, image, words, message, shown):
    assert message in host.gpuexec("run", "--name=ended", "-m", "32m", image, *words).stderr
    assert shown in state_of(host, "ended")


def test_a_restarted_command_keeps_one_log_and_tail_reads_across_its_rotations(host, image):
    script = "echo x >> /runs; for i in 1 2 3; do echo $(wc -l < /runs)$i; sleep 0.02; done; exit 3"
    flags = "--name=again", "--restart=on-failure:1", "--log-opt=max-size=5", "--log-opt=max-file=9"
    assert host.gpuexec("run", *flags, image, "sh", "-c", script).returncode == 3
    lines = ["11", "12", "13", "21", "22", "23"]
    for count in 0, 1, 5, 7:
        assert host.output("gpuexec", "logs", "-n", count, "again").split() == lines[max(6 - count, 0) :]


def test_without_root(boot, image):
    user = boot().as_user(4000)
    script = "cat /seed/f; touch /seed/new ~/new; readlink /proc/self/ns/ipc; exec sleep 1000"
    flags = "-d", "--name=own", "-v", "data:/seed", "--ipc=host", "-u", "alice", "--group-add=video"
    result = user.gpuexec("run", *flags, image, "sh", "-ec", script)
    assert result.returncode == 0 and "no group can be added" in result.stderr, result.stderr
    eventually(
        lambda: user.output("gpuexec", "logs", "own").split() == ["seeded", os.readlink("/proc/self/ns/ipc")]
    )
    assert user.output("gpuexec", "exec", "-w", "/seed", "own", "ls").split() == ["f", "l", "new"]
    assert user.output("gpuexec", "cp", "own:/seed/f", "-") == "seeded\n"
    assert_refused(user.gpuexec("exec", "-u", "root", "own", "true"), "has one user")
    user.output("gpuexec", "stop", "own")
    eventually(lambda: user.gpuexec("volume", "rm", "data").returncode == 0)


def test_a_home_that_is_named_is_kept(host, base_layer, folder, runtime):
    put(folder, "home/token", "found\n", 0o644)
    passwd = put(folder, "passwd", "root:x:0:0::/admin:/bin/sh\nsam:x:1234:1234::/home/sam:/bin/sh\n", 0o644)
    image = docker_archive(folder / "i.tar", [base_layer, tar_of(entry("app"))], {"Env": ["HOME=/app"]})
    plain = docker_archive(folder / "plain.tar", [base_layer])
    script, mounted = "echo $HOME; cat ~/.cache/token", f"--volume={passwd}:/etc/passwd:ro"
    assert host.says(image, script, "-u", "1234", "-v", f"{folder}/home:/app/.cache") == ["/app", "found"]
    flags = "-u", "1234", mounted, "-v", f"{folder}/home:/home/sam/.cache"
    assert host.says(plain, f"touch ~/new && {script}", *flags) == ["/home/sam", "found"]
    assert host.says(plain, "echo $HOME", mounted) == ["/admin"]


def test_the_clients_proxies_reach_the_task_and_their_password_reaches_no_record(host, image, folder):
    proxy = "http://sam:open-sesame@proxy.test:3128"
    tables = {"default": {"httpsProxy": proxy, "noProxy": ".test"}, "tcp://far": {"ftpProxy": "far"}}
    put(folder, "config.json", json.dumps({"proxies": tables}))
    env, script = {"DOCKER_CONFIG": str(folder)}, 'echo "$https_proxy|$no_proxy|$NO_PROXY|$FTP_PROXY"'
    assert host.says(image, script, "-e", "no_proxy=own", env=env) == [f"{proxy}|own|.test|"]
    assert host.says(image, script, env=env | {"DOCKER_HOST": "tcp://far"}) == ["|||far"]
    assert host.says(None, script, env=env) == ["|||"]
    flags = "--name=proxied", "--log-driver=none", "--health-cmd=false"
    host.sh(f"rm -r {STATE}/history/*")
    failed = host.run(image, "echo cannot reach $HTTPS_PROXY >&2; exit 1", *flags, env=env)
    assert failed.returncode == 1 and host.call("grep", "-rl", "open-sesame", STATE).stdout == ""
    dry = host.run(image, ":", "--dry-run", env=env)
    assert "open-sesame" not in dry.stdout + dry.stderr
    put(folder, "config.json", '{"proxies": {"default": "open-sesame"}}')
    result = host.run(image, script, env=env)
    assert result.stdout == "|||\n" and "malformed" in result.stderr and "open-sesame" not in result.stderr


def test_a_current_folder_that_is_gone_is_named(host):
    result = host.call("sh", "-c", "mkdir gone; cd gone; rmdir ../gone; exec gpuexec run -- true")
    assert_refused(result, "the current folder has been removed")


@pytest.mark.parametrize(
    ("flags", "signal", "code"),
    [
        ("--restart=on-failure", "KILL", 137),
        ("--restart=always", "TERM", 143),
        ("--restart=always --stop-signal=USR1", "USR1", 138),
    ],
)
def test_kill_with_sigkill_or_the_stop_signal_ends_the_restarts(host, rootfs, flags, signal, code):
    [task] = run(host, "-d", "--gpus=all", *flags.split(), rootfs, "sh", "-c", "echo run; exec sleep 1000")
    eventually(lambda: host.output("gpuexec", "logs", task) == "run\n")
    host.output("gpuexec", "kill", "-s", "HUP", task)
    eventually(lambda: host.output("gpuexec", "logs", task) == "run\nrun\n")
    host.output("gpuexec", "kill", "-s", signal, task)
    assert host.output("gpuexec", "wait", task) == f"{code}\n"
    assert not any(gpu["holder"] for gpu in host.json("gpus")["gpus"])


def test_sigkill_ends_a_job_whose_process_waits_to_run_again(host, rootfs, folder):
    process = {"name": "a", "command": "echo run; exit 3", "max_failures": 0, "min_duration": "1h"}
    job = put(folder, "job.json", json.dumps({"image": str(rootfs), "processes": [process]}))
    [task] = run(host, "-d", job)
    eventually(lambda: "status 3" in host.path(f"{STATE}/history/{task}/{RUNS}").read_text())
    host.output("gpuexec", "kill", "-s", "KILL", task)
    assert host.output("gpuexec", "wait", task) == "3\n"


def test_in_a_terminal_ctrl_c_is_only_a_key_and_the_command_restarts(host, rootfs):
    (ours, theirs), shown = pty.openpty(), b""
    words = "-it", "--restart=always", "--name=keyed", rootfs, "sh", "-c", "echo ready; exec sleep 1000"
    client = host.spawn("gpuexec", "run", *words, stdin=theirs, stdout=theirs)
    for runs in 1, 2:
        while shown.count(b"ready") < runs:
            shown += os.read(ours, 1000)
        os.write(ours, b"\x03")
    host.output("gpuexec", "stop", "keyed")
    client.communicate()
    os.close(ours), os.close(theirs)


def test_no_home_is_made_inside_a_mount(host, rootfs, folder):
    (homes := folder / "homes").mkdir()
    for mount in f"--volume={homes}:/home", "--tmpfs=/home":
        assert host.says(rootfs, "touch ~/f && echo $HOME; ls /home", "-u", "4321", mount) == [
            "/mnt/gpuexec-home"
        ]
        assert host.says(rootfs, "echo $HOME; ls /home", "-u", "alice", mount) == ["/home/alice"]


def test_pull_and_rm_go_on_after_an_image_that_is_missing(host, base_layer, folder):
    one, two = (docker_archive(folder / f"{n}.tar", [base_layer], {"User": n}) for n in ("1", "2"))
    for verb in "pull", "rm":
        result = host.gpuexec("image", verb, one, folder / "absent.tar", two)
        assert result.returncode and "absent.tar" in result.stderr
        assert len(result.stdout.splitlines()) == 2
        stored = host.output("gpuexec", "image", "ls")
        assert [str(image) in stored for image in (one, two)] == [verb == "pull"] * 2
