"""Hosts that forbid something. The system calls are really refused; SELinux and AppArmor are simulated."""

import errno
import json
import os
from pathlib import Path

import pytest

UNSHARE, PTRACE = {"x86_64": (272, 101), "aarch64": (97, 117)}[os.uname().machine]
APPARMOR = (
    "mount -t tmpfs own /run/own; cp /proc/sys/kernel/random/boot_id /run/own; mount -t tmpfs own /proc/sys/kernel; "
    "cd /proc/sys/kernel; mkdir random; cp /run/own/boot_id random; echo 1 > apparmor_restrict_unprivileged_userns; cd /"
)


def complaints(result):
    bad = [f for f in json.loads(result.stdout)["findings"] if f["status"] != "ok"]
    assert result.returncode == any(finding["status"] == "fault" for finding in bad)
    return {(f["check"], f["status"]): f"{f['detail']}. {f['remedy']}" for f in bad}


@pytest.mark.parametrize(
    ("number", "code", "status", "phrase"),
    [
        (434, errno.ENOSYS, "fault", "pidfd_open is missing here. Use Linux 5.3"),
        (424, errno.EPERM, "fault", "pidfd_send_signal is forbidden here. Run gpuexec outside"),
        (PTRACE, errno.EPERM, "warning", "with no grace. Give gpuexec's units KillMode=mixed"),
    ],
)
def test_a_system_call_is_named(host, rootfs, number, code, status, phrase):
    found = complaints(
        host.call(rootfs / "bin/probe", "without", number, code, "gpuexec", "doctor", "--json")
    )
    assert list(found) == [("kernel", status)] and phrase in found["kernel", status]


def test_selinux_and_apparmor(host):
    selinux = "mkdir /run/own /sys/fs/cgroup; mount --rbind /run/cgroup /sys/fs/cgroup; mkdir /sys/fs/selinux"
    aside = "mount -t tmpfs own /run; mkdir /run/cgroup; mount --rbind /sys/fs/cgroup /run/cgroup; mount -t tmpfs own /sys/fs"
    script = f"{aside}; {selinux}; echo 1 > /sys/fs/selinux/enforce; {APPARMOR}; gpuexec doctor --json"
    found = complaints(host.call("unshare", "-m", "sh", "-ec", script))
    assert "SELinux is enforcing" in found["selinux", "warning"] and "ausearch" in found["selinux", "warning"]
    assert "kernel.apparmor_restrict_unprivileged_userns to 0" in found["userns", "warning"]


def test_apparmor_refuses_a_user_who_is_not_root(boot, rootfs):
    user = (host := boot()).as_user(1000)
    as_user = (
        f"{rootfs}/bin/probe without {UNSHARE} {errno.EPERM} setpriv --reuid=1000 --regid=1000 --clear-groups"
    )
    script = f"mkdir /run/own; {APPARMOR}; {as_user} gpuexec doctor --json"
    found = complaints(host.call("unshare", "-m", "sh", "-ec", script, env={"HOME": str(user.folder)}))
    assert (
        "AppArmor restricts them here" in found["userns", "fault"] and "`userns,`" in found["userns", "fault"]
    )


def test_a_host_under_the_hardened_profile_is_fit(host):
    result = host.gpuexec("doctor", "--config", Path(__file__).parents[2] / "configs/hardened.toml")
    assert (result.returncode, "a container starts" in result.stdout) == (0, True), result.stdout
