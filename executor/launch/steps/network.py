"""Describes what a task's network needs beyond the host's: published ports, a host name, and resolver
files."""

import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from executor.images.model import Image
from executor.job import host_names, publishing
from executor.job.publishing import MAX_PUBLISHED, Published
from executor.job.request import TaskRequest
from executor.job.templates import port_number
from executor.launch.routers import choice
from executor.launch.routers.contract import Wiring
from executor.launch.routers.subnet import free_subnet
from executor.launch.steps import Launch
from isolators.base import log, programs
from isolators.base.storage import read_text
from isolators.contract import ContainerConfig
from isolators.edits import Edits, Forward
from isolators.errors import Failure, Invalid
from isolators.filesystem import Network

UNDONE_BY = ()
"""The ports that this step reserves go with the launcher. The `connect` step opens them."""

_EVERY_ADDRESS = "0.0.0.0"
_SIOCGIFADDR = 0x8915
_BIND_REMEDIES = {
    errno.EACCES: "Without root, choose a host port from 1024 up.",
    errno.EADDRNOTAVAIL: "Give one of this host's addresses.",
}


def _exposed(image: Image | None) -> Iterator[Published]:
    """Yields the ports that the image declares with EXPOSE."""
    declared = image.config.exposed_ports if image else None
    if not (isinstance(declared, dict) and declared):
        log.warning("the image exposes no port to publish")
        return
    for entry in sorted(declared)[:MAX_PUBLISHED]:
        with suppress(ValueError):
            # The image may name its own port, and nothing of the host's.
            yield from (port._replace(address="", outer=None) for port in publishing.parse([entry]))


def _reserve(port: Published, number: int, held: ExitStack) -> int:
    """Binds a port of the host's until `held` closes, and returns its number. The number 0 finds a free
    port."""
    is_tcp, address = port.protocol == "tcp", port.address or _EVERY_ADDRESS
    probe = held.enter_context(socket.socket(type=socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM))
    try:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_tcp)
        probe.bind((address, number))
        if is_tcp:
            probe.listen()
    except OSError as error:
        remedy = _BIND_REMEDIES.get(error.errno or 0, "Choose another; `ss -lnp` shows who has it.")
        raise Failure(
            f"cannot publish {address}:{number}/{port.protocol}: {error.strerror}", remedy
        ) from error
    return int(probe.getsockname()[1])


def _host_address() -> str:
    """Returns the host's address on its default route. A task with its own network cannot reach the host's
    loopback."""
    routes = (line.split() for line in read_text("/proc/net/route").splitlines()[1:])
    for name in (route[0] for route in routes if route[1] == route[7] == "00000000"):
        with suppress(OSError), socket.socket() as any_socket:
            answer = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("40s", name.encode()))
            return socket.inet_ntoa(answer[20:24])
    raise Failure(
        f"this host has no default route to take {host_names.HOST_GATEWAY} from", "Give its address."
    )


