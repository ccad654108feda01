"""Reads the few facts that are needed to choose and run an ELF file. The file may be hostile."""

import os
import struct
from typing import NamedTuple

MACHINES = {"x86_64": 62, "aarch64": 183}
I386 = 3
LOADERS = {"x86_64": "/lib64/ld-linux-x86-64.so.2", "aarch64": "/lib/ld-linux-aarch64.so.1"}

_PT_LOAD, _PT_DYNAMIC, _PT_INTERP = 1, 2, 3
_DT_STRTAB, _DT_SONAME = 5, 14
_MAX_TABLE = 1 << 20
_MAX_STRING = 4096


class ElfError(ValueError):
    pass


class Elf(NamedTuple):
    """What an ELF file is built for, its library name, and the loader that it needs."""

    bits: int
    machine: int
    soname: str | None
    interpreter: str | None
    interpreter_offset: int


class _Layout(NamedTuple):
    header: str  # machine, phoff, shoff, phentsize, phnum, shentsize, shnum, shstrndx
    segment: str  # type, offset, vaddr, filesz
    section: str  # name, offset, size
    dynamic: str  # tag, value


_LAYOUTS = {
    b"\x7fELF\x01\x01": (32, _Layout("<18xH8xII6xHHHHH", "<III4xI12x", "<I12xII16x", "<II")),
    b"\x7fELF\x02\x01": (64, _Layout("<18xH12xQQ6xHHHHH", "<I4xQQ8xQ16x", "<I20xQQ24x", "<QQ")),
}


class _Reader:
    """Reads an ELF file's tables, and checks that each lies inside the file."""

    def __init__(self, fd: int) -> None:
        self._fd, self._size = fd, os.fstat(fd).st_size
        if (kind := _LAYOUTS.get(os.pread(fd, 6, 0))) is None:
            raise ElfError("not a little-endian ELF file")
        self.bits, self.layout = kind
        [header] = self.table(self.layout.header, 0, 1)
        self.machine, self._phoff, self._shoff, _, self._phnum, shentsize, self._shnum, self.names = header
        # The section table comes last, so this notices a copy that was cut short.
        self.check(self._shoff, shentsize * self._shnum)

    def check(self, offset: int, length: int) -> None:
        if offset + length > self._size:
            raise ElfError("the ELF file is cut short")

    def data(self, offset: int, length: int) -> bytes:
        self.check(offset, length)
        if length > _MAX_TABLE:
            raise ElfError("an ELF table is too large")
        if len(data := os.pread(self._fd, length, offset)) != length:
            raise ElfError("the ELF file is cut short")
        return data

    def table(self, layout: str, offset: int, count: int) -> list[tuple[int, ...]]:
        return list(struct.iter_unpack(layout, self.data(offset, count * struct.calcsize(layout))))

    def string(self, offset: int) -> str:
        self.check(offset, 1)
        return os.pread(self._fd, _MAX_STRING, offset).partition(b"\0")[0].decode(errors="replace")

    def segments(self) -> list[tuple[int, ...]]:
        return self.table(self.layout.segment, self._phoff, self._phnum)

    def sections(self) -> list[tuple[int, ...]]:
        return self.table(self.layout.section, self._shoff, self._shnum)


def read_elf(fd: int) -> Elf:
    reader = _Reader(fd)
    segments = reader.segments()
    first = {kind: (offset, size) for kind, offset, _, size in reversed(segments)}
    tags: dict[int, int] = {}
    if _PT_DYNAMIC in first:
        offset, size = first[_PT_DYNAMIC]
        for tag, value in reader.table(reader.layout.dynamic, offset, size // (reader.bits // 4)):
            if tag == 0:
                break
            tags[tag] = value
    name_at = None
    for kind, offset, address, size in segments:
        if kind == _PT_LOAD:
            reader.check(offset, size)
            if _DT_SONAME in tags and address <= tags.get(_DT_STRTAB, -1) < address + size:
                name_at = tags[_DT_STRTAB] - address + offset + tags[_DT_SONAME]
    interpreter_at = first.get(_PT_INTERP, (0, 0))[0]
    return Elf(
        reader.bits,
        reader.machine,
        None if name_at is None else reader.string(name_at),
        reader.string(interpreter_at) if interpreter_at else None,
        interpreter_at,
    )


def read_note(fd: int, section_name: str) -> bytes | None:
    """Returns the body of the first note in the named section."""
    reader = _Reader(fd)
    sections = reader.sections()
    if reader.names >= len(sections):
        return None
    names = reader.data(*sections[reader.names][1:])
    wanted = section_name.encode() + b"\0"
    for name, offset, _ in sections:
        if names.startswith(wanted, name):
            [(owner_size, body_size)] = reader.table("<II4x", offset, 1)
            return reader.data(offset + 12 + (owner_size + 3) // 4 * 4, body_size).rstrip(b"\0")
    return None
