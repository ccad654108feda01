"""The system calls that Python 3.11 does not wrap."""

import ctypes
import os
import signal
from collections.abc import Iterable

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_REMOUNT = 32
MS_BIND = 4096
MS_REC = 16384
MS_PRIVATE = 1 << 18
MS_SLAVE = 1 << 19

_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_CAPBSET_DROP = 24
_PR_SET_CHILD_SUBREAPER = 36
_SYNC_FILE_RANGE_WRITE = 2
_IN_MODIFY = 0x2
_IN_MOVED_TO = 0x80
_IN_DELETE = 0x200
# Calls added since Linux 5.1 have one number on every architecture.
_SYS_FSOPEN, _SYS_FSCONFIG, _SYS_FSMOUNT, _SYS_MOUNT_SETATTR = 430, 431, 432, 442
_MOUNT_ATTRIBUTES = {"ro": 1, "nosuid": 2, "nodev": 4, "noexec": 8}
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_FS_CLOEXEC = 1
_SYS_MOVE_MOUNT, _MOVE_MOUNT_SET_GROUP = 429, 0x100
_SYS_PIDFD_GETFD = 438
_SYS_BPF = {"x86_64": 321, "aarch64": 280, "ppc64le": 361}
_BPF_PROG_QUERY = 16
_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
_FSCONFIG_SET_FLAG, _FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 0, 1, 6

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, subject: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), subject)
    return result


def _syscall(subject: str, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    return _checked(_libc.syscall(*words), subject)


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags), "unshare")


def setns(fd: int) -> None:
    _checked(_libc.setns(fd, 0), "setns")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags)
    _checked(_libc.mount(*words, os.fsencode(options)), f"mount on {target}")


def bind(source: str, target: str) -> None:
    mount(source, target, flags=MS_BIND | MS_REC)


def restrict_mount(target: str, options: Iterable[str], *, recursive: bool = False) -> None:
    """Adds any of ro, nosuid, nodev and noexec to a mount. It needs Linux 5.12."""
    attributes = bytes((ctypes.c_uint64 * 4)(sum(_MOUNT_ATTRIBUTES[name] for name in set(options))))
    flags = _AT_RECURSIVE if recursive else 0
    _syscall(target, _SYS_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(target), flags, attributes, len(attributes))


def make_writable(target: str) -> None:
    """Undoes `restrict_mount`'s ro, for this mount alone."""
    attributes = bytes((ctypes.c_uint64 * 4)(0, _MOUNT_ATTRIBUTES["ro"]))
    _syscall(target, _SYS_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(target), 0, attributes, len(attributes))


def copy_propagation(source: str, target: str) -> None:
    """Has a private mount follow whatever its original does. It needs Linux 5.15, and starts no automount."""
    paths = _AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target)
    _syscall(target, _SYS_MOVE_MOUNT, *paths, _MOVE_MOUNT_SET_GROUP)


def detach(target: str) -> None:
    _checked(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount {target}")


def enter_private_mounts() -> None:
    """Enters a new mount namespace, so later mounts stay in this process and its children, and end there."""
    unshare(CLONE_NEWNS)
    mount("", "/", flags=MS_REC | MS_SLAVE)


def mount_detached(kind: str, flags: list[str]) -> int:
    """Returns a descriptor on a filesystem that appears in no mount table."""
    context = _syscall(kind, _SYS_FSOPEN, kind.encode(), _FS_CLOEXEC)
    try:
        for flag in flags:
            key, _, value = flag.encode().partition(b"=")
            action = _FSCONFIG_SET_STRING if value else _FSCONFIG_SET_FLAG
            _syscall(flag, _SYS_FSCONFIG, context, action, key, value or None, 0)
        _syscall(kind, _SYS_FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0)
        return _syscall(kind, _SYS_FSMOUNT, context, _FS_CLOEXEC, 0)
    finally:
        os.close(context)


def open_by_handle(mounted: str, kind: int, handle: bytes) -> int:
    """Opens a folder of the filesystem that `mounted` is in, even one that this mount does not show."""
    header = bytes((ctypes.c_uint32 * 2)(len(handle), kind))
    fd = os.open(mounted, os.O_RDONLY)
    try:
        return _checked(_libc.open_by_handle_at(fd, header + handle, os.O_DIRECTORY | os.O_CLOEXEC), mounted)
    finally:
        os.close(fd)


def programs_attached(cgroup: str, hook: int) -> int:
    """How many eBPF programs are at this `bpf_attach_type` of a v2 cgroup, not counting its parents'."""
    fd = os.open(cgroup, os.O_RDONLY)
    try:
        query = (ctypes.c_uint32 * 32)(fd, hook)
        _syscall(cgroup, _SYS_BPF.get(os.uname().machine, -1), _BPF_PROG_QUERY, ctypes.addressof(query), 32)
        return int(query[6])
    finally:
        os.close(fd)


def suspend_as_tracer(pid: int) -> None:
    """Stops a process until the caller ends. Only SIGKILL acts on it, and the caller must reap it."""
    for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT):
        _checked(_libc.ptrace(request, pid, None, None), "ptrace")


def descriptor_of(pidfd: int, fd: int) -> int:
    """Returns a copy of another process's descriptor. It needs Linux 5.6, and the right to trace it."""
    return _syscall("pidfd_getfd", _SYS_PIDFD_GETFD, pidfd, fd, 0)


def refusal_of(number: int) -> int:
    """Returns the errno that a system call gives for invalid arguments, which shows if it is available."""
    _libc.syscall(*map(ctypes.c_long, (number, *[-1] * 5)))
    return ctypes.get_errno()


def _prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def drop_from_bounding_set(capability: int) -> None:
    """Keeps a capability from the programs that this process starts, unless it is inheritable."""
    _prctl(_PR_CAPBSET_DROP, capability)


def name_process(name: str) -> None:
    """Sets the name that `ps` and `pgrep` show for this process. The kernel keeps 15 bytes of it."""
    _checked(_libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0), "prctl")


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def sync_filesystem(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        _checked(_libc.syncfs(fd), path)
    finally:
        os.close(fd)


def start_writeback(fd: int, offset: int, length: int) -> None:
    """Starts writing that part of a file to disk, without waiting for it. It is only a hint."""
    _libc.sync_file_range(fd, ctypes.c_int64(offset), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)


def watch_folder(*paths: str, writes: bool = False) -> int:
    """Returns a descriptor that turns readable when a file is renamed into, or deleted from, a folder."""
    fd = _checked(_libc.inotify_init1(os.O_CLOEXEC), "inotify")
    events = _IN_MOVED_TO | _IN_DELETE
    if writes:
        events |= _IN_MODIFY
    for path in paths:
        _checked(_libc.inotify_add_watch(fd, os.fsencode(path), events), path)
    return fd


def kernel_at_least(major: int, minor: int) -> bool:
    first, second = os.uname().release.replace("-", ".").split(".")[:2]
    return (int(first), int(second)) >= (major, minor)


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
