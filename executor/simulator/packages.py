"""Installs and removes the simulated driver's files, laid out as each distribution does it."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple, get_args

from executor.simulator.compiler import Markers, build_programs
from executor.simulator.kernel import CONTROL, write
from executor.simulator.real_driver import RealDriver
from executor.simulator.scenario import Layout, Scenario
from isolators.base import ldcache, programs

_INSTALLED = CONTROL / "installed.json"
_LOADER_CONFIG = "/etc/ld.so.conf.d/simulated-nvidia.conf"
_REAL_DRIVER = re.compile(rb"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+|\w+_nvidia)\.so")
# Maps each library to the number at the end of its SONAME, or to None where that is the driver's version.
_LIBRARIES = {
    "libnvidia-ml": "1",
    "libcuda": "1",
    "libnvidia-cfg": "1",
    "libnvidia-ptxjitcompiler": "1",
    "libnvidia-nvvm": "4",
    "libnvidia-gpucomp": None,
    "libnvidia-opencl": "1",
    "libnvcuvid": "1",
    "libnvidia-encode": "1",
    "libvdpau_nvidia": "1",
    "libnvidia-glcore": None,
    "libGLX_nvidia": "0",
    "libEGL_nvidia": "0",
}


class _Places(NamedTuple):
    libraries: str
    binaries: str = "/usr/bin"
    root: str = ""
    data: str = "/usr/share"
    libraries_32: str | None = None


def _places(layout: Layout, version: str) -> _Places:
    multiarch, series = f"/usr/lib/{os.uname().machine}-linux-gnu", version.partition(".")[0]
    gke, volume = "/home/kubernetes/bin/nvidia", f"/var/lib/nvidia-docker/volumes/nvidia_driver/{version}"
    return {
        "ubuntu": _Places(multiarch, libraries_32="/usr/lib/i386-linux-gnu"),
        "ubuntu-old": _Places(f"/usr/lib/nvidia-{series}", f"/usr/lib/nvidia-{series}/bin"),
        "debian": _Places(f"{multiarch}/nvidia/current", "/usr/lib/nvidia/current"),
        "rhel": _Places("/usr/lib64", libraries_32="/usr/lib"),
        "arch": _Places("/usr/lib", libraries_32="/usr/lib32"),
        "run": _Places("/usr/local/nvidia-driver/lib", "/usr/local/nvidia-driver/bin"),
        "gke": _Places(f"{gke}/lib64", f"{gke}/bin", data=gke),
        "operator": _Places(multiarch, root="/run/nvidia/driver"),
        "nixos": _Places(
            "/run/opengl-driver/lib", "/run/current-system/sw/bin", data="/run/opengl-driver/share"
        ),
        "nvidia-docker": _Places(f"{volume}/lib64", f"{volume}/bin"),
    }[layout]


def layout_with(folder: str, version: str) -> Layout:
    """Returns the layout that keeps its libraries in this folder, or else that of NVIDIA's installer."""
    places = {layout: _places(layout, version) for layout in get_args(Layout)}
    return next((layout for layout, at in places.items() if at.root + at.libraries == folder), "run")


def _sonames(scenario: Scenario, version: str) -> dict[str, str]:
    """Maps each library's file name to its SONAME."""
    usual = {f"{stem}.so.{version}": f"{stem}.so.{end or version}" for stem, end in _LIBRARIES.items()}
    if scenario.libraries is None or version != scenario.driver:
        return usual
    return scenario.libraries | {
        f"{stem}.so.{version}": f"{stem}.so.1" for stem in ("libnvidia-ml", "libcuda")
    }


