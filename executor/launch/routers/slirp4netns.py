"""The router slirp4netns, which is the slower, but can serve every task."""

import ctypes
import fcntl
import os
import socket
import struct
from typing import ClassVar

import msgspec

from executor.launch.routers.contract import START_SECONDS, TUN_DEVICE, Wiring
from executor.launch.routers.process import descriptors, starting
from executor.launch.routers.subnet import USE_THE_HOSTS
from isolators.base import log, storage
from isolators.base.child import wait_readable
from isolators.edits import Forward
from isolators.errors import Failure, brief, describe_os_error

_FLAGS = "--configure", "--mtu=65520", "--disable-host-loopback", "--enable-sandbox", "--enable-seccomp"
_TUNATTACHFILTER = 0x801054D5 if os.uname().machine == "ppc64le" else 0x401054D5
_LOAD_HALF, _LOAD_BYTE, _SKIP_IF_EQUAL, _KEEP = 0x28, 0x30, 0x15, 0x06
# This classic BPF drops an IPv4 frame whose destination starts with 127 or 0. Each row has an operation, the
# rows to skip if it holds and if it does not, and an operand.
_NOT_TO_THE_LOOPBACK = (
    (_LOAD_HALF, 0, 0, 12),
    (_SKIP_IF_EQUAL, 0, 3, 0x0800),
    (_LOAD_BYTE, 0, 0, 30),
    (_SKIP_IF_EQUAL, 2, 0, 127),
    (_SKIP_IF_EQUAL, 1, 0, 0),
    (_KEEP, 0, 0, 0xFFFFFFFF),
    (_KEEP, 0, 0, 0),
)


def _close_the_loopback(router: int) -> None:
    """Keeps from the router every frame that is addressed to the loopback, as pasta does itself.

    --disable-host-loopback closes only the gateway's address, and a task with raw sockets can name any."""
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in _NOT_TO_THE_LOOPBACK))
    try:
        for fd in descriptors(router, lambda found: found.st_rdev == TUN_DEVICE):
            with open(fd, "rb", buffering=0) as tap:
                fcntl.ioctl(
                    tap,
                    _TUNATTACHFILTER,
                    struct.pack("HP", len(_NOT_TO_THE_LOOPBACK), ctypes.addressof(program)),
                )
    except OSError as error:
        log.info("a task with raw sockets can reach the host's loopback: %s", describe_os_error(error))


def _publish(forward: Forward, api: str) -> None:
    where = {"host_addr": forward.address, "host_port": forward.outer, "guest_port": forward.inner}
    call = {"execute": "add_hostfwd", "arguments": {"proto": forward.protocol, **where}}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(START_SECONDS)
        connection.connect(api)
        connection.sendall(msgspec.json.encode(call))
        connection.shutdown(socket.SHUT_WR)
        if not connection.recv(4096).startswith(b'{"return"'):
            raise Failure(
                f"cannot publish {forward}", "Another program may just have taken the port; try again."
            )


class Slirp4netns:
    """Runs slirp4netns, which watches the lifeline itself, and lets the kernel choose every source port."""

    name: ClassVar[str] = "slirp4netns"
    package: ClassVar[str] = "slirp4netns"

    def __init__(self, program: str) -> None:
        self._program = program

    def objection(self, wiring: Wiring) -> str | None:
        return None

    def start(self, wiring: Wiring, init: int, scratch: str, lifeline: int) -> int:
        ready, told = os.pipe()
        with (
            storage.short_path(f"{scratch}/router") as api,
            open(os.memfd_create("router", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "rb") as said,
        ):
            argv = [self._program, *_FLAGS, f"--cidr={wiring.subnet.prefix}.0/24"]
            argv += [f"--ready-fd={told}", f"--exit-fd={lifeline}"]
            argv += [f"--api-socket={api.replace('/self/', f'/{os.getpid()}/')}", str(init), "eth0"]
            with starting(argv, (None, said.fileno(), said.fileno()), (told, lifeline)) as pid:
                os.close(told)
                if not (wait_readable(ready, START_SECONDS) and os.read(ready, 1)):
                    words = os.pread(said.fileno(), 4096, 0).decode(errors="replace").strip()
                    raise Failure(
                        f"slirp4netns did not start: {brief(words) or 'it said nothing'}", USE_THE_HOSTS
                    )
                _close_the_loopback(pid)
                for forward in wiring.forwards:
                    _publish(forward, api)
                os.unlink(api)
                # The task can make the router complain without end, and the router's output file is memory.
                os.ftruncate(said.fileno(), 0)
                fcntl.fcntl(said, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        return pid
