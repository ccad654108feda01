"""The default seccomp profile: it refuses calls that reach past a container, or that are a common way
into the kernel. NUMA calls and ptrace are left alone."""

import errno
import os
from collections.abc import Collection
from typing import Any

_ALWAYS = (
    "add_key keyctl request_key userfaultfd io_uring_setup io_uring_enter io_uring_register "
    "kexec_load kexec_file_load swapon swapoff uselib nfsservctl lookup_dcookie _sysctl sysfs ustat "
    "create_module get_kernel_syms query_module vm86 vm86old"
)
# An operator who grants one of these capabilities means its calls to work.
_UNLESS_GRANTED = {
    ("CAP_SYS_ADMIN",): "mount umount umount2 pivot_root unshare setns fsopen fsconfig fsmount fspick "
    "move_mount open_tree mount_setattr quotactl quotactl_fd fanotify_init",
    ("CAP_SYS_ADMIN", "CAP_BPF"): "bpf",
    ("CAP_SYS_ADMIN", "CAP_PERFMON"): "perf_event_open",
    ("CAP_SYS_ADMIN", "CAP_SYSLOG"): "syslog",
    ("CAP_DAC_READ_SEARCH",): "open_by_handle_at",
    ("CAP_SYS_BOOT",): "reboot",
    ("CAP_SYS_MODULE",): "init_module finit_module delete_module",
    ("CAP_SYS_PACCT",): "acct",
    ("CAP_SYS_RAWIO",): "iopl ioperm",
    ("CAP_SYS_TIME",): "settimeofday stime clock_settime clock_settime64",
}
_ARCHITECTURES = {"x86_64": ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"], "aarch64": ["SCMP_ARCH_AARCH64"]}
_CLONE_NEWUSER = 0x10000000
_AF_ALG, _AF_VSOCK = 38, 40
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_INT = 0xFFFFFFFF


def _refuse(names: list[str], code: int = errno.EPERM) -> dict[str, Any]:
    return {"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": code}


def _refuse_if(name: str, index: int, mask: int, value: int) -> dict[str, Any]:
    test = {"index": index, "value": mask, "valueTwo": value, "op": "SCMP_CMP_MASKED_EQ"}
    return {**_refuse([name]), "args": [test]}


def default_profile(capabilities: Collection[str]) -> dict[str, Any]:
    denied = [calls for needs, calls in _UNLESS_GRANTED.items() if not set(needs) & set(capabilities)]
    rules = [
        _refuse(" ".join([_ALWAYS, *denied]).split()),
        *(_refuse_if("socket", 0, _INT, family) for family in (_AF_ALG, _AF_VSOCK)),
        # The task may hold the caller's terminal, and must not type into it.
        *(_refuse_if("ioctl", 1, _INT, request) for request in (_TIOCSTI, _TIOCLINUX)),
    ]
    if "CAP_SYS_ADMIN" not in capabilities:
        # A filter cannot read clone3's flags. On ENOSYS, libc falls back to clone, whose flags it can.
        rules += [_refuse_if("clone", 0, _CLONE_NEWUSER, _CLONE_NEWUSER), _refuse(["clone3"], errno.ENOSYS)]
    return {
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": _ARCHITECTURES.get(os.uname().machine, []),
        "syscalls": rules,
    }
