"""Volumes and tmpfs mounts as jobs and configs write them."""

import re

from isolators.base.units import Size
from isolators.edits import Mount, plain_path


def _container_path(path: str, whole: object) -> str:
    normal = plain_path(path)
    if not path.startswith("/") or normal == "/":
        raise ValueError(f"{whole!r} needs an absolute path in the task, other than /")
    return normal


class Volume:
    """A path of the host's to mount in the container, written `HOST:PATH` or `HOST:PATH:ro`."""

    def __init__(self, host_path: str, container_path: str, read_only: bool) -> None:
        self.host_path = host_path
        self.container_path = container_path
        self.read_only = read_only

    @classmethod
    def parse(cls, value: object) -> "Volume":
        host, *rest = value.split(":") if isinstance(value, str) else [""]
        if not host or not rest or [mode.lower() for mode in rest[1:]] not in ([], ["ro"], ["rw"]):
            raise ValueError(f"{value!r} is not a volume; write HOST:PATH or HOST:PATH:ro")
        return cls(host, _container_path(rest[0], value), rest[-1].lower() == "ro")

    def at(self, host_path: str) -> "Volume":
        return Volume(host_path, self.container_path, self.read_only)

    def mount(self) -> Mount:
        return Mount(self.container_path, self.host_path, self.read_only)

    def __str__(self) -> str:
        return f"{self.host_path}:{self.container_path}{':ro' if self.read_only else ''}"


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
            elif not re.fullmatch(r"rw|(no)?exec|nosuid|nodev|mode=[0-7]{3,4}|[ug]id=[0-9]{1,9}", option):
                raise ValueError(
                    f"{option!r} is not a tmpfs option; they are size=, mode=, uid=, gid= and exec"
                )
            options.append(option)
        return cls(_container_path(path, value), tuple(options))

    @property
    def size(self) -> int | None:
        """The last one that is given counts, and zero is no limit."""
        sizes = [int(option.removeprefix("size=")) for option in self.options if option.startswith("size=")]
        return sizes[-1] if sizes else None

    def mount(self) -> Mount:
        noexec = () if "exec" in self.options else ("noexec",)
        mode = () if any(option.startswith("mode=") for option in self.options) else ("mode=1777",)
        return Mount(self.path, options=("nosuid", "nodev", *noexec, *mode, *self.options))

    def __str__(self) -> str:
        return f"{self.path}:{','.join(self.options)}".rstrip(":")
