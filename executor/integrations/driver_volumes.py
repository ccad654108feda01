"""Lists, builds, verifies and removes driver volumes, for `gpuexec driver`.

Other engines' containers and CDI specs use the volumes too, so a volume is in use if any of them has it.
"""

import os
from collections.abc import Callable

from msgspec import Struct

from executor.integrations.volume_users import used_elsewhere
from executor.state import records
from isolators.base import log, storage
from isolators.errors import Failure
from isolators.gpu.driver import host_driver, locate
from isolators.gpu.driver.volume import VolumeStore
from isolators.gpu.settings import GpuSettings


class ListedVolume(Struct, frozen=True):
    """One of the `volumes` of `gpuexec driver show --json`."""

    version: str
    path: str
    size: int
    in_use: bool


class Verdict(Struct, frozen=True):
    """What is wrong with one volume's files. A sound volume has no `problems`."""

    path: str
    problems: list[str]


def listing(state_dir: str) -> list[ListedVolume]:
    store = VolumeStore(state_dir)
    in_use = records.in_use(state_dir) | used_elsewhere(store, state_dir)
    return [
        ListedVolume(
            version=volume.manifest.version,
            path=volume.whole,
            size=sum(stored.size for stored in volume.manifest.files),
            in_use=volume.folder in in_use,
        )
        for volume in store.volumes()
    ]


def build(settings: GpuSettings, state_dir: str, *, force: bool) -> str:
    """Copies the loaded driver into a volume, unless a sound one exists, and returns the volume's path."""
    version = locate.loaded_version(settings)
    files = host_driver.host_files(settings, version, state_dir)
    if not files:
        raise locate.no_files(settings, version)
    storage.make_folder(state_dir)
    return VolumeStore(state_dir).build(version, files, force=force).whole


def verify(state_dir: str) -> list[Verdict]:
    """Checks every file of every volume against its checksum."""
    with storage.locked(state_dir, shared=True):
        return [Verdict(volume.whole, volume.verify()) for volume in VolumeStore(state_dir).volumes()]


def collect_garbage(settings: GpuSettings, state_dir: str, on_removed: Callable[[str], None]) -> None:
    """Removes the volumes that nothing uses, except the newest sound volume of the loaded driver."""
    store = VolumeStore(state_dir)
    try:
        version = locate.loaded_version(settings)
    except Failure as failure:
        # After an upgrade, a volume can be the only copy of the driver that is still loaded.
        log.warning("the newest volume of each version is kept: %s", failure.problem)
        version = None
    with records.collecting(state_dir) as in_use:
        sound = [volume for volume in store.volumes(version) if not volume.damage()]
        newest = {volume.manifest.version: volume.folder for volume in reversed(sound)}
        keep = {
            os.path.basename(path) for path in (*in_use, *used_elsewhere(store, state_dir), *newest.values())
        }
        for path in store.remove_all_but(keep):
            on_removed(path)
