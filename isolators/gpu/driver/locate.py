"""Chooses the driver volume for a launch. docs/driver.md states the rule."""

import os
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from isolators.base import log
from isolators.base.rootfs import Root
from isolators.errors import Failure
from isolators.gpu import capabilities
from isolators.gpu.driver import host_driver
from isolators.gpu.driver.driver_files import ESSENTIAL, DriverFile, Scanner, has_essentials
from isolators.gpu.driver.volume import DriverVolume, VolumeStore
from isolators.gpu.inventory import kernel
from isolators.gpu.settings import GpuSettings

MOUNT_POINT = "/usr/local/nvidia"

_MESOS_VOLUME = "/var/run/mesos/isolators/gpu/nvidia_{}"
_NVIDIA_DOCKER_VOLUME = "/var/lib/nvidia-docker/volumes/nvidia_driver/{}"
_NVML = "lib64/libnvidia-ml.so.1"
# What a Mesos 1.11 volume omits, by the first driver series to have it.
_NEWER_LIBRARIES = {"libnvidia-nvvm": 515, "libnvidia-gpucomp": 545}


class DriverAbsent(Failure):
    """No driver is in reach. It has its own class because a caller may be able to give a better reason."""


class Driver(Struct, frozen=True):
    """The driver volume that was chosen for a launch, and what it lacks."""

    version: str
    path: str
    origin: str
    files: list[DriverFile]
    """The files that the task gets. A data file's source may lie outside `path`."""
    nvml: str
    missing: list[str]
    own_volume: str | None = None


class _Candidate(Struct, frozen=True):
    origin: str
    path: str
    files: list[DriverFile]
    volume: DriverVolume | None = None


def loaded_version(settings: GpuSettings) -> str:
    kernel.refuse_unsupported_platform()
    if version := kernel.loaded_version():
        return version
    from isolators.gpu.inventory import survey

    folders = filter(None, (settings.driver_volume, MOUNT_POINT))
    libraries = [path for path in (f"{folder}/{_NVML}" for folder in folders) if os.path.exists(path)]
    problem = ""
    for library in (*libraries, os.path.basename(_NVML)):
        try:
            return survey.ask_driver(library, settings.nvml_timeout).driver_version
        except Failure as failure:
            problem = problem or failure.problem
    why = kernel.no_driver(problem)
    raise DriverAbsent(why.problem, why.remedy)


def _with_real_links(root: Root, file: DriverFile) -> DriverFile:
    def target(path: str) -> str | None:
        return found[0] if (found := root.find(path)) else None

    return replace(file, links=tuple(link for link in file.links if target(link) == target(file.path)))


def _foreign(origin: str, path: str, version: str) -> Iterator[_Candidate]:
    """Yields someone else's volume if it is usable. It may be empty, half built or of another version."""
    if not os.path.isdir(path):
        return
    with Root(path) as root:
        scanner = Scanner(root)
        found = scanner.libraries(version, ["/lib64", "/lib"])
        libraries = [_with_real_links(root, file) for file in found if root.is_file(file.path)]
        files = [*libraries, *scanner.binaries(["/bin"]), *scanner.data_in_volume(version)]
    links = {link for file in libraries for link in file.links}
    if has_essentials(files, version) and all(f"lib64/{name}.1" in links for name in ESSENTIAL):
        yield _Candidate(origin, path, files)
    else:
        level = log.WARNING if origin == "operator" else log.INFO
        log.at(level, "passing over %s: it has no whole libcuda and libnvidia-ml %s", path, version)


def _usable(
    settings: GpuSettings, store: VolumeStore, version: str, requested: frozenset[str]
) -> Iterator[_Candidate]:
    if settings.driver_volume:
        if not os.path.isdir(settings.driver_volume):
            log.warning("passing over gpu.driver_volume: %s is not a folder", settings.driver_volume)
        yield from _foreign("operator", settings.driver_volume, version)
    yield from _foreign("inherited", MOUNT_POINT, version)
    for volume in store.volumes(version):
        if problems := volume.damage(requested):
            log.info("passing over a damaged volume: %s", problems[0])
        else:
            yield _Candidate("gpuexec", volume.whole, volume.files, volume)
    yield from _foreign("mesos", _MESOS_VOLUME.format(version), version)
    yield from _foreign("nvidia-docker", _NVIDIA_DOCKER_VOLUME.format(version), version)


