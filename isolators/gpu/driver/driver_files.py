"""Finds one version's driver files under a root, wherever the distribution has put them."""

import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from isolators.base import elf, ldcache
from isolators.base.rootfs import Root
from isolators.base.storage import read_text
from isolators.gpu import capabilities
from isolators.gpu.capabilities import COMPUTE, GRAPHICS

ESSENTIAL = ("libcuda.so", "libnvidia-ml.so")
VULKAN_ICD = "/etc/vulkan/icd.d/nvidia_icd.json"
XORG_MODULES = "/usr/lib/xorg/modules"

_GKE = "/home/kubernetes/bin/nvidia"
_BINARIES = {
    ("utility",): "nvidia-smi nvidia-debugdump nvidia-persistenced nv-fabricmanager nvidia-imex "
    "nvidia-imex-ctl",
    ("compute",): "nvidia-cuda-mps-control nvidia-cuda-mps-server",
    GRAPHICS: "nvidia-xconfig",
}
_EGL_PLATFORMS = "09_nvidia_wayland2 10_nvidia_wayland 15_nvidia_gbm 20_nvidia_xcb 20_nvidia_xlib"
# The driver's data files, at the paths where an image's loaders look, with the capabilities that bring each.
_DATA = {
    "/etc/OpenCL/vendors/nvidia.icd": COMPUTE,
    VULKAN_ICD: GRAPHICS,
    "/etc/vulkan/icd.d/nvidia_layers.json": GRAPHICS,
    "/etc/vulkan/implicit_layer.d/nvidia_layers.json": GRAPHICS,
    "/usr/share/glvnd/egl_vendor.d/10_nvidia.json": GRAPHICS,
    "/usr/share/nvidia/nvoptix.bin": GRAPHICS,
    "/usr/share/X11/xorg.conf.d/10-nvidia.conf": ("display",),
    "/usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf": ("display",),
    **{f"/usr/share/egl/egl_external_platform.d/{name}.json": GRAPHICS for name in _EGL_PLATFORMS.split()},
}
_DATA_FOLDERS = (
    "/etc",
    "/usr/share",
    "/usr/local/share",
    _GKE,
    "/run/opengl-driver/share",
    "/run/opengl-driver/etc",
)
# Where the data files are in a volume that someone else has made, or that an outer gpuexec has mounted.
_VOLUME_DATA_FOLDERS = ("/share", "/etc", "", "/data/etc", "/data/usr/share")
# These ship with the driver but are numbered apart from it.
_UNVERSIONED = r"libnvidia-((api|nvvm70)\.so\.[0-9.]+|egl-[a-z0-9]+\.so\.[0-9]+\.[0-9.]+)"
# This is NVVM's name up to driver 495. Later drivers give it their own version, and then this is a leftover.
_OLD_NVVM = "libnvidia-nvvm.so.4.0.0"
# Old drivers gave the vendor-neutral loaders their own version. The image's copies must be the ones used.
_NEUTRAL = r"lib(GL|EGL|GLX|GLdispatch|OpenGL|OpenCL|GLESv1_CM|GLESv2|glx|nvidia-wfb)\.so"
_EXTRA_LINKS = {"libGLX_nvidia": "libGLX_indirect.so.0", "libnvidia-allocator": "gbm/nvidia-drm_gbm.so"}


class DriverFile(Struct, frozen=True):
    """One file of the driver: where the host has it, where it goes, and which capabilities need it."""

    kind: Literal["library", "binary", "data"]
    source: str
    path: str
    """The file's place in a volume. Data files sit under data/, at the path that a task sees them at."""
    capabilities: tuple[str, ...]
    links: tuple[str, ...] = ()

    def wanted_by(self, requested: Collection[str]) -> bool:
        if self.path.startswith("lib/") and "compat32" not in requested:
            return False
        return not self.capabilities or any(name in requested for name in self.capabilities)


def has_essentials(files: Iterable[DriverFile], version: str) -> bool:
    return {f"lib64/{name}.{version}" for name in ESSENTIAL} <= {file.path for file in files}