def _files(
    scenario: Scenario, version: str, places: _Places, real: RealDriver | None
) -> tuple[dict[str, bytes], dict[str, str]]:
    built, markers = build_programs(scenario, version, real), Markers()
    commands = [name for name in built if name not in _LIBRARIES]
    files, links = {f"{places.binaries}/{name}": built[name] for name in commands}, {}
    for name, soname in _sonames(scenario, version).items():
        folder, stem = places.libraries, name.partition(".so")[0]
        if scenario.layout == "debian" and soname == name:
            folder = folder.removesuffix("/nvidia/current")
        elif scenario.layout in ("ubuntu", "rhel") and stem == "libvdpau_nvidia":
            folder += "/vdpau"
        files[f"{folder}/{name}"] = built.get(stem) or markers.library(soname, version)
        if soname != name:
            links[f"{folder}/{soname}"] = name
            if scenario.layout == "debian":
                links[f"/etc/alternatives/nvidia--{soname}"] = f"{folder}/{soname}"
                links[f"{folder.removesuffix('/nvidia/current')}/{soname}"] = (
                    f"/etc/alternatives/nvidia--{soname}"
                )
    if scenario.layout == "debian":
        links |= {f"/usr/bin/{name}": f"{places.binaries}/{name}" for name in commands}
    if places.libraries_32 and os.uname().machine == "x86_64":
        files[f"{places.libraries_32}/libcuda.so.{version}"] = Markers(32).library("libcuda.so.1", version)
    # Fedora names the library by its full path, and the file by architecture.
    rpm = scenario.layout == "rhel"
    icd = f"nvidia_icd.{os.uname().machine}.json" if rpm else "nvidia_icd.json"
    for path, library in ((f"vulkan/icd.d/{icd}", "libGLX"), ("glvnd/egl_vendor.d/10_nvidia.json", "libEGL")):
        library_path = f"{places.libraries + '/' if rpm else ''}{library}_nvidia.so.0"
        files[f"{places.data}/{path}"] = json.dumps({"ICD": {"library_path": library_path}}).encode()
    files["/etc/OpenCL/vendors/nvidia.icd"] = b"libnvidia-opencl.so.1\n"
    files[f"{os.path.realpath('/lib')}/firmware/nvidia/{version}/gsp_ga10x.bin"] = b"simulated firmware\n"
    if places.root:
        links["/lib"] = "/usr/lib"
    elif scenario.layout == "nixos":
        for path in [path for path in files if path.startswith("/run/")]:
            links[path] = f"/run/nix/store/simulated-nvidia-x11-{version}{path}"
            files[links[path]] = files.pop(path)
    elif scenario.layout in ("ubuntu-old", "rhel", "run"):
        files[_LOADER_CONFIG] = f"{places.libraries}\n".encode()
    return files, links


def _update_cache() -> None:
    if ldconfig := programs.find_program("ldconfig"):
        programs.run([ldconfig, "-X", "-i"], 600).check("update the loader's cache", "Check /etc/ld.so.conf.")


def hide_real_driver() -> None:
    """Deletes the machine's real driver from the simulation's overlay on /usr. The machine keeps it."""
    cache = Path(ldcache.PATH)
    for entry in ldcache.parse(cache.read_bytes()).entries if cache.exists() else ():
        for path in (os.path.realpath(entry.path), entry.path) if _REAL_DRIVER.match(entry.name) else ():
            if os.path.realpath(os.path.dirname(path)).startswith(b"/usr/") and b"/stubs/" not in path:
                Path(os.fsdecode(path)).unlink(missing_ok=True)
    for name in ("nvidia-smi", "nvidia-modprobe"):
        Path("/usr/bin", name).unlink(missing_ok=True)


def install(scenario: Scenario, version: str, real: RealDriver | None = None) -> None:
    """Replaces the installed driver, as a package manager does. The loaded module stays as it is."""
    for path in json.loads(_INSTALLED.read_text()) if _INSTALLED.exists() else ():
        Path(path).unlink(missing_ok=True)
    if scenario.driver_installed:
        places = _places(scenario.layout, version)
        files, links = _files(scenario, version, places, real)
        for path, content in files.items():
            write(places.root + path, content, 0o755)
        for path, target in links.items():
            link = Path(places.root + path)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(target)
        _INSTALLED.write_text(json.dumps([places.root + path for path in (*files, *links)]))
    _update_cache()
