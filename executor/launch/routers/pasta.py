"""The router pasta, which is the faster, but cannot serve every task.

pasta closes every descriptor but the standard three, so each of those has a job. Its input is the task's
network namespace, its output is the lifeline, and its errors are a pipe, to which it also writes its pid.
"""

import errno
import fcntl
import ipaddress
import os
import select
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import groupby
from typing import ClassVar

from executor.launch.routers.contract import START_SECONDS, Wiring
from executor.launch.routers.process import starting
from executor.launch.routers.subnet import USE_THE_HOSTS
from isolators.base import linux, programs, storage
from isolators.base.child import wait_readable
from isolators.edits import Forward
from isolators.errors import Failure, brief

_FLAGS = (
    *("--foreground", "--quiet", "--pid=/proc/self/fd/2", "--netns=/proc/self/fd/0", "--no-netns-quit"),
    # pasta copies what it is not told from one of the host's interfaces, and every host has `lo`.
    *("--config-net", "--ipv4-only", "--interface=lo", "--ns-ifname=eth0", "--netmask=24", "--no-dhcp"),
    # Without these, the task would reach the host's loopback at the gateway and at its own loopback.
    *("--no-map-gw", "--tcp-ns=none", "--udp-ns=none"),
    # Root would otherwise become nobody, who cannot enter the task's network.
    "--runas=0:0",
)
# pasta would join a connection from the host's loopback straight to the task's socket. That is faster, but
# now and then loses the answer to a client that has closed its half. Older versions even join it to the
# task's loopback, to which a published port must not lead.
_NO_SPLICE = "--no-splice"
# pasta drops what overflows its own buffers, and TCP then stalls or is reset. So the task's buffers, whose
# least, first and greatest sizes these are, must stay smaller.
_BUFFERS = {"tcp_wmem": b"4096 16384 524288", "tcp_rmem": b"4096 131072 6291456"}
_CAP_NET_BIND_SERVICE = 10
_FIRST_OPEN_PORT = 1024


def _publishes_a_low_port(wiring: Wiring) -> bool:
    return any(forward.outer < _FIRST_OPEN_PORT for forward in wiring.forwards)


def _passes_on_low_ports() -> bool:
    """Whether this process's programs get the right to low ports even after it is taken from their bounding
    set."""
    inheritable = storage.read_text("/proc/self/status").partition("CapInh:")[2].split()[0]
    return bool(int(inheritable, 16) >> _CAP_NET_BIND_SERVICE & 1)


def _hosts_resolver() -> str:
    """Returns the host's first name server that has an IPv4 address, or else the one that glibc would ask."""
    for words in map(str.split, storage.read_text("/etc/resolv.conf").splitlines()):
        if words[:1] == ["nameserver"]:
            with suppress(ValueError, IndexError):
                return str(ipaddress.IPv4Address(words[1]))
    return "127.0.0.1"


def _port_ranges(forwards: Iterable[Forward]) -> Iterator[str]:
    """Yields the forwards as pasta spells them, with neighbours joined, since it may take only 255 rules."""
    ordered = enumerate(sorted(forwards, key=lambda forward: (forward.address, forward.outer)))
    for _, group in groupby(ordered, lambda at: (at[1].address, at[1].outer - at[0], at[1].inner - at[0])):
        run = [forward for _, forward in group]
        first, last = run[0], run[-1]
        yield f"{first.address}/{first.outer}-{last.outer}:{first.inner}-{last.inner}"


def _arguments(wiring: Wiring, init: int) -> list[str]:
    subnet = wiring.subnet
    words = [*_FLAGS, _NO_SPLICE, f"--address={subnet.address}", f"--gateway={subnet.gateway}"]
    words += [f"--dns-forward={subnet.resolver}", f"--dns-host={_hosts_resolver()}"]
    for protocol in ("tcp", "udp"):
        ports = list(_port_ranges(forward for forward in wiring.forwards if forward.protocol == protocol))
        # With no such flag, pasta would publish every port that the task listens on.
        words += (f"--{protocol}-ports={port}" for port in ports or ["none"])
    if not os.path.samefile(users := f"/proc/{init}/ns/user", "/proc/self/ns/user"):
        words.append(f"--userns={users}")
    return words


def _limit_buffers(network: int) -> None:
    """Sets the sizes of TCP's buffers in the task's network. A child does that, since without root nothing
    can return from there to the host's network."""
    if (child := os.fork()) == 0:
        code = errno.EIO
        try:
            linux.setns(network)
            for name, sizes in _BUFFERS.items():
                os.write(os.open(f"/proc/sys/net/ipv4/{name}", os.O_WRONLY), sizes)
            code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise Failure(f"cannot size the task's TCP buffers for pasta: {os.strerror(code)}", USE_THE_HOSTS)


def _die_with(lifeline: int) -> None:
    """Has the kernel kill this process when the lifeline closes. That lasts through an exec, for as long as
    the descriptor stays open, and needs nothing of the program."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    # No signal comes for a lifeline that has closed already.
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    if poller.poll(0):
        os._exit(1)


def _await_pid(pid: int, errors: int) -> None:
    """Waits until pasta writes its pid, which it does once its ports are open."""
    said = b""
    while b"\n%d\n" % pid not in b"\n" + said:
        if not (wait_readable(errors, START_SECONDS) and (more := os.read(errors, 4096))):
            last_line = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise Failure(f"pasta did not start: {brief(last_line) or 'it said nothing'}", USE_THE_HOSTS)
        said += more


class Pasta:
    """Runs pasta, which cannot watch the lifeline, and so is killed by the kernel when that closes.

    pasta sends a task's datagram from the port that the task has chosen. So it is denied the right to low
    ports, unless a trusted task publishes such a port."""

    name: ClassVar[str] = "pasta"
    package: ClassVar[str] = "passt"

    def __init__(self, program: str) -> None:
        self._program = program

    def objection(self, wiring: Wiring) -> str | None:
        # An older kernel signals whenever any reader of the lifeline closes it, as the launcher does.
        if not linux.kernel_at_least(5, 6):
            return "needs Linux 5.6"
        if len({(forward.outer, forward.protocol) for forward in wiring.forwards}) < len(wiring.forwards):
            return "cannot publish one port on two addresses"
        if not wiring.is_trusted and (_publishes_a_low_port(wiring) or _passes_on_low_ports()):
            return "would let this job send from root's ports"
        if programs.run([self._program, _NO_SPLICE, "--version"], START_SECONDS).status != 0:
            return f"is too old to have {_NO_SPLICE}, or does not run"
        return None

    def start(self, wiring: Wiring, init: int, scratch: str, lifeline: int) -> int:
        def prepare() -> None:
            _die_with(own_lifeline)
            if not _publishes_a_low_port(wiring):
                linux.drop_from_bounding_set(_CAP_NET_BIND_SERVICE)

        with ExitStack() as held:
            network = held.enter_context(open(f"/proc/{init}/ns/net", "rb")).fileno()
            # The lifeline is opened anew, because the container shares the launcher's descriptor.
            own_lifeline = os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)
            held.callback(os.close, own_lifeline)
            errors, written = os.pipe()
            held.callback(os.close, errors)
            writer = held.enter_context(open(written, "wb"))
            _limit_buffers(network)
            argv = [self._program, *_arguments(wiring, init)]
            with starting(argv, (network, own_lifeline, written), prepare=prepare) as pid:
                writer.close()
                _await_pid(pid, errors)
        return pid
