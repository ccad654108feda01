"""NVIDIA's own libraries and programs, from a folder where their packages are unpacked."""

import re
import struct
from pathlib import Path
from typing import NamedTuple

from isolators.errors import EXIT_USAGE, Invalid

_REMEDY = "Unpack Debian's libnvidia-ml1 and nvidia-smi packages into it, with `dpkg -x`."
_PROGRAMS = ("nvidia-smi", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")
_CUDA_SERIES = "550"
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_SHT_DYNSYM, _STT_FUNC = 11, 2


class RealDriver(NamedTuple):
    """NVIDIA's own NVML and nvidia-smi, and perhaps its libcuda and MPS, to use in place of the stand-ins.

    All are held in memory, because the simulation may cover the folder that they came from."""

    version: str
    libraries: dict[str, bytes]
    """Maps the stem of each library's name, such as libcuda, to its content."""
    programs: dict[str, bytes]

    @classmethod
    def find(cls, folder: str) -> "RealDriver":
        nvml = _elf_files(folder, "libnvidia-ml.so.*.*")
        programs = {path.name: path for name in _PROGRAMS for path in _elf_files(folder, name)}
        if len(nvml) != 1 or "nvidia-smi" not in programs:
            raise Invalid(
                f"{folder} must hold one libnvidia-ml.so.VERSION and nvidia-smi", _REMEDY, EXIT_USAGE
            )
        version = nvml[0].name.removeprefix("libnvidia-ml.so.")
        libraries = {"libnvidia-ml": nvml[0].read_bytes()}
        for cuda in _elf_files(folder, "libcuda.so.*.*"):
            if cuda.name != f"libcuda.so.{version}" or version.partition(".")[0] != _CUDA_SERIES:
                raise Invalid(
                    f"{folder} holds {cuda.name} and NVML {version}",
                    f"A real libcuda must be of the {_CUDA_SERIES} series, and of NVML's version.",
                    EXIT_USAGE,
                )
            libraries["libcuda"] = cuda.read_bytes()
        return cls(version, libraries, {name: path.read_bytes() for name, path in programs.items()})

    def write_includes(self, stem: str, folder: Path) -> None:
        """Writes the two files that real_library.c includes: the library, and the list of its functions."""
        (folder / "real-library").write_bytes(self.libraries[stem])
        names = [name for name in _functions(self.libraries[stem]) if re.fullmatch(r"(nvml|cu)\w+", name)]
        (folder / "exports.h").write_text("".join(f"EXPORT({name})\n" for name in names))


def _elf_files(folder: str, pattern: str) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return [p for p in Path(folder).rglob(pattern) if p.is_file() and not p.is_symlink() and is_elf(p)]


def _functions(library: bytes) -> list[str]:
    """Returns the names of the functions that a 64-bit library exports."""
    [start], [count] = struct.unpack_from("<Q", library, 0x28), struct.unpack_from("<H", library, 0x3C)
    sections = list(_SECTION.iter_unpack(library[start : start + count * _SECTION.size]))
    offset, size, strings_index = next(section[4:7] for section in sections if section[1] == _SHT_DYNSYM)
    strings = sections[strings_index][4]
    return [
        library[strings + name : library.index(0, strings + name)].decode()
        for name, kind, _, section, _, _ in _SYMBOL.iter_unpack(library[offset : offset + size])
        if section and kind & 15 == _STT_FUNC
    ]
