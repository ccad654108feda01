"""What isolators ask for, and the one merge of their answers."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from isolators.errors import Invalid


def plain_path(path: str) -> str:
    """Returns the one spelling of a container's path, so that `/data/` and `//data` compare as `/data`."""
    return os.path.normpath("/" + os.fspath(path).lstrip("/"))


class Mount(Struct, frozen=True):
    """Something to mount in the container."""

    container_path: str
    host_path: str | None = None
    """The host's file or folder to mount. If it is None, the mount is a tmpfs."""
    read_only: bool = False
    options: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        force_setattr(self, "container_path", plain_path(self.container_path))


class Device(Struct, frozen=True):
    """A device: the node in the container, and the cgroup rule that lets it be opened."""

    path: str
    major: int
    minor: int
    kind: Literal["c", "b"] = "c"
    access: str = "rw"
    host_path: str | None = None
    """Where the host has the node, if not at `path`."""
    mode: int = 0o666
    uid: int = 0
    gid: int = 0

    def __post_init__(self) -> None:
        force_setattr(self, "path", plain_path(self.path))


class Forward(Struct, frozen=True):
    """A port of the host that leads to a port in the task's own network."""

    address: str
    outer: int
    inner: int
    protocol: str = "tcp"

    def __str__(self) -> str:
        return f"{self.address}:{self.outer}->{self.inner}/{self.protocol}"


class Rlimit(Struct, frozen=True):
    """A limit on each of the task's processes, as `ulimit` sets."""

    name: str
    soft: int
    hard: int

    def __str__(self) -> str:
        return f"{self.name}={self.soft}:{self.hard}"


class Limits(Struct, frozen=True):
    """How much of the machine the task may use."""

    cpus: float | None = None
    cpu_shares: int | None = None
    memory: int | None = None
    swap: int | None = None
    """The bytes of swap that the task may use on top of `memory`."""
    pids: int | None = None
    cpuset: str | None = None
    memory_nodes: str | None = None
    rlimits: tuple[Rlimit, ...] = ()


class User(Struct, frozen=True):
    """Who the task runs as."""

    uid: int = 0
    gid: int = 0
    groups: tuple[int, ...] = ()
    home: str = "/"
    name: str | None = None
    """What to call the user, if the image has no entry for the uid."""


class Privileges(Struct, frozen=True):
    """What the task may ask of the kernel."""

    capabilities: tuple[str, ...]
    no_new_privileges: bool
    seccomp: Literal["default", "unconfined"]
    masked_paths: tuple[str, ...]
    read_only_paths: tuple[str, ...]
    ambient: tuple[str, ...] = ()
    """The capabilities that a user other than root holds too."""
    writable_sys: bool = False


class Edits(Struct):
    """The changes that an isolator wants in a container: mounts, devices, files, variables and limits."""

    mounts: list[Mount] = []
    devices: list[Device] = []
    files: dict[str, bytes] = {}
    """Files that the task sees in place of the image's, and may change."""
    env: dict[str, str] = {}
    """Variables to set. They win over the image's and the job's."""
    search_paths: dict[str, list[str]] = {}
    """Folders to put at the front of variables such as PATH."""
    limits: Limits | None = None
    privileges: Privileges | None = None
    read_only_root: bool = False
    no_network: bool = False
    """Whether the container has a network namespace of its own, which starts with only a loopback."""
    forwards: tuple[Forward, ...] | None = None
    """The ports that lead into the container's own network. Unless this is None, it also gets a way out."""
    host_ipc: bool = False
    hostname: str | None = None
    links: dict[str, str] = {}
    """Symbolic links to make in an image, by path. Each replaces a file or a link, but never a folder."""

    def mounts_in_place_of(self, links: Iterable[str]) -> list[Mount]:
        """Returns mounts in place of links that cannot be written, for those that lead to a host's file."""
        binds = [mount for mount in self.mounts if mount.host_path]
        sources = (
            (path, f"{mount.host_path}{self.links[path].removeprefix(mount.container_path)}")
            for path in links
            for mount in binds
            if self.links[path].startswith(f"{mount.container_path}/")
        )
        return [Mount(path, source, True, ("nosuid",)) for path, source in sources if os.path.exists(source)]

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """Returns the task's variables: `base` with these edits applied."""
        env = {**base, **self.env}
        for name, folders in self.search_paths.items():
            theirs = env[name].split(":") if env.get(name) else []
            env[name] = ":".join(folders + [folder for folder in theirs if folder not in folders])
        return env


def merge(by_isolator: Mapping[str, Edits], resolved: Callable[[str], str] = plain_path) -> Edits:
    """Joins the isolators' edits. Two may ask for the same thing, but not for different things in one place.

    `resolved` says where a mount point leads, for a caller that knows the image's links."""
    claims: dict[str, tuple[str, Any]] = {}

    def is_new(place: str, isolator: str, value: Any) -> bool:
        if place not in claims:
            claims[place] = isolator, value
            return True
        first, claimed = claims[place]
        if claimed != value:
            who = f"the {first} and {isolator} isolators" if first != isolator else "two entries"
            raise Invalid(f"{who} ask for different things at {place}", "Remove or move one of them.")
        return False

    merged, devices = Edits(), dict[str, Device]()
    for name, edits in by_isolator.items():
        merged.mounts += [m for m in edits.mounts if is_new(resolved(m.container_path), name, m)]
        for device in edits.devices:
            # A node that two ask for is open to every user if either wants it so.
            if not is_new(device.path, name, (device.kind, device.major, device.minor, device.access)):
                device = max(devices[device.path], device, key=lambda each: each.mode & 0o006)
            devices[device.path] = device
        files = ((plain_path(path), data) for path, data in edits.files.items())
        merged.files |= {path: data for path, data in files if is_new(path, name, data)}
        merged.links |= {path: to for path, to in edits.links.items() if is_new(path, name, to)}
        merged.env |= {key: value for key, value in edits.env.items() if is_new(f"${key}", name, value)}
        for key, folders in edits.search_paths.items():
            merged.search_paths[key] = list(dict.fromkeys(merged.search_paths.get(key, []) + folders))
        merged.read_only_root |= edits.read_only_root
        merged.no_network |= edits.no_network
        merged.host_ipc |= edits.host_ipc
        if edits.forwards is not None and is_new("the network", name, edits.forwards):
            merged.forwards = edits.forwards
        if edits.hostname and is_new("the host name", name, edits.hostname):
            merged.hostname = edits.hostname
        if edits.limits and is_new("the limits", name, edits.limits):
            merged.limits = edits.limits
        if edits.privileges and is_new("the privileges", name, edits.privileges):
            merged.privileges = edits.privileges
    merged.devices = list(devices.values())
    merged.mounts.sort(key=lambda mount: mount.container_path.count("/"))
    return merged
