"""Shows the driver wherever programs, loaders and build tools look for it, besides /usr/local/nvidia.

None of these places is ours, so each gives way to whatever the user has mounted there, and to an image
that has no room for it.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.edits import Edits, Mount
from isolators.gpu.driver import loader
from isolators.gpu.driver.driver_files import VULKAN_ICD, XORG_MODULES
from isolators.gpu.driver.locate import MOUNT_POINT, Driver
from isolators.gpu.model import Gpu

SHARED_VULKAN_ICD = "/usr/share/vulkan/icd.d/nvidia_icd.json"
_VULKAN_VARIABLES = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES")
_NIX = "/run/opengl-driver"
_PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
_SAFE = ("nosuid", "nodev")
_NEVER_IN = ("/proc", "/sys", "/dev")


class FreePaths:
    """Says which paths of one container are free for the driver, given what other isolators put there."""

    def __init__(self, rootfs: Root, others: Edits) -> None:
        self._rootfs = rootfs
        self._folder = cache(self._usable_folder)
        self._closed = *_NEVER_IN, rootfs.resolved(MOUNT_POINT)
        binds = [*others.files, *(mount.container_path for mount in others.mounts if mount.host_path)]
        self._binds = {spelling for path in binds for spelling in self._spellings(path)}
        tmpfs = (mount.container_path for mount in others.mounts if not mount.host_path)
        self._tmpfs = {spelling for path in tmpfs for spelling in self._spellings(path)}
        taken = (path.split("/") for path in (*self._binds, *self._tmpfs))
        self._mount_points = {"/".join(names[:end]) for names in taken for end in range(2, len(names) + 1)}
        """The others' mount points and files, and the folders that lead to them."""

    def _spellings(self, path: str) -> tuple[str, ...]:
        folder, name = os.path.split(path)
        return path, os.path.join(self._rootfs.resolved(folder), name), self._rootfs.resolved(path)

    def _covered(self, folder: str) -> bool:
        return any(is_within(folder, taken) for taken in (*self._binds, *self._tmpfs))

    def _usable_folder(self, folder: str) -> str | None:
        existing = folder
        while self._rootfs.find(existing, follow=False) is None:
            existing = os.path.dirname(existing)
        real = self._rootfs.resolved(folder)
        is_closed = any(is_within(real, closed) for closed in self._closed)
        is_taken = self._covered(folder) or self._covered(real)
        return real if self._rootfs.is_folder(existing) and not is_closed and not is_taken else None

    def is_theirs(self, path: str) -> bool:
        """Says whether another isolator has put a file or a mount at this very path."""
        return not self._binds.isdisjoint(self._spellings(path))

    def is_hidden(self, path: str) -> bool:
        return self._covered(path) or self._covered(self._spellings(path)[1])

    def for_link(self, path: str) -> str | None:
        """Returns the path with its folder's links resolved, or None if no link may be made there."""
        folder, _, name = path.rpartition("/")
        if (real := self._folder(folder or "/")) is None:
            return None
        place = f"{real.rstrip('/')}/{name}"
        return None if place in self._mount_points else place

    def for_file(self, path: str) -> str | None:
        found = self._rootfs.find(place, follow=False) if (place := self.for_link(path)) else None
        return None if found and stat.S_ISDIR(found[1].st_mode) else place

    def for_mount(self, path: str) -> bool:
        """Says whether a mount may go at a path. It may go in another's tmpfs, but not in their volume."""
        spellings = self._spellings(path)
        return not any(is_within(spelling, taken) for spelling in spellings for taken in self._binds)


def _library_folders(rootfs: Root) -> tuple[list[str], str]:
    """Returns where the image's distribution keeps its 64-bit libraries, and its 32-bit ones."""
    machine = os.uname().machine
    multiarch = f"/lib/{machine}-linux-gnu"
    if rootfs.is_folder(multiarch) or rootfs.is_folder(f"/usr{multiarch}"):
        # Debian's /usr/lib64 holds only the loader.
        if rootfs.is_folder("/usr/lib64") and not rootfs.is_file("/etc/debian_version"):
            return [f"/usr{multiarch}", "/usr/lib64"], "/usr/lib/i386-linux-gnu"
        return [f"/usr{multiarch}"], "/usr/lib/i386-linux-gnu"
    if rootfs.is_file(f"/lib/ld-musl-{machine}.so.1") or rootfs.resolved("/usr/lib64") == "/usr/lib":
        return ["/usr/lib"], "/usr/lib32"
    return ["/usr/lib64"], "/usr/lib"


