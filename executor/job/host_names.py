"""Checks the names and addresses that a job puts in its task's /etc/hosts and /etc/resolv.conf."""

import re
from collections.abc import Iterable
from ipaddress import ip_address

HOST_GATEWAY = "host-gateway"


def _check_name(name: str, key: str, longest: int = 253) -> None:
    if not re.fullmatch(rf"[\w.-]{{1,{longest}}}", name, re.ASCII):
        raise ValueError(
            f"{name[:80]!r} in `{key}` is not a name of up to {longest} letters, digits, . and -"
        )


def _address(text: str, key: str) -> str:
    try:
        return str(ip_address(text.strip("[]").partition("%")[0]))
    except ValueError:
        raise ValueError(f"{text[:80]!r} in `{key}` is not an IP address") from None


def split_host(entry: str) -> tuple[str, str]:
    """Reads an entry of `extra_hosts`, which is NAME:ADDRESS or NAME=ADDRESS."""
    name, _, address = entry.partition("=" if "=" in entry else ":")
    _check_name(name, "extra_hosts")
    return name, address if address == HOST_GATEWAY else _address(address, "extra_hosts")


def check(
    hostname: str | None,
    hosts: Iterable[str],
    dns: Iterable[str],
    search: Iterable[str],
    options: Iterable[str],
) -> None:
    if hostname is not None:
        _check_name(hostname, "hostname", 64)
    for entry in hosts:
        split_host(entry)
    for server in dns:
        if not re.fullmatch(r"[\w.:%]+", server) or not _address(server, "dns"):
            raise ValueError(f"{server[:80]!r} in `dns` is not an IP address")
    for domain in search:
        _check_name(domain, "dns_search")
    for option in options:
        _check_name(option.replace(":", "", 1), "dns_options")
