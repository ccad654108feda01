"""Each limit and each security default, as seen from inside a task. It also runs on cgroup v2, in QEMU."""

import os
import re
import resource
import socket
from pathlib import Path

import pytest
from support import assert_refused
from support.images import put

from isolators.security import CAPABILITIES

SYSCALLS = {
    "x86_64": {"keyctl": 250, "unshare": 272, "clone3": 435, "io_uring_setup": 425, "socket": 41},
    "aarch64": {"keyctl": 219, "unshare": 97, "clone3": 435, "io_uring_setup": 425, "socket": 198},
}[os.uname().machine]


def cgroup_file(v1, v2):
    return f"cat /sys/fs/cgroup/{v1} 2>/dev/null || cat /sys/fs/cgroup/{v2}"


def test_memory(host, runtime, rootfs):
    assert host.run(rootfs, "probe allocate 20", "-m", "64m").returncode == 0
    result = host.run(rootfs, "exec probe allocate 200", "-m", "64m")
    assert result.returncode == 137
    assert re.search(
        r"ran out of memory and was killed: its limit is 64 MiB, and its peak was 6\d", result.stderr
    )


def test_swap(host, runtime, rootfs):
    script = cgroup_file("memory/memory.memsw.limit_in_bytes", "memory.swap.max")
    none, some = (int(host.says(rootfs, script, "-m", "64m", *flags)[0]) for flags in ((), ("--swap", "32m")))
    assert none in (0, 64 << 20) and some - none == 32 << 20


def test_cpu_quota_and_shares(host, runtime, rootfs):
    throttled = f"({cgroup_file('cpu/cpu.stat', 'cpu.stat')}) | grep -q 'nr_throttled [1-9]'"
    script = f"until {throttled}; do :; done; {cgroup_file('cpu/cpu.cfs_quota_us', 'cpu.max')}; {cgroup_file('cpu/cpu.shares', 'cpu.weight')}"
    quota, shares = host.says(rootfs, script, "--cpus", "0.3", "--cpu-shares", "2048")
    assert quota.split()[0] == "30000" and shares in ("2048", "79", "173", "174")


def test_pids(host, runtime, rootfs):
    result = host.run(rootfs, "for n in $(seq 40); do sleep 1000 & echo $n; done", "--pids-limit", "20")
    assert "can't fork" in result.stderr and 10 < len(result.stdout.split()) < 20


def test_shared_memory(host, runtime, rootfs):
    size = "echo $(($(stat -fc '%b * %S' /dev/shm)))"
    assert int(host.says(rootfs, size)[0]) > 256 << 20
    assert host.says(rootfs, size, "-m", "512m") == [str(512 << 20)]
    assert (
        "No space left"
        in host.run(rootfs, "dd if=/dev/zero of=/dev/shm/x bs=1M count=2", "--shm-size", "1m").stderr
    )


def test_rlimits(host, runtime, rootfs):
    host.configure(runtime + 'resources.rlimits = {nofile = "100:200", core = 0}')
    script = "ulimit -Hn; ulimit -Hc; ulimit -l; ulimit -Hl; ulimit -n"
    *limits, files = host.says(rootfs, script, "--ulimit", "memlock=32k:64k")
    assert limits == ["200", "0", "32", "64"]
    # Go raises the soft limit inside runc, if it starts after runc has set it.
    assert files == "100" or (files == "200" and "crun" not in runtime)


def test_the_runtime_starts_under_the_tasks_limit_on_files(host, rootfs, folder):
    script = f'#!/bin/bash\ncase " $* " in *" exec "*) echo $(ulimit -Sn) $(ulimit -Hn) > {folder}/seen; esac\nexec runc "$@"\n'
    host.configure(f'runtime.program = "{put(folder, "runc", script)}"')
    host.says(rootfs, ":", "--ulimit", "nofile=100:200")
    assert (folder / "seen").read_text() == "100 200\n"


def test_memlock_is_as_high_as_it_can_be_and_a_limit_that_cannot_be_set_is_refused(host, rootfs):
    effective = int(re.search(r"CapEff:\s(\w+)", Path("/proc/self/status").read_text())[1], 16)
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    can_raise = hard < 0 or effective >> CAPABILITIES.index("SYS_RESOURCE") & 1
    assert host.says(rootfs, "ulimit -l") == ["unlimited" if can_raise else str(hard >> 10)]
    assert_refused(host.run(rootfs, ":", "--ulimit", "nofile=unlimited"), "nofile cannot be raised")


def test_cpus_near_the_gpu(host, runtime, rootfs):
    cpu, node = max(os.sched_getaffinity(0)), "/sys/devices/system/node"
    host.sh(f"mount -t tmpfs tmpfs {node}; mkdir {node}/node0; echo {cpu} > {node}/node0/cpulist")
    try:
        lines = host.says(
            rootfs, "grep _allowed_list /proc/self/status | cut -f2", "--gpus", "1", "--near-gpus"
        )
    finally:
        host.sh(f"umount {node}")
    assert lines == [str(cpu), "0"]


def test_only_the_granted_gpu_opens(host, runtime, rootfs):
    lines = host.says(
        rootfs,
        "mknod /dev/other c 195 0; probe open /dev/other /dev/nvidia1; probe cuda",
        "--gpus=device=1",
        "--cap-add=MKNOD",
    )
    assert lines == ["/dev/other denied", "/dev/nvidia1 allowed", "error=0 devices=1"]


