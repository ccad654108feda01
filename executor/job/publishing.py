"""A job's `publish`: which ports of the host lead to which of the task's. No I/O."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from isolators.errors import EXIT_USAGE, Invalid

MAX_PUBLISHED = 1024
EXPOSED = "exposed"
"""The entry that stands for each port that the image exposes."""

_RANGE = r"[0-9]{1,5}(?:-[0-9]{1,5})?"
_BYTE = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOSTS_SIDE = rf"(?:({_BYTE}(?:\.{_BYTE}){{3}})?:)?({_RANGE}|[A-Za-z][\w-]{{0,62}})?"
_ENTRY = rf"(?:{_HOSTS_SIDE}:)?({_RANGE})(?:/(?i:(tcp|udp)))?"


class Published(NamedTuple):
    """One port of the task's, and the port of the host's that leads to it."""

    address: str
    """The host's address to listen on. It is empty for all of the host's addresses."""
    outer: int | str | None
    """The host's port: a number, one of the job's `ports` by name, or None for any that is free."""
    inner: int
    protocol: str

    def __str__(self) -> str:
        return f"{self.address}:{self.outer or ''}:{self.inner}/{self.protocol}".lstrip(":")


def _numbers(text: str, whole: str) -> range:
    first, _, last = text.partition("-")
    if not 0 < int(first) <= int(last or first) < 65536:
        raise ValueError(f"{whole!r} has a port outside 1 to 65535, or a range that runs backwards")
    return range(int(first), int(last or first) + 1)


def _ports_of(text: str) -> Iterator[Published]:
    short = text.strip()
    if "target=" in short:
        fields = dict(field.partition("=")[::2] for field in short.split(","))
        short = f"{fields.get('published', '')}:{fields.get('target')}/{fields.get('protocol', 'tcp')}"
    if "[" in short:
        raise ValueError(f"{text[:80]!r} is on IPv6, and a task's own network has only IPv4; use the host's")
    if not (match := re.fullmatch(_ENTRY, short)):
        raise ValueError(
            f"{text[:80]!r} is not a port to publish; write [[ADDRESS:]HOST_PORT:]PORT[/tcp|/udp]"
        )
    address, given, inner = (
        "" if match[1] in (None, "0.0.0.0") else match[1],
        match[2],
        _numbers(match[3], text),
    )
    outer: Sequence[int | str | None] = [None] * len(inner)
    if given and given != "0":
        outer = _numbers(given, text) if given[0].isdigit() else [given]
    if len(outer) != len(inner):
        raise ValueError(
            f"{text!r} needs as many host ports as task ports, since gpuexec does not choose from a range; "
            f"to get any free host port, write only {match[3]}"
        )
    for pair in zip(outer, inner, strict=True):
        yield Published(address, *pair, (match[4] or "tcp").lower())


def parse(entries: Iterable[str]) -> list[Published]:
    """Returns each port that the entries publish. EXPOSED is skipped, as only the image knows those ports."""
    found: dict[Published, None] = {}
    for port in (port for text in entries if text != EXPOSED for port in _ports_of(text)):
        found[port] = None
        if len(found) > MAX_PUBLISHED:
            raise ValueError(f"a job can publish {MAX_PUBLISHED} ports at most; use the host's network")
    return list(found)


def check_distinct(ports: Iterable[Published]) -> None:
    """Refuses ports of which two need the same port of the host's."""
    earlier: dict[tuple[int | str, str], list[Published]] = {}
    for port in ports:
        if port.outer is None:
            continue
        alike = earlier.setdefault((port.outer, port.protocol), [])
        for other in alike:
            if port.address == other.address or not (port.address and other.address):
                problem = f"the host's port {port.outer} is published twice, as {other} and as {port}"
                raise Invalid(problem, "Give each its own host port.", EXIT_USAGE)
        alike.append(port)


def inner_numbers(entries: Iterable[str], ports: Mapping[str, int]) -> dict[str, int]:
    """Returns the number that the task listens on, for each of its named ports."""
    moved = {port.outer: port.inner for port in parse(entries)}
    return {name: moved.get(name, number) for name, number in ports.items()}


def by_name(entries: Iterable[str]) -> list[Published]:
    """Returns the published ports, with a name for each host port, since a cluster chooses the numbers."""
    return [
        port if isinstance(port.outer, str) else port._replace(outer=f"{port.protocol}{port.inner}")
        for port in parse(entries)
    ]


def unkept_by_mesos(entries: Sequence[str]) -> str | None:
    """Returns a warning if the job names a port of the host's, which under Mesos is not the job's to
    choose."""
    fixed = next((port for port in parse(entries) if isinstance(port.outer, int)), None)
    return fixed and f"Mesos chooses the host's port for {fixed.inner}, so it will not be {fixed.outer}"
