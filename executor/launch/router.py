"""Connects a task's own network to the host's, through slirp4netns.

That program makes ordinary connections on the task's behalf, so it needs no root, bridge or firewall rule,
and leaves nothing on the host.
"""

import fcntl
import os
import signal
import socket
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from executor.backends.oci.installed import find_router
from isolators.base import linux, log, programs, storage
from isolators.base.child import end_process, wait_readable
from isolators.edits import Forward
from isolators.errors import Failure, brief, describe_os_error, step

# A task cannot reach a real machine whose address is in its own network. RFC 5737 keeps these ranges for
# examples, so no site or cloud gives them out.
_PREFIXES = "198.51.100", "203.0.113", "192.0.2"
_TUN, _TUN_NUMBERS = "/dev/net/tun", (10, 200)
_PATIENCE = 60.0
_FLAGS = "--configure", "--mtu=65520", "--disable-host-loopback", "--enable-sandbox", "--enable-seccomp"
# A scheduler may send these to every process of its job, and the task needs its network through its grace.
_UNHEARD = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_USE_THE_HOSTS = "With --network host, every port of the task's is open under its own number."


class Subnet(NamedTuple):
    """The 256 addresses of a task's own network, which start with `prefix`."""

    prefix: str

    @property
    def address(self) -> str:
        """The address that slirp4netns gives the task."""
        return f"{self.prefix}.100"

    @property
    def resolver(self) -> str:
        """The address at which slirp4netns answers for the host's resolver."""
        return f"{self.prefix}.3"


def free_subnet() -> Subnet:
    """Returns a range in which the host has no address and no route, as it would if it were itself a task."""
    known = storage.read_text("/proc/net/fib_trie")
    for prefix in _PREFIXES:
        if f"|-- {prefix}." not in known:
            return Subnet(prefix)
    ranges = ", ".join(f"{prefix}.0/24" for prefix in _PREFIXES)
    raise Failure(f"this host uses every range that a private network can have: {ranges}", _USE_THE_HOSTS)


def check_host() -> None:
    """Raises unless this host has slirp4netns and a tun device."""
    find_router()
    # Mesos allows the device, but leaves its node out of an executor's own root filesystem.
    with suppress(OSError):
        os.makedirs(os.path.dirname(_TUN), exist_ok=True)
        os.mknod(_TUN, stat.S_IFCHR | 0o600, os.makedev(*_TUN_NUMBERS))
    try:
        os.close(os.open(_TUN, os.O_RDWR))
    except OSError as error:
        raise Failure(
            f"a network of the task's own needs a tun device: {describe_os_error(error)}",
            f"Have the operator run `modprobe tun` and `chmod 666 {_TUN}`. {_USE_THE_HOSTS}",
        ) from error


def _publish(forward: Forward, api: str) -> None:
    where = {"host_addr": forward.address, "host_port": forward.outer, "guest_port": forward.inner}
    call = {"execute": "add_hostfwd", "arguments": {"proto": forward.protocol, **where}}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_PATIENCE)
        connection.connect(api)
        connection.sendall(msgspec.json.encode(call))
        connection.shutdown(socket.SHUT_WR)
        if not connection.recv(4096).startswith(b'{"return"'):
            raise Failure(
                f"cannot publish {forward}", "Another program may just have taken the port; try again."
            )


def _lengthen_queues(router: int) -> None:
    """Lets a burst of new connections wait at the router's ports.

    slirp4netns listens with a queue of one. The kernel drops the rest, which try again a second later."""
    pidfd, folder = os.pidfd_open(router), f"/proc/{router}/fd"
    try:
        for name in os.listdir(folder):
            # The router closes connections meanwhile, and not every descriptor is a socket.
            with suppress(FileNotFoundError):
                if stat.S_ISSOCK(os.stat(f"{folder}/{name}").st_mode):
                    with socket.socket(fileno=linux.descriptor_of(pidfd, int(name))) as each:
                        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                            each.listen(socket.SOMAXCONN)
    except OSError as error:
        log.info("published ports will take new connections a few at a time: %s", describe_os_error(error))
    finally:
        os.close(pidfd)


def start(init: int, subnet: Subnet, forwards: Sequence[Forward], scratch: str, lifeline: int) -> int:
    """Starts the router for the container whose init has that pid, and returns the router's pid.

    The router outlives the launcher, and ends when the supervisor closes its end of `lifeline`."""
    ready, told = os.pipe()
    with (
        step("connect the task's network"),
        storage.short_path(f"{scratch}/router") as api,
        open(os.memfd_create("router", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "rb") as said,
    ):
        passed = told, os.dup(lifeline)
        for fd in passed:
            os.set_inheritable(fd, True)
        argv = [find_router(), *_FLAGS, f"--cidr={subnet.prefix}.0/24"]
        argv += [f"--ready-fd={passed[0]}", f"--exit-fd={passed[1]}"]
        argv += [f"--api-socket={api.replace('/self/', f'/{os.getpid()}/')}", str(init), "eth0"]
        pid = os.posix_spawn(
            argv[0],
            argv,
            {"PATH": programs.SYSTEM_PATH},
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                *((os.POSIX_SPAWN_DUP2, said.fileno(), fd) for fd in (1, 2)),
            ],
            setsid=True,
            setsigmask=_UNHEARD,
        )
        for fd in passed:
            os.close(fd)
        try:
            if not (wait_readable(ready, _PATIENCE) and os.read(ready, 1)):
                words = os.pread(said.fileno(), 4096, 0).decode(errors="replace").strip()
                raise Failure(
                    f"slirp4netns did not start: {brief(words) or 'it said nothing'}", _USE_THE_HOSTS
                )
            for forward in forwards:
                _publish(forward, api)
            _lengthen_queues(pid)
        except (Failure, OSError):
            end_process(pid)
            raise
        os.unlink(api)
        # The task can make the router complain without end, and the router's output file is memory.
        os.ftruncate(said.fileno(), 0)
        fcntl.fcntl(said, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    return pid