@pytest.mark.parametrize("path", ["/big", "/mnt/mesos/sandbox/big"])
def test_disk(host, rootfs, path):
    host.configure('resources.disk_interval = "50ms"')
    result = host.run(
        rootfs, f"dd if=/dev/zero of={path} bs=1M count=3 2>/dev/null; sleep 1000", "--disk", "2m"
    )
    assert (result.returncode, "its disk limit is 2 MiB" in result.stderr) == (137, True)


def test_privileges(host, runtime, rootfs):
    def held(*flags):
        status = dict(
            line.split(":\t")
            for line in host.says(rootfs, "grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status", *flags)
        )
        assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapInh"], 16)) == ("1", "2", 0)
        return {name for bit, name in enumerate(CAPABILITIES) if int(status["CapEff"], 16) >> bit & 1}

    assert "CHOWN" in (default := held()) and not default & {"MKNOD", "SYS_ADMIN", "NET_RAW", "SYS_PTRACE"}
    assert held("--cap-add", "ipc_lock") == default | {"IPC_LOCK"}
    assert held("-u", "alice") == set()


def test_a_setuid_program_gains_nothing(host, runtime, own_rootfs):
    (own_rootfs / "bin/probe").chmod(0o4755), put(own_rootfs, "/secret", "x", 0o600)
    assert host.says(own_rootfs, "probe open /secret", "-u", "alice") == ["/secret denied"]
    host.configure(runtime + "security.no_new_privileges = false")
    assert host.says(own_rootfs, "probe open /secret", "-u", "alice") == ["/secret allowed"]


def test_seccomp(host, runtime, rootfs):
    sockets = [("socket", int(family)) for family in (socket.AF_VSOCK, socket.AF_ALG)]
    calls = [("keyctl", 0), ("unshare", 0), ("io_uring_setup", 0), *sockets, ("clone3", 0)]
    script = "; ".join(f"probe syscall {SYSCALLS[name]} {argument}" for name, argument in calls)
    assert host.says(rootfs, script) == ["Operation not permitted"] * 5 + ["Function not implemented"]
    host.configure(runtime + 'security.seccomp = "unconfined"')
    assert host.says(rootfs, f"probe syscall {SYSCALLS['unshare']} 0") == ["ok"]


def test_kernel_files_are_masked_or_read_only(host, runtime, rootfs):
    script = """cat /proc/timer_list /proc/keys 2>/dev/null | wc -c; ls /sys/firmware | wc -l
        for f in /proc/sys/kernel/core_pattern /sys/kernel/new $(find /sys/fs/cgroup -name cgroup.procs); do
            (: >> $f) 2>&1 | grep -q -e Read-only -e denied || echo writable $f; done"""
    assert host.says(rootfs, script) == ["0", "0"]


def test_nothing_of_the_callers_environment_or_descriptors_gets_in(host, runtime, rootfs):
    with open("/etc/passwd") as file:
        script = "cat /proc/[0-9]*/environ | tr '\\0' '\\n' | grep -c hunter2; ls -l /proc/[0-9]*/fd/ 2>&1 | grep -c -e passwd -e /var/lib -e memfd:exec; :"
        assert host.says(rootfs, script, env={"TOKEN": "hunter2"}, pass_fds=[file.fileno()]) == ["0", "0"]


def test_the_user_is_the_jobs_else_the_operators_and_gets_a_passwd_entry(host, runtime, rootfs):
    host.configure(runtime + 'security.user = "alice"')
    assert host.says(rootfs, "whoami") == ["alice"]
    assert host.says(
        rootfs, "whoami; id -gn; touch $MESOS_SANDBOX/mine; echo $MESOS_SANDBOX", "-u", "77:78"
    ) == ["user77", "user77", "/mnt/mesos/sandbox"]


def test_a_read_only_root_with_a_tmpfs(host, runtime, rootfs):
    script = "touch /new; cp /bin/busybox /scratch/true; /scratch/true; stat -fc '%T %b' /scratch; cat /etc/hosts /etc/resolv.conf | wc -c"
    result = host.run(rootfs, script, "--read-only", "--tmpfs", "/scratch:size=4m", "--gpus", "1")
    assert "Read-only file system" in result.stderr and "Permission denied" in result.stderr
    assert result.stdout.splitlines() == [
        "tmpfs 1024",
        host.sh("cat /etc/hosts /etc/resolv.conf | wc -c").strip(),
    ]


def test_no_network(host, runtime, rootfs):
    script = "readlink /proc/self/ns/net; ip -o link | grep -c 'lo:.*UP'"
    ours = host.sh("readlink /proc/self/ns/net").strip()
    assert host.says(rootfs, script)[0] == ours
    host.configure(runtime + 'filesystem.network = "none"')
    namespace, loopback = host.says(rootfs, script)
    assert (namespace != ours, loopback) == (True, "1")


def test_other_devices(boot, rootfs):
    host = boot()
    host.sh("mkdir /dev/infiniband; mknod -m 666 /dev/infiniband/uverbs0 c 231 192")
    assert host.says(rootfs, "probe open /dev/infiniband/uverbs0") == ["/dev/infiniband/uverbs0 absent"]
    host.configure('filesystem.devices = ["/dev/infiniband", "/dev/not-on-this-host"]')
    assert host.says(rootfs, "probe open /dev/infiniband/uverbs0") == ["/dev/infiniband/uverbs0 allowed"]
    assert_refused(host.run(rootfs, ":", "--device", "/dev/nvidia0"), "comes only with a grant")
