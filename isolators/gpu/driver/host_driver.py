"""The host's driver files, scanned again only when a folder that they could be in has changed."""

import os
import stat
import time
import zlib
from contextlib import suppress

from isolators.base import storage
from isolators.base.host_view import HOST_ROOT
from isolators.base.rootfs import Root
from isolators.errors import Failure
from isolators.gpu.driver.driver_files import DriverFile, Scanner
from isolators.gpu.settings import GpuSettings

# NVIDIA's GPU operator mounts its driver container here.
_DRIVER_CONTAINER = "/run/nvidia/driver"
# A folder can change twice within one tick of the filesystem's clock.
_SETTLE_NS = 50_000_000
# Raise this whenever the scanner learns of more files, so that an earlier scan is not taken for whole.
_SCANNER = 2


class _Scan(storage.Record):
    stamps: dict[str, tuple[int, int] | None]
    files: list[DriverFile]


def driver_roots(settings: GpuSettings) -> list[str]:
    """Returns where to search for the driver: the configured root or `/`, and any driver container in it."""
    top = settings.driver_root or "/"
    # HOST_ROOT is the host's own `/`, so on the host it names nothing else.
    if top == HOST_ROOT and not os.path.isdir(top):
        top = "/"
    if not os.path.isdir(top):
        raise Failure(
            f"gpu.driver_root is {top}, which is not a folder",
            "Correct the config, or start the driver's container first.",
        )
    with Root(top) as root:
        found = root.find(_DRIVER_CONTAINER)
    if found and found[0] != "/" and stat.S_ISDIR(found[1].st_mode):
        return [top, os.path.join(top, found[0].lstrip("/"))]
    return [top]


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


def _scan(root_path: str, version: str, cache_folder: str) -> list[DriverFile]:
    cache = f"{cache_folder}/scan{_SCANNER}-{version}-{zlib.crc32(os.fsencode(root_path)):08x}.json"
    with suppress(PermissionError):
        scan = storage.read_record(cache, _Scan)
        if scan and all(_stamp(path) == stamp for path, stamp in scan.stamps.items()):
            return scan.files
    started = time.time_ns()
    with Root(root_path) as root:
        scanner = Scanner(root)
        files = scanner.driver(version)
        # Under another root an absolute link means something else to stat, so its target is stamped too.
        inside = scanner.consulted | {found[0] for found in map(root.find, scanner.consulted) if found}
    paths = {os.path.join(root_path, path.lstrip("/")) for path in inside} | {file.source for file in files}
    stamps = {path: _stamp(path) for path in sorted(paths)}
    if files and all(stamp is None or stamp[1] < started - _SETTLE_NS for stamp in stamps.values()):
        with suppress(OSError):
            storage.make_folder(cache_folder)
            storage.write_record(cache, _Scan(stamps=stamps, files=files))
    return files


def host_files(settings: GpuSettings, version: str, state_dir: str) -> list[DriverFile]:
    """Returns the host's driver files, or an empty list if they are out of reach or of another version."""
    scans = (_scan(root, version, f"{state_dir}/cache") for root in driver_roots(settings))
    return next(filter(None, scans), [])


def installed_versions(settings: GpuSettings) -> list[str]:
    versions = set()
    for path in driver_roots(settings):
        with Root(path) as root:
            versions.update(Scanner(root).versions())
    return sorted(versions)