class Scanner:
    """Searches one root for the files of one driver version.

    `consulted` ends up holding every path whose change could change the answer.
    """

    def __init__(self, root: Root, machine: str | None = None) -> None:
        self._root = root
        self._machine = machine or os.uname().machine
        self._listings: dict[str, list[str]] = {}
        self.consulted = {ldcache.PATH}

    def driver(self, version: str) -> list[DriverFile]:
        libraries = self.libraries(version, self.library_folders())
        if not has_essentials(libraries, version):
            # Whatever else is here belongs to another version.
            return []
        homes = [os.path.dirname(file.source) for file in libraries if file.path.startswith("lib64/libcuda.")]
        release = os.uname().release
        custom = read_text("/sys/module/firmware_class/parameters/path").split()
        usual = (f"/lib/firmware{below}" for below in (f"/updates/{release}", "/updates", f"/{release}", ""))
        return [
            *libraries,
            *self.binaries(self.binary_folders(homes[0])),
            *self._configs(_DATA_FOLDERS),
            *self._xorg_modules(version, homes[0]),
            *self._firmware(version, [*custom, *usual, f"{_GKE}/firmware"]),
        ]

    def data_in_volume(self, version: str) -> list[DriverFile]:
        firmware = self._firmware(version, ["/firmware", "/lib/firmware", "/data/lib/firmware"])
        return [*self._configs(_VOLUME_DATA_FOLDERS), *firmware]

    def versions(self, folders: Iterable[str] | None = None) -> list[str]:
        """Returns every driver version whose libcuda or libnvidia-ml is under the root."""
        pattern = re.compile(r"lib(?:cuda|nvidia-ml)\.so\.([0-9]{3,}(?:\.[0-9]+){1,2})")
        names = (name for folder in folders or self.library_folders() for name in self._names(folder))
        return sorted({match[1] for match in map(pattern.fullmatch, names) if match})

    def library_folders(self) -> list[str]:
        multiarch = f"/usr/lib/{self._machine}-linux-gnu", "/usr/lib/i386-linux-gnu"
        folders = [
            f"{base}{below}"
            for base in (*multiarch, "/usr/lib64", "/usr/lib", "/usr/lib32", "/lib64", "/usr/local/lib")
            for below in ("", "/nvidia/current", "/nvidia", "/vdpau", "/tls")
        ]
        folders += [
            f"{base}/{name}"
            for base in ("/usr/lib", "/usr/lib32")
            for name in self._names(base)
            if name.startswith("nvidia-")
        ]
        folders += [f"{_GKE}/lib64", "/run/opengl-driver/lib", "/run/opengl-driver-32/lib"]
        return folders + self._folders_in_cache()

    def binary_folders(self, library_folder: str = "/usr/lib") -> list[str]:
        # The folders beside the libraries come first, because they are sure to be of the same version.
        beside = f"{library_folder}/bin", f"/usr/lib/nvidia/{os.path.basename(library_folder)}"
        prefix = f"{os.path.dirname(library_folder)}/bin"
        usual = "/usr/bin", "/usr/sbin", "/usr/local/bin", "/bin", "/sbin", "/opt/bin"
        return [*beside, prefix, *usual, f"{_GKE}/bin", "/run/current-system/sw/bin"]

    def libraries(self, version: str, folders: Iterable[str]) -> list[DriverFile]:
        found: dict[str, DriverFile] = {}
        suffix = f".so.{version}"
        for folder in dict.fromkeys(folders):
            for name in sorted(
                name for name in self._names(folder) if "libnvidia-" in name or suffix in name
            ):
                is_versioned = name.endswith(suffix) and not re.match(_NEUTRAL, name)
                if is_versioned or re.fullmatch(_UNVERSIONED, name) or name == _OLD_NVVM:
                    library = self._library(f"{folder}/{name}")
                    if library:
                        found.setdefault(library.path, library)
        if f"lib64/libnvidia-nvvm{suffix}" in found:
            return [library for path, library in found.items() if not path.endswith(_OLD_NVVM)]
        return list(found.values())

    def binaries(self, folders: Collection[str]) -> Iterator[DriverFile]:
        for wanted_by, names in _BINARIES.items():
            for name in names.split():
                if source := self._first_file(f"{folder}/{name}" for folder in folders):
                    yield DriverFile("binary", source, f"bin/{name}", wanted_by)

    def _library(self, path: str) -> DriverFile | None:
        if (source := self._first_file([path])) is None:
            return None
        try:
            with self._root.open(path) as fd:
                header = elf.read_elf(fd)
        except elf.ElfError:
            return None
        if (header.bits, header.machine) == (64, elf.MACHINES.get(self._machine)):
            folder = "lib64"
        elif (header.bits, header.machine, self._machine) == (32, elf.I386, "x86_64"):
            folder = "lib"
        else:
            return None
        name = os.path.basename(path)
        stem = name.partition(".so")[0]
        soname = header.soname if header.soname and re.fullmatch(r"lib[\w.+-]+", header.soname) else name
        links = {soname, f"{stem}.so", _EXTRA_LINKS.get(stem, name)} - {name}
        paths = tuple(f"{folder}/{link}" for link in sorted(links))
        return DriverFile("library", source, f"{folder}/{name}", capabilities.of_library(name), paths)

    def _configs(self, folders: Collection[str]) -> Iterator[DriverFile]:
        for target, wanted_by in _DATA.items():
            relative = target.removeprefix("/etc").removeprefix("/usr/share")
            names = relative, relative.replace(".json", f".{self._machine}.json")
            likely = (folder for folder in folders if relative.split("/")[1] in self._names(folder or "/"))
            if source := self._first_file(folder + name for folder in likely for name in names):
                yield DriverFile("data", source, f"data{target}", wanted_by)

    def _xorg_modules(self, version: str, library_folder: str) -> Iterator[DriverFile]:
        for kind, name, installed in (
            ("drivers", "nvidia_drv.so", "nvidia_drv.so"),
            ("extensions", "libglxserver_nvidia.so", f"libglxserver_nvidia.so.{version}"),
        ):
            modules = (f"{base}/xorg/modules/{kind}" for base in (library_folder, "/usr/lib", "/usr/lib64"))
            folders = f"{library_folder}/nvidia/xorg", "/usr/lib/nvidia/current", "/usr/lib/nvidia", *modules
            if source := self._first_file(f"{folder}/{installed}" for folder in folders):
                yield DriverFile("data", source, f"data{XORG_MODULES}/{kind}/{name}", ("display",))

    def _firmware(self, version: str, folders: Iterable[str]) -> Iterator[DriverFile]:
        folders_of_version = [f"{base}/nvidia/{version}" for base in folders]
        for name in sorted({name for folder in folders_of_version for name in self._names(folder)}):
            if re.fullmatch(r"gsp\w*\.bin", name) and (
                source := self._first_file(f"{folder}/{name}" for folder in folders_of_version)
            ):
                yield DriverFile("data", source, f"data/lib/firmware/nvidia/{version}/{name}", ())

    def _folders_in_cache(self) -> list[str]:
        """Returns the driver's folders that ld.so.cache knows of, such as a `.run` installer's own prefix.

        The cache may be absent, stale or damaged."""
        try:
            entries = ldcache.parse(self._root.read(ldcache.PATH) or b"").entries
        except ldcache.CacheError:
            return []
        paths = (os.fsdecode(e.path) for e in entries if e.name.startswith((b"libcuda.", b"libnvidia-")))
        folders = [os.path.dirname(found[0]) for found in map(self._root.find, paths) if found]
        # A compat folder holds a libcuda with a driver's version that is not this host's.
        return [
            f"{folder}{below}" for folder in folders if "/compat" not in folder for below in ("", "/vdpau")
        ]

    def _names(self, folder: str) -> list[str]:
        if folder not in self._listings:
            self.consulted.add(folder)
            self._listings[folder] = self._root.names(folder)
        return self._listings[folder]

    def _first_file(self, paths: Iterable[str]) -> str | None:
        for path in paths:
            self.consulted.add(os.path.dirname(path))
            if (found := self._root.find(path)) and stat.S_ISREG(found[1].st_mode):
                return os.path.join(self._root.path, found[0].lstrip("/"))
        return None
