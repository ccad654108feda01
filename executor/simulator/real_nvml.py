"""NVIDIA's own libnvidia-ml and nvidia-smi, from a folder where their packages are unpacked."""

import re
from pathlib import Path
from typing import NamedTuple

from isolators.errors import EXIT_USAGE, Invalid

_REMEDY = "Unpack Debian's libnvidia-ml1 and nvidia-smi packages into it, with `dpkg -x`."


class RealNvml(NamedTuple):
    """NVIDIA's own libnvidia-ml and nvidia-smi, for a simulated host to use in place of the stand-ins.

    Both are held in memory, because the simulation may cover the folder that they came from."""

    version: str
    library: bytes
    smi: bytes

    @classmethod
    def find(cls, folder: str) -> "RealNvml":
        libraries = [path for path in Path(folder).rglob("libnvidia-ml.so.*.*") if not path.is_symlink()]
        programs = [path for path in Path(folder).rglob("nvidia-smi") if _is_elf(path)]
        if len(libraries) != 1 or not programs:
            raise Invalid(
                f"{folder} must hold one libnvidia-ml.so.VERSION and nvidia-smi", _REMEDY, EXIT_USAGE
            )
        version = libraries[0].name.removeprefix("libnvidia-ml.so.")
        return cls(version, libraries[0].read_bytes(), programs[0].read_bytes())

    def write_includes(self, folder: Path) -> None:
        """Writes the two files that real_nvml.c includes: the library, and the list of its functions."""
        (folder / "real-library").write_bytes(self.library)
        names = sorted(set(re.findall(rb"(?<=\0)nvml[A-Z]\w+(?=\0)", self.library)))
        (folder / "exports.h").write_bytes(b"".join(b"EXPORT(%b)\n" % name for name in names))


def _is_elf(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and path.read_bytes().startswith(b"\x7fELF")
