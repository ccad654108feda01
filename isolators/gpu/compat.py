"""Decides whether an image's forward-compatible CUDA driver is used in place of the host's."""

import re
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from isolators import elf
from isolators.gpu.model import Gpu
from isolators.rootfs import Root
from isolators.units import version_key

FOLDER = "/usr/local/cuda/compat"
_NOTE = ".note.cuda.fwd_compatibility"
# On other brands the compat library starts, and then every CUDA call fails with error 804.
_DATA_CENTRE_BRANDS = {"tesla", "nvidia", "grid", "vapps", "vpc", "vcs", "vws", "cloudgaming"}


class _Note(msgspec.Struct, frozen=True):
    drivers: list[int] = msgspec.field(name="Driver")
    cuda_version: str | None = msgspec.field(name="CUDA Version", default=None)

    def __post_init__(self) -> None:
        version_key(self.cuda_version or "0")


class Compat(msgspec.Struct, frozen=True):
    version: str
    cuda_version: str | None
    drivers: list[int] | None
    """The driver series that it supports, where it says."""

    def why_not(self, host_version: str, gpus: Sequence[Gpu]) -> str | None:
        mine, host = version_key(self.version), version_key(host_version)
        if mine <= host or (self.drivers is None and mine[0] == host[0]):
            return f"the host's driver {host_version} is as new"
        if self.drivers is not None and host[0] not in self.drivers:
            return f"it does not support driver {host_version}"
        if others := [gpu for gpu in gpus if gpu.brand not in _DATA_CENTRE_BRANDS]:
            return f"{others[0]} is of the brand {others[0].brand}, not a data-centre GPU"
        return None


def find_compat(rootfs: Root) -> Compat | None:
    pattern = re.compile(r"libcuda\.so\.([1-9][0-9]{2,8}(?:\.[0-9]{1,9}){1,2})")
    matches = [match for match in map(pattern.fullmatch, rootfs.names(FOLDER)) if match]
    if len(matches) != 1 or not rootfs.is_file(f"{FOLDER}/libcuda.so.1"):
        return None
    # A library that cannot be read is not one to prefer to the host's.
    with suppress(OSError, elf.ElfError, msgspec.DecodeError), rootfs.open(f"{FOLDER}/{matches[0][0]}") as fd:
        if (body := elf.read_note(fd, _NOTE)) is None:
            return Compat(matches[0][1], None, None)
        note = msgspec.json.decode(body, type=_Note)
        return Compat(matches[0][1], note.cuda_version, note.drivers)
    return None
