"""The addresses of a task's own network, which are the same under every router."""

from typing import NamedTuple

from isolators.base import storage
from isolators.errors import Failure

USE_THE_HOSTS = "With --network host, every port of the task's is open under its own number."
"""The remedy for a host that cannot give a task a network of its own."""

# A task cannot reach a real machine whose address is in its own network. RFC 5737 keeps these ranges for
# examples, so no site or cloud gives them out.
_PREFIXES = "198.51.100", "203.0.113", "192.0.2"


class Subnet(NamedTuple):
    """The 256 addresses of a task's own network, which start with `prefix`.

    slirp4netns fixes the last number of each address, and pasta is told to use the same."""

    prefix: str

    @property
    def address(self) -> str:
        """The task's address."""
        return f"{self.prefix}.100"

    @property
    def gateway(self) -> str:
        """The router's address, which leads to no service of the host's."""
        return f"{self.prefix}.2"

    @property
    def resolver(self) -> str:
        """The address at which the router answers for the host's resolver."""
        return f"{self.prefix}.3"


def free_subnet() -> Subnet:
    """Returns a range in which the host has no address and no route, as it would if it were itself a task."""
    known = storage.read_text("/proc/net/fib_trie")
    for prefix in _PREFIXES:
        if f"|-- {prefix}." not in known:
            return Subnet(prefix)
    ranges = ", ".join(f"{prefix}.0/24" for prefix in _PREFIXES)
    raise Failure(f"this host uses every range that a private network can have: {ranges}", USE_THE_HOSTS)