def _lacking(candidate: _Candidate, wanted: list[DriverFile]) -> list[str]:
    # Data files are mounted one by one, so beside someone else's volume the host's own will do.
    present = {file.path for file in candidate.files}
    return [f.path for f in wanted if f.path not in present and (candidate.volume or f.kind != "data")]


def _driver(
    candidate: _Candidate, version: str, wanted: list[DriverFile], requested: frozenset[str]
) -> Driver:
    nvml, missing = f"{candidate.path}/{_NVML}", _lacking(candidate, wanted)
    if volume := candidate.volume:
        files = [
            replace(file, source=f"{volume.whole}/{file.path}")
            for file in candidate.files
            if file.wanted_by(requested)
        ]
        return Driver(version, volume.view(requested), candidate.origin, files, nvml, missing, volume.folder)
    if not wanted:
        stems = {os.path.basename(file.path).partition(".so")[0] for file in candidate.files}
        series = int(version.partition(".")[0])
        missing = [name for name, since in _NEWER_LIBRARIES.items() if series >= since and name not in stems]
    data = {file.path: file for file in (*wanted, *candidate.files) if file.kind == "data"}
    files = [file for file in candidate.files if file.kind != "data"]
    files += [file for file in data.values() if file.wanted_by(requested)]
    return Driver(version, candidate.path, candidate.origin, files, nvml, missing)


def no_files(settings: GpuSettings, version: str) -> Failure:
    if others := [other for other in host_driver.installed_versions(settings) if other != version]:
        return Failure(
            f"the loaded kernel module is {version}, but the installed libraries are {', '.join(others)}, "
            f"and no volume holds {version}",
            "The driver was upgraded while the old module stayed loaded: reboot, or reload the module.",
        )
    return DriverAbsent(
        f"the loaded driver is {version}, but its libcuda and libnvidia-ml are not under "
        f"{' or '.join(host_driver.driver_roots(settings))} or in any volume",
        "Install the driver's libraries, or set gpu.driver_root or gpu.driver_volume in the config.",
    )


def locate(
    settings: GpuSettings,
    state_dir: str,
    requested: frozenset[str] = capabilities.USUAL,
    named: frozenset[str] = capabilities.DEFAULT,
) -> Driver:
    """Chooses a volume for the loaded driver, and builds gpuexec's own if no volume is complete.

    `named` is the part of `requested` that the job or its image asks for. The operator's own volume need only
    be complete for that part."""
    version = loaded_version(settings)
    store = VolumeStore(state_dir)
    on_host = host_driver.host_files(settings, version, state_dir)
    # Where the host's files are out of reach, our own copy of them says what a complete volume holds.
    known = on_host or next((own.files for own in store.volumes(version)), [])
    wanted = [file for file in known if file.wanted_by(requested) and (on_host or file.kind != "data")]
    needed = [file for file in wanted if file.wanted_by(named) or file.kind == "data"]
    chosen = fallback = None
    for candidate in _usable(settings, store, version, requested):
        if not (missing := _lacking(candidate, needed if candidate.origin == "operator" else wanted)):
            chosen = candidate
            break
        log.info("%s is usable, but lacks %s", candidate.path, ", ".join(missing))
        fallback = fallback or candidate
    if chosen is None and on_host:
        try:
            volume = store.build(version, on_host)
            chosen = _Candidate("gpuexec", volume.whole, volume.files, volume)
        except Failure as failure:
            if fallback is None:
                raise
            log.warning("%s", failure)
    if (chosen := chosen or fallback) is None:
        raise no_files(settings, version)
    driver = _driver(chosen, version, needed if chosen.origin == "operator" else wanted, requested)
    quality = "usable" if driver.missing else "complete"
    log.info("driver %s: %s (%s), the first %s volume", version, driver.path, driver.origin, quality)
    if driver.missing:
        log.warning(
            "the driver volume %s lacks %s, so some CUDA programs will fail. Give an executor in an image "
            "the host's / at /host, or run `gpuexec driver build` on the host and share the state folder.",
            driver.path,
            ", ".join(map(os.path.basename, driver.missing)),
        )
    return driver