def _links(rootfs: Root, driver: Driver, compat_folder: str | None) -> Iterator[tuple[str, str]]:
    """Yields each link's path and target. Of two links at one path, the later wins."""
    native, of_32_bits = _library_folders(rootfs)
    homes = {"lib64": native, "lib": [of_32_bits], "bin": ["/usr/bin"]}
    for file in driver.files:
        for path in (file.path, *file.links) if file.kind != "data" else ():
            top, _, name = path.partition("/")
            for home in homes[top]:
                yield f"{home}/{name}", f"{MOUNT_POINT}/{path}"
                if name.startswith("libvdpau_"):
                    yield f"{home}/vdpau/{name}", f"{MOUNT_POINT}/{path}"
    for path in loader.compat_libraries(rootfs, compat_folder):
        yield from ((f"{home}/{os.path.basename(path)}", path) for home in native)
    # Programs that Nix built look here, and never in ld.so.cache. Their compat driver would be Nix's too.
    yield f"{_NIX}/lib", f"{MOUNT_POINT}/lib64"


def _with_bare_library_names(config: bytes) -> bytes:
    """Strips the folder from each library in a config, since some distributions give a path of the host's."""
    return re.sub(rb'(?m)(^|")/[^"\n]*/(lib[^/"\n]+)', rb"\1\2", config)


def _homes_of(target: str, rootfs: Root) -> list[str]:
    if target == VULKAN_ICD:
        return [target, SHARED_VULKAN_ICD]
    if target.startswith("/etc/OpenCL/") and rootfs.is_folder("/nix"):
        return [target, f"{_NIX}{target}"]
    if target.startswith(XORG_MODULES) and rootfs.is_folder("/usr/lib64/xorg"):
        return [target.replace("/usr/lib/", "/usr/lib64/")]
    return [target]


def _profile(gpus: Sequence[Gpu]) -> bytes:
    """Returns an application profile that limits EGL and Vulkan to these GPUs.

    Without it they list every GPU of the host, and fail on those that they cannot open."""
    mask = sum({1 << gpu.minor for gpu in gpus if gpu.minor is not None})
    return (
        f'{{"profiles": [{{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", {mask:#x}]}}],\n'
        ' "rules": [{"pattern": [], "profile": "_container_"}]}\n'
    ).encode()


def _vulkan_variable(free: FreePaths, driver: Driver, env: Mapping[str, str]) -> dict[str, str]:
    """Points Vulkan's loader at one ICD file, since it lists each GPU once for every file that it finds."""
    if env.keys() & _VULKAN_VARIABLES or all(file.path != f"data{VULKAN_ICD}" for file in driver.files):
        return {}
    paths = VULKAN_ICD, SHARED_VULKAN_ICD
    if theirs := [path for path in paths if free.is_theirs(path)]:
        return {_VULKAN_VARIABLES[0]: theirs[0]}
    return {_VULKAN_VARIABLES[0]: VULKAN_ICD} if all(map(free.for_file, paths)) else {}


def edits_in(
    rootfs: Root,
    free: FreePaths,
    driver: Driver,
    compat_folder: str | None,
    drawing_gpus: Sequence[Gpu],
    env: Mapping[str, str],
) -> Edits:
    """Returns the driver's links, files and mounts for an image. `drawing_gpus` may be used for graphics."""
    links, mounts = dict(_links(rootfs, driver, compat_folder)), []
    files = {_PROFILE: _profile(drawing_gpus)} if drawing_gpus else {}
    for file in (file for file in driver.files if file.kind == "data"):
        homes = _homes_of(file.path.removeprefix("data"), rootfs)
        if file.path.endswith((".json", ".icd", ".conf")):
            with open(file.source, "rb") as config:
                text = config.read()
            files |= dict.fromkeys(
                homes, text if file.path.endswith(".conf") else _with_bare_library_names(text)
            )
        elif driver.own_volume:
            links |= dict.fromkeys(homes, f"{MOUNT_POINT}/{file.path}")
        else:
            mounts += [Mount(home, file.source, True, _SAFE) for home in homes]
    mounts = [mount for mount in mounts if free.for_file(mount.container_path)]
    # A tmpfs on /run, as every read-only container of Podman's has, would hide the link.
    if free.is_hidden(nix := f"{_NIX}/lib") and free.for_mount(nix) and rootfs.is_folder("/nix"):
        mounts.append(Mount(nix, f"{driver.path}/lib64", True, _SAFE))
    return Edits(
        mounts=mounts,
        files={place: text for path, text in files.items() if (place := free.for_file(path))},
        links={place: target for path, target in links.items() if (place := free.for_link(path))},
        env=_vulkan_variable(free, driver, env),
    )
