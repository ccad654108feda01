"""Checks for what a host forbids and gpuexec needs. A check that finds nothing wrong reports nothing."""

import errno
import os
import signal
from collections.abc import Iterator

from executor.doctor.findings import Finding
from isolators.base import linux, userns
from isolators.base.cgroups import host_cgroups
from isolators.base.child import Child, Message, Send
from isolators.base.storage import read_text

# These system calls have the same numbers on every architecture.
_FOR_EVERY_TASK = {"pidfd_send_signal": 424, "pidfd_open": 434}
_FOR_CGROUP_V1 = {"fsopen": 430}
_TRIAL_SECONDS = 30.0


def system_calls() -> Iterator[Finding]:
    needed = _FOR_EVERY_TASK | (_FOR_CGROUP_V1 if os.geteuid() == 0 and not host_cgroups.is_v2() else {})
    answers = {name: linux.refusal_of(number) for name, number in needed.items()}
    if missing := [name for name, code in answers.items() if code == errno.ENOSYS]:
        yield Finding(
            "kernel",
            "fault",
            f"the system call {' and '.join(missing)} is missing here",
            "Use Linux 5.3 or later, and a sandbox (such as gVisor) or seccomp profile that has it.",
        )
    if forbidden := [name for name, code in answers.items() if code == errno.EPERM]:
        yield Finding(
            "kernel",
            "fault",
            f"the system call {' and '.join(forbidden)} is forbidden here",
            "Run gpuexec outside this container or SystemCallFilter=, or make the container privileged.",
        )


def tracing() -> Iterator[Finding]:
    with Child(lambda _: signal.pause(), "wait", Message) as child:
        try:
            linux.suspend_as_tracer(child.pid)
        except OSError as error:
            yield Finding(
                "kernel",
                "warning",
                f"ptrace is refused ({error.strerror}), so `systemctl stop` may end a task with no grace",
                "Give gpuexec's units KillMode=mixed, or set the sysctl kernel.yama.ptrace_scope to 1.",
            )


def selinux() -> Iterator[Finding]:
    if read_text("/sys/fs/selinux/enforce").strip() == "1":
        yield Finding(
            "selinux",
            "warning",
            "SELinux is enforcing. gpuexec labels nothing, so it confines no task of `run`, and may keep "
            "another engine's container from the driver and the GPUs",
            "Give such a container `--security-opt label=disable`. If a launch is denied, "
            "`ausearch -m avc -ts recent` says what to allow.",
        )


def user_namespaces() -> Iterator[Finding]:
    """Checks that users other than root can make a user namespace, by trying if the caller is such a user.

    Root needs none, but is warned of AppArmor's rule, because only root can lift it."""

    def make_one(_: Send) -> None:
        userns.enter()

    if os.geteuid() != 0:
        with Child(make_one, "make a user namespace", Message) as child:
            list(child.messages(_TRIAL_SECONDS))
    elif userns.is_restricted_by_apparmor():
        detail = "AppArmor restricts user namespaces, so only root can run a task"
        yield Finding("userns", "warning", detail, userns.APPARMOR_REMEDY)
