"""Volumes and tmpfs mounts as jobs and configs write them."""

import re

from isolators.base.units import Size
from isolators.edits import Mount, plain_path

_KEPT_OPTIONS = {"volume", "nocopy", "bind"}
# These are accepted and ignored: SELinux's labels, Docker Desktop's caching, and the kinds of propagation
# that leave the host alone.
_WITHOUT_EFFECT = {"z", "cached", "delegated", "consistent", "private", "rprivate", "slave", "rslave"}
_TMPFS_OPTION = (
    r"r[ow]|(no)?exec|nosuid|nodev|noatime|relatime|mode=[0-7]{3,4}|(uid|gid|nr_inodes)=[0-9]{1,9}"
)


def _container_path(path: str, whole: object) -> str:
    normal = plain_path(path)
    if not path.startswith("/") or normal == "/":
        raise ValueError(f"{whole!r} needs an absolute path in the task, other than /")
    return normal


def is_volume_name(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", text) is not None


class Volume:
    """A path of the host's, or a volume that gpuexec keeps, to mount in the container.

    It is written `HOST:PATH[:OPTION,...]`. With the option `volume`, HOST is a volume's name, or is empty for
    one that ends with the task."""

    def __init__(
        self, host_path: str, container_path: str, read_only: bool, options: frozenset[str] = frozenset()
    ) -> None:
        self.host_path = host_path
        self.container_path = container_path
        self.read_only = read_only
        self.options = options
        """Any of `volume`, `nocopy`, and `bind` for a path that must exist already."""
        self.bare_name: str | None = None
        """What was written for `host_path`, if that could as well have been a volume's name."""

    @classmethod
    def parse(cls, value: object) -> "Volume":
        if isinstance(value, Volume):
            return value
        host, *rest = value.split(":") if isinstance(value, str) else [""]
        words = {word.strip().lower() for word in "".join(rest[1:]).split(",") if rest[1:]}
        if len(rest) not in (1, 2) or not (host or "volume" in words) or {"ro", "rw"} <= words:
            raise ValueError(f"{value!r} is not a volume; write HOST:PATH or HOST:PATH:ro")
        return cls.checked(host, rest[0], words, value)

    @classmethod
    def checked(cls, host: str, path: str, words: set[str], whole: object) -> "Volume":
        if words & {"shared", "rshared"}:
            raise ValueError(
                f"{whole!r} is a shared mount, and a task's mounts never reach the host; mount it there first"
            )
        if unknown := words - {"ro", "rw", *_KEPT_OPTIONS, *_WITHOUT_EFFECT}:
            raise ValueError(
                f"{whole!r} is not a volume: {min(unknown)!r} is not an option such as ro or nocopy"
            )
        if "volume" in words and host and not is_volume_name(host):
            raise ValueError(f"{host[:80]!r} cannot name a volume; use letters, digits, _, . and -")
        return cls(host, _container_path(path, whole), "ro" in words, frozenset(words & _KEPT_OPTIONS))

    @property
    def is_managed(self) -> bool:
        """Whether gpuexec keeps the volume's files, so that `host_path` is a name."""
        return "volume" in self.options

    def managed(self) -> "Volume":
        return Volume(self.host_path, self.container_path, self.read_only, self.options | {"volume"})

    def at(self, host_path: str) -> "Volume":
        return Volume(host_path, self.container_path, self.read_only, self.options & {"bind"})

    @property
    def both_spellings(self) -> str:
        """Tells the user how to say which of its two meanings `bare_name` has."""
        path = self.at(f"./{self.bare_name}")
        volume = Volume(self.bare_name or "", self.container_path, self.read_only).managed()
        return f"Write {path} for the path, or {volume} for the volume."

    def mount(self) -> Mount:
        return Mount(self.container_path, self.host_path, self.read_only)

    def __str__(self) -> str:
        words = sorted(self.options)
        if self.read_only:
            words.insert(0, "ro")
        paths = f"{self.host_path}:{self.container_path}"
        return f"{paths}:{','.join(words)}" if words else paths


def split_device(text: str) -> tuple[str, str, str]:
    """Reads `HOST[:PATH][:rwm]` as both paths and the access. A node's own name may have colons."""
    match = re.fullmatch(r"(/dev/.*?)(?::(/.*?))?(?::([rwm]{1,3}))?", text, re.DOTALL)
    if not match or not plain_path(match[2] or "/dev/_").startswith("/dev/") or match[3] == "m":
        raise ValueError("each of `devices` must be a path under /dev, as HOST[:PATH][:r|w|rw]")
    return match[1], match[2] or match[1], "".join(letter for letter in "rw" if letter in (match[3] or "rw"))


class Tmpfs:
    """A folder in memory to mount in the container, written `PATH[:OPTION,...]`."""

    def __init__(self, path: str, options: tuple[str, ...]) -> None:
        self.path, self.options = path, options

    @classmethod
    def parse(cls, value: object) -> "Tmpfs":
        path, _, rest = str(value).partition(":")
        options = []
        for option in filter(None, rest.replace(" ", "").split(",")):
            if option.startswith("size="):
                option = f"size={int(Size.parse(option.removeprefix('size=')))}"
            elif not re.fullmatch(_TMPFS_OPTION, option):
                raise ValueError(
                    f"{option!r} is not a tmpfs option; they are size=, mode=, uid=, gid= and exec"
                )
            options.append(option)
        return cls(_container_path(path, value), tuple(options))

    @property
    def size(self) -> int | None:
        """The size in bytes, if any is given. The last `size=` counts, and zero means no limit."""
        sizes = [int(option.removeprefix("size=")) for option in self.options if option.startswith("size=")]
        return sizes[-1] if sizes else None

    def mount(self) -> Mount:
        noexec = () if "exec" in self.options else ("noexec",)
        mode = () if any(option.startswith("mode=") for option in self.options) else ("mode=1777",)
        own = (option for option in self.options if option != "ro")
        return Mount(self.path, None, "ro" in self.options, ("nosuid", "nodev", *noexec, *mode, *own))

    def __str__(self) -> str:
        return f"{self.path}:{','.join(self.options)}".rstrip(":")
