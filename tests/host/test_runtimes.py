"""What must hold whichever runtime and init a host has. tests/hosts runs it on each version of them."""

import errno
import json
import os
import signal

import pytest
from support import assert_refused, eventually
from support.images import put

from executor.backends.runtime_files import is_crun, runtime_errors
from isolators.base.programs import find_program

MOUNT_SETATTR = 442
WRITE = "for f in /v/new '/v/be low/new' /v/open/new; do (: > \"$f\") 2>/dev/null && echo $f; done; cat /v/be*/kept"


@pytest.fixture
def volume(host, folder):
    """Flags for a read-only volume that has a filesystem below it, and a writable volume inside."""
    below = folder / "data/be low"
    below.mkdir(parents=True), (folder / "data/open").mkdir(), (folder / "open").mkdir()
    host.sh(f"mount -t tmpfs -o nosuid tmpfs '{below}'; echo kept > '{below}/kept'")
    (folder / "open").chmod(0o777)
    yield "-v", f"{folder}/data:/v:ro", "-v", f"{folder}/open:/v/open"
    host.sh(f"touch '{below}/still-writable-here'; umount '{below}'")


def test_nothing_below_a_read_only_volume_can_be_written(host, runtime, rootfs, volume):
    assert host.says(rootfs, WRITE, *volume) == ["/v/open/new", "kept"]


def test_nor_on_a_kernel_before_5_12(host, rootfs, volume):
    old_kernel = rootfs / "bin/probe", "without", MOUNT_SETATTR, errno.ENOSYS
    output = host.output(*old_kernel, "gpuexec", "run", "--image", rootfs, *volume, "--", "sh", "-c", WRITE)
    assert output.split() == ["/v/open/new", "kept"]


def test_why_a_later_command_cannot_start(host, runtime, own_rootfs, folder):
    put(own_rootfs, "/bin/plain", "text", 0o644)
    put(own_rootfs, "/bin/windows", "#!/bin/sh\r\n"), put(own_rootfs, "/bin/garbage", b"\x7fELF")
    put(own_rootfs, "/private/tool", "#!/bin/sh\n").parent.chmod(0o700)
    flags = f"--name={folder.name}", "--user=alice", "--tmpfs=/scratch"
    task = host.start(own_rootfs, *flags, before="cp /bin/busybox /scratch/true")
    cases = {
        "absent": (127, "'absent' was not found"),
        "/bin/plain": (126, "/bin/plain is not a program"),
        "/bin/windows": (127, "needs '/bin/sh\\r'"),
        "/bin/garbage": (126, "the kernel would not run it"),
        "/etc": (126, "/etc is not a program"),
        "/private/tool": (126, "that user 1000 may run"),
        "/scratch/true": (126, "mounted noexec"),
    }
    results = {command: host.gpuexec("exec", folder.name, "--", command) for command in cases}
    task.communicate("\n")
    for command, (code, phrase) in cases.items():
        assert results[command].returncode == code and phrase in results[command].stderr, results[command]


def test_the_exit_code_does_not_depend_on_the_runtimes_words(host, rootfs, folder):
    script = '#!/bin/sh\ncase " $* " in *" exec "*) echo \'{"msg": "executable file not found"}\' > exec-0.log; exit 1; esac\nexec crun "$@"\n'
    host.configure(f'runtime.program = "{put(folder, "crun", script)}"')
    assert_refused(host.run(rootfs, ":"), "executable file not found", "doctor", code=125)


def test_a_runtime_is_known_by_what_it_takes_and_not_by_its_name(folder):
    for name, real in (("runc", "crun"), ("crun", "runc")):
        disguised = put(folder, name, f'#!/bin/sh\nexec {find_program(real)} "$@"\n')
        assert is_crun(str(disguised)) == (real == "crun")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_log_entry_may_take_several_lines(folder, indent):
    entries = [{"level": "error", "msg": text} for text in ('no "x"\n', "é")]
    log = put(
        folder, "log", "\n".join(json.dumps(entry, indent=indent) for entry in entries) + '{"msg": "cut'
    )
    assert runtime_errors(str(log)) == 'no "x"; é'


def stop_as_systemd_does(host, supervisor, others, number):
    """Each process also gets SIGCONT. The supervisor is held meanwhile, so that the test may be slow."""
    supervisor.send_signal(signal.SIGSTOP), supervisor.send_signal(number)
    host.sh("; ".join(f"kill -{number:d} {pid}; kill -CONT {pid}" for pid in others))
    supervisor.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(("init", "number"), [("catatonit", signal.SIGINT), ("tini-static", signal.SIGTERM)])
def test_a_signal_to_every_process_leaves_the_grace_and_comes_once(host, runtime, rootfs, init, number):
    host.configure(f'{runtime}runtime.init = "{init}"')
    before = set(host.processes())
    script = f"trap 'echo signal' {number:d}; echo ready; until read _; do :; done; echo saved"
    command = "gpuexec", "run", "-i", "--image", rootfs, "--kill-grace=10m", "--", "sh", "-c", script
    task = host.spawn(*command, stdin=-1)
    assert task.stdout.readline() == "ready\n"
    eventually(
        lambda: any(
            "State:\tt" in host.sh(f"cat /proc/{pid}/status || :") for pid in set(host.processes()) - before
        )
    )
    ours = {pid: line for pid, line in host.processes().items() if pid not in before}
    inside = [
        pid
        for pid, line in sorted(ours.items())
        if line.startswith(("/dev/init", "/dev/keeper", "sh -c trap"))
    ]
    stop_as_systemd_does(host, task, inside, number)
    assert task.stdout.readline() == "signal\n"
    # Longer than the supervisor waits before it would send its own.
    host.sh("sleep 0.2")
    assert (task.communicate("\n")[0], task.returncode) == ("saved\n", 0)


def test_a_task_that_signals_all_its_processes_runs_on_and_still_gets_its_stop_signal(host, rootfs):
    host.configure('runtime.init = "tini-static"')
    before = "until grep -q '^State:.t' /proc/[0-9]*/status; do :; done; kill -TERM -1; trap 'echo signal; exit 7' TERM"
    task = host.start(rootfs, before=before, after="sleep 1000 & wait")
    eventually(lambda: "sleep 1000 " in host.processes().values())
    os.kill(task.pid, signal.SIGTERM)
    assert (task.stdout.read(), task.wait()) == ("signal\n", 7)
