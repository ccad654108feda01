"""Decides whether an image's forward-compatible CUDA driver is used in place of the host's."""

import re
from collections.abc import Sequence

import msgspec

from isolators.base import elf, log
from isolators.base.rootfs import Root
from isolators.base.units import version_key
from isolators.gpu.model import BRANDS, Gpu

FOLDER = "/usr/local/cuda/compat"
# NGC's images keep theirs in lib.real, and link lib to it as they start.
_FOLDERS = (FOLDER, f"{FOLDER}/lib.real", f"{FOLDER}/lib")
_NOTE = ".note.cuda.fwd_compatibility"
# On other brands the compat library starts, and then every CUDA call fails with error 804.
_DATA_CENTRE_BRANDS = frozenset({"tesla", "nvidia", "grid", "vapps", "vpc", "vcs", "vws", "cloudgaming"})


class _Note(msgspec.Struct, frozen=True):
    """The ELF note in a compat libcuda. Its keys are lower-cased, as NVIDIA spells them in several ways."""

    driver: list[int]
    device: list[int] | None = None
    cuda_version: str | None = msgspec.field(name="cuda version", default=None)

    def __post_init__(self) -> None:
        version_key(self.cuda_version or "0")


class Compat(msgspec.Struct, frozen=True):
    """The forward-compatible CUDA driver that an image carries, and the hosts that it works on."""

    folder: str
    version: str
    cuda_version: str | None
    drivers: list[int] | None
    """The driver series that the compat driver supports, or None if it does not say."""
    brands: frozenset[str] = _DATA_CENTRE_BRANDS

    def why_not(self, host_version: str, gpus: Sequence[Gpu]) -> str | None:
        """Says why the compat driver is not used on this host and these GPUs, or returns None if it is."""
        mine, host = version_key(self.version), version_key(host_version)
        if mine <= host or (self.drivers is None and mine[0] == host[0]):
            return f"the host's driver {host_version} is as new"
        if self.drivers is not None and host[0] not in self.drivers:
            return f"it does not support driver {host_version}"
        if others := [gpu for gpu in gpus if gpu.brand not in self.brands]:
            return f"{others[0]} is of the brand {others[0].brand}, which it does not support"
        return None


def _compat_in(rootfs: Root, folder: str) -> Compat | None:
    pattern = re.compile(r"libcuda\.so\.([1-9][0-9]{2,8}(?:\.[0-9]{1,9}){1,2})")
    matches = [match for match in map(pattern.fullmatch, rootfs.names(folder)) if match]
    if len(matches) != 1 or not rootfs.is_file(f"{folder}/libcuda.so.1"):
        return None
    try:
        with rootfs.open(f"{folder}/{matches[0][0]}") as fd:
            body = elf.read_note(fd, _NOTE)
        if body is None:
            return Compat(folder, matches[0][1], None, None)
        note = msgspec.json.decode(body.lower(), type=_Note)
    except (OSError, ValueError, RecursionError) as error:
        log.warning("the image's compat driver is passed over, because it cannot be read: %s", error)
        return None
    # NVIDIA does not document `device`; its numbers are those of NVML's brands, less the consumer ones.
    listed = frozenset(BRANDS[number] for number in note.device or () if 0 <= number < len(BRANDS))
    return Compat(folder, matches[0][1], note.cuda_version, note.driver, _DATA_CENTRE_BRANDS | listed)


def find_compat(rootfs: Root) -> Compat | None:
    return next(filter(None, (_compat_in(rootfs, folder) for folder in _FOLDERS)), None)