class NetworkIsolator:
    """Gives a task a network of its own, or names of its own on the host's."""

    name = "network"

    def __init__(self, request: TaskRequest, network: Network, image: Image | None) -> None:
        """Reserves the task's ports, and refuses a network that this host cannot give. Both happen before
        the task waits for a GPU or takes one."""
        self._request, self._job, self._image = request, request.job, image
        self._is_private, self._reserved = network == "private", ExitStack()
        self._published: tuple[Forward, ...] | None = None
        if network == "none" and self._job.publish:
            raise Invalid(
                "this host gives tasks no network", "The operator decides that with filesystem.network."
            )
        if self._is_private:
            if image and publishing.EXPOSED in self._job.publish:
                image.require_whole_config("publish the image's ports")
            is_trusted = request.submitter is None and request.confinement is None
            self._published = self._forwards()
            self.wiring = Wiring(free_subnet(), self._published, is_trusted)
            self.routers, _ = choice.choose(self.wiring)

    def release_ports(self) -> None:
        """Lets go of the reserved ports, for the router to take."""
        self._reserved.close()

    def _wanted(self) -> list[Published]:
        asked = publishing.parse(self._job.publish)
        if publishing.EXPOSED in self._job.publish:
            own = {(port.inner, port.protocol) for port in asked}
            asked += (port for port in _exposed(self._image) if (port.inner, port.protocol) not in own)
        return [
            port._replace(outer=port_number(port.outer, self._request.ports))
            if isinstance(port.outer, str)
            else port
            for port in asked
        ]

    def _among_the_offered(self, wanted: list[Published]) -> Iterator[Published]:
        """Gives each port a host number from the task's Mesos `ports` resource."""
        offered = self._request.offered_ports or ()
        taken = {*self._request.ports.values(), *(port.outer for port in wanted)}
        spare = (number for number in offered if number not in taken)
        for port in wanted:
            if (number := port.outer or next(spare, None)) not in offered:
                raise Invalid(
                    f"the task's `ports` resource has no port {port.outer or 'left'} for `publish` {port}",
                    "Give the task a port for each, and leave the host's number out or name one of `ports`.",
                )
            yield port._replace(outer=number)

    def _forwards(self) -> tuple[Forward, ...]:
        request, wanted = self._request, self._wanted()
        if request.offered_ports is not None:
            wanted = list(self._among_the_offered(wanted))
        # The task's other ports keep their numbers. Mesos does not say for which protocol.
        own = request.ports.values() if request.offered_ports is None else request.offered_ports
        kept = sorted(set(own) - {port.outer for port in wanted})
        wanted += (Published("", number, number, protocol) for number in kept for protocol in ("tcp", "udp"))
        if len(wanted) > MAX_PUBLISHED:
            raise Invalid(f"a task's own network takes {MAX_PUBLISHED} ports at most", "Use the host's.")
        publishing.check_distinct(wanted)
        programs.allow_more_files(len(wanted))
        # Fixed numbers go first, so that none of them is picked as a free one.
        return tuple(
            Forward(
                p.address or _EVERY_ADDRESS,
                _reserve(p, int(p.outer or 0), self._reserved),
                p.inner,
                p.protocol,
            )
            for p in sorted(wanted, key=lambda port: port.outer is None)
        )

    def _hosts(self, hostname: str) -> Iterator[str]:
        """Yields the lines of the task's /etc/hosts."""
        for name, address in map(host_names.split_host, self._job.extra_hosts):
            if address == host_names.HOST_GATEWAY:
                address = _host_address() if self._is_private else "127.0.0.1"
            yield f"{address}\t{name}"
        is_moved = self._is_private or self._job.hostname
        for line in read_text("/etc/hosts").splitlines() or ["127.0.0.1\tlocalhost"]:
            words = line.partition("#")[0].split()
            kept = [word for word in words if word == "localhost" or not (is_moved and word == hostname)]
            if len(kept) > 1:
                yield "\t".join(kept)
        if is_moved:
            yield f"{self.wiring.subnet.address if self._is_private else '127.0.1.1'}\t{hostname}"

    def _resolver(self) -> Iterator[str]:
        """Yields the lines of the task's /etc/resolv.conf: the host's, with the job's settings in their
        place."""
        job = self._job
        servers = job.dns or ([self.wiring.subnet.resolver] if self._is_private else [])
        own = {"nameserver": [[server] for server in servers]}
        if job.dns_search:
            own["search"] = [[domain for domain in job.dns_search if domain != "."]]
        if job.dns_options:
            own["options"] = [list(job.dns_options)]
        for words in map(str.split, read_text("/etc/resolv.conf").splitlines()):
            if words and not own.get("search" if words[0] == "domain" else words[0]):
                yield " ".join(words)
        yield from (" ".join([key, *values]) for key, lines in own.items() for values in lines if values)

    def prepare(self, container: ContainerConfig) -> Edits:
        hostname = self._job.hostname or os.uname().nodename
        texts = {
            "/etc/hosts": self._hosts(hostname),
            "/etc/resolv.conf": self._resolver(),
            "/etc/hostname": iter([hostname]),
        }
        taken = {volume.container_path for volume in container.volumes}
        return Edits(
            files={
                path: "".join(f"{line}\n" for line in lines).encode()
                for path, lines in texts.items()
                if path not in taken and (container.has_image or os.path.exists(path))
            },
            hostname=self._job.hostname,
            no_network=self._is_private,
            forwards=self._published,
        )


def run(launch: Launch) -> None:
    network = launch.job.network_under(launch.config.filesystem.network)
    launch.network = NetworkIsolator(launch.request, network, launch.image)
