"""Makes the task's dynamic loader find the driver, whatever becomes of LD_LIBRARY_PATH."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

from isolators.base import elf, ldcache, log, storage
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig
from isolators.gpu.driver.locate import MOUNT_POINT, Driver

_CONFIG = "/etc/ld.so.conf"
_MUSL_DEFAULT = b"/lib:/usr/local/lib:/usr/lib"
_MAX_COMPAT_FILES = 200


def library_folders(driver: Driver, compat_folder: str | None) -> list[str]:
    has_32_bit = any(file.path.startswith("lib/") for file in driver.files)
    folders = [compat_folder, f"{MOUNT_POINT}/lib64", f"{MOUNT_POINT}/lib" if has_32_bit else None]
    return [folder for folder in folders if folder]


def compat_libraries(rootfs: Root, folder: str | None) -> list[str]:
    names = sorted(name for name in rootfs.names(folder) if ".so" in name) if folder else []
    return list(filter(rootfs.is_file, (f"{folder}/{name}" for name in names[:_MAX_COMPAT_FILES])))


def _entries(rootfs: Root, driver: Driver, compat_folder: str | None) -> Iterator[ldcache.Entry]:
    native = ldcache.FLAGS[elf.MACHINES[os.uname().machine], 64]
    paths = compat_libraries(rootfs, compat_folder)
    for file in driver.files:
        if file.kind == "library":
            paths += [f"{MOUNT_POINT}/{path}" for path in (*file.links, file.path) if path.count("/") == 1]
    for path in paths:
        flags = ldcache.FLAGS[elf.I386, 32] if path.startswith(f"{MOUNT_POINT}/lib/") else native
        yield ldcache.Entry(os.fsencode(os.path.basename(path)), os.fsencode(path), flags)


def _merged_cache(rootfs: Root, added: Sequence[ldcache.Entry]) -> bytes:
    cache = ldcache.Cache([], [])
    if data := rootfs.read(ldcache.PATH):
        try:
            cache = ldcache.parse(data)
        except ldcache.CacheError as error:
            log.warning("the image's %s is replaced, because it is unreadable: %s", ldcache.PATH, error)
    return ldcache.serialize(ldcache.with_entries(cache, added))


def _cache(container: ContainerConfig, driver: Driver, compat_folder: str | None, state_dir: str) -> bytes:
    added = list(_entries(container.rootfs, driver, compat_folder))
    if container.image_id is None:
        return _merged_cache(container.rootfs, added)
    folder, entries = f"{state_dir}/cache", zlib.crc32(b"\0".join(entry.path for entry in added))
    path = f"{folder}/ld{storage.FORMAT}-{container.image_id}-{driver.version}-{entries:08x}"
    # The checksum at the end tells a whole file from one that a power cut has torn.
    with suppress(OSError), open(path, "rb") as file:
        stored = file.read()
        if stored[-4:] == zlib.crc32(stored[:-4]).to_bytes(4):
            return stored[:-4]
    merged = _merged_cache(container.rootfs, added)
    with suppress(OSError):
        storage.make_folder(folder)
        storage.write_atomically(path, merged + zlib.crc32(merged).to_bytes(4))
    return merged


def _needs_no_cache(host: Root, driver: Driver) -> bool:
    """Says whether a task with no image can keep the host's ld.so.cache.

    A mount on that cache would break ldconfig in the task, so it is made only where it helps."""
    try:
        entries = ldcache.parse(host.read(ldcache.PATH) or b"").entries
    except ldcache.CacheError:
        return True
    found = (host.find(os.fsdecode(entry.path)) for entry in entries if entry.name == b"libcuda.so.1")
    return any(path.endswith(driver.version) for path, _ in filter(None, found))


def _put_first(ours: bytes, theirs: bytes) -> bytes:
    """Puts our lines first in a file, but not twice: an engine keeps a container's files between starts."""
    return ours + theirs.removeprefix(ours)


def loader_files(
    container: ContainerConfig, driver: Driver, compat_folder: str | None, state_dir: str
) -> dict[str, bytes]:
    rootfs, machine = container.rootfs, os.uname().machine
    if not container.has_image and _needs_no_cache(rootfs, driver):
        return {}
    files = {ldcache.PATH: _cache(container, driver, compat_folder, state_dir)}
    if container.has_image:
        ours = "".join(f"{folder}\n" for folder in library_folders(driver, compat_folder)).encode()
        # At the top of the main file, our folders still come first after the task reruns ldconfig.
        files[_CONFIG] = _put_first(ours, rootfs.read(_CONFIG) or b"include /etc/ld.so.conf.d/*.conf\n")
        if rootfs.is_file(f"/lib/ld-musl-{machine}.so.1"):
            path = f"/etc/ld-musl-{machine}.path"
            files[path] = _put_first(ours, rootfs.read(path) or _MUSL_DEFAULT + b"\n")
    return files
