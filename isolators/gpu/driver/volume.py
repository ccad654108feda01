"""gpuexec's own driver volumes: copies of the host's driver that outlive a package upgrade.

    drivers/VERSION-RANDOM/manifest.json
                           all/              every file
                           usual/            hard links to all but the 32-bit ones
                           compute-utility/  hard links to those that one set of capabilities needs

A volume appears by one rename and is never repaired in place, so a running task's files never change.
"""

import os
import stat
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from isolators.base import elf, storage
from isolators.errors import step
from isolators.gpu import capabilities
from isolators.gpu.driver.driver_files import DriverFile

_MANIFEST = "manifest.json"
_EVERYTHING = "all"
_USUAL = "usual"
_CONDEMNED = "damaged"


class StoredFile(Struct, frozen=True):
    file: DriverFile
    size: int
    mtime_ns: int
    sha256: str


class VolumeManifest(storage.Record):
    version: str
    built: float
    files: list[StoredFile]


class DriverVolume(Struct, frozen=True):
    """One copy of the driver, with the manifest that shows whether it is damaged."""

    folder: str
    manifest: VolumeManifest

    @property
    def files(self) -> list[DriverFile]:
        return [stored.file for stored in self.manifest.files]

    @property
    def whole(self) -> str:
        return f"{self.folder}/{_EVERYTHING}"

    def _view_path(self, requested: frozenset[str]) -> str:
        if requested == capabilities.ALL:
            return self.whole
        return f"{self.folder}/{_USUAL if requested == capabilities.USUAL else '-'.join(sorted(requested))}"

    def view(self, requested: frozenset[str]) -> str:
        """Returns a folder that holds only what the capabilities need."""
        path = self._view_path(requested)
        if not os.path.isdir(path):
            with step(f"prepare {path}"), storage.locked(self.folder):
                if not os.path.isdir(path):
                    with storage.building(path) as staging:
                        for file in self.files:
                            if file.wanted_by(requested):
                                os.link(f"{self.whole}/{file.path}", _place(staging, file.path))
                                _make_links(staging, file)
        return path

    def damage(self, requested: frozenset[str] = capabilities.ALL) -> list[str]:
        """Lists faults in the volume's sizes, times and links. It reads no file, so it suits each launch."""
        problems = _damage(self.whole, self.manifest.files)
        if os.path.exists(f"{self.folder}/{_CONDEMNED}"):
            problems.append(f"{self.whole} was found damaged")
        if (view := self._view_path(requested)) != self.whole and os.path.isdir(view):
            problems += _damage(view, [s for s in self.manifest.files if s.file.wanted_by(requested)])
        return problems

    def verify(self) -> list[str]:
        """Lists what is wrong with the volume, after reading every file.

        A damaged volume is marked as such, because the quick check in `damage` may not see the fault."""
        views = [capabilities.USUAL, *(frozenset(n.split("-")) for n in storage.list_folder(self.folder))]
        problems = self.damage() + [
            p for view in views if view <= capabilities.ALL for p in self.damage(view)
        ]
        problems = list(dict.fromkeys(problems)) or [
            f"{self.whole}/{stored.file.path} does not match its checksum"
            for stored in self.manifest.files
            if _sha256(f"{self.whole}/{stored.file.path}") != stored.sha256
        ]
        if problems:
            with suppress(OSError):
                storage.write_atomically(f"{self.folder}/{_CONDEMNED}", b"")
        return problems


def _link_target(link: str, file: DriverFile) -> str:
    return "../" * (link.count("/") - 1) + os.path.basename(file.path)


def _damage(folder: str, files: Iterable[StoredFile]) -> list[str]:
    problems = []
    for stored in files:
        path = f"{folder}/{stored.file.path}"
        try:
            found = os.lstat(path)
            if (found.st_size, found.st_mtime_ns) != (stored.size, stored.mtime_ns):
                problems.append(f"{path} has changed")
            for link in stored.file.links:
                if os.readlink(path := f"{folder}/{link}") != _link_target(link, stored.file):
                    problems.append(f"{path} points elsewhere")
        except OSError:
            problems.append(f"{path} is missing")
    return problems


def _sha256(path: str) -> str:
    import hashlib

    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _place(folder: str, relative: str) -> str:
    """Makes the folders above a file, readable by all whatever the umask, and returns the file's path."""
    for name in relative.split("/")[:-1]:
        if not os.path.isdir(folder := f"{folder}/{name}"):
            os.mkdir(folder)
            os.chmod(folder, 0o755)
    return f"{folder}/{os.path.basename(relative)}"


def _make_links(folder: str, file: DriverFile) -> None:
    for link in file.links:
        os.symlink(_link_target(link, file), _place(folder, link))


def _without_clashing_links(files: Sequence[DriverFile]) -> Iterable[DriverFile]:
    taken = {file.path for file in files}
    for file in files:
        links = tuple(link for link in file.links if link not in taken)
        taken.update(links)
        yield replace(file, links=links)


def _use_standard_loader(path: str) -> None:
    """Points a program at the usual dynamic loader, if NixOS has pointed it at a loader that no image has."""
    with open(path, "r+b") as program:
        try:
            header = elf.read_elf(program.fileno())
        except elf.ElfError:
            return
        loader = elf.LOADERS.get(os.uname().machine)
        if loader and header.interpreter and header.interpreter.startswith("/nix/store/"):
            program.seek(header.interpreter_offset)
            program.write(loader.encode().ljust(len(header.interpreter), b"\0"))


def _copy(file: DriverFile, folder: str) -> StoredFile:
    # A hard link would cost nothing, but an installer that rewrites a file in place would change it.
    import shutil

    shutil.copyfile(file.source, path := _place(folder, file.path))
    if file.kind == "binary":
        _use_standard_loader(path)
    os.chmod(path, 0o644 if file.kind == "data" else 0o755)
    # Whole seconds survive a backup or a move to another filesystem.
    os.utime(path, (seconds := int(os.stat(file.source).st_mtime), seconds))
    with open(path, "rb") as copy:
        os.fsync(copy.fileno())
    _make_links(folder, file)
    found = os.stat(path)
    return StoredFile(file, found.st_size, found.st_mtime_ns, _sha256(path))


class VolumeStore:
    """Builds, lists and removes the driver volumes in one state folder."""

    def __init__(self, state_dir: str) -> None:
        self.folder = os.path.join(state_dir, "drivers")

    def volumes(self, version: str | None = None) -> list[DriverVolume]:
        """Returns the volumes of one version or of all, newest first."""
        found = []
        for name in storage.list_folder(self.folder):
            if version is None or name.startswith(f"{version}-"):
                manifest = storage.read_record(f"{self.folder}/{name}/{_MANIFEST}", VolumeManifest)
                if manifest:
                    found.append(DriverVolume(f"{self.folder}/{name}", manifest))
        return sorted(found, key=lambda volume: -volume.manifest.built)

    def build(self, version: str, files: Sequence[DriverFile], *, force: bool = False) -> DriverVolume:
        """Copies the files into a new volume, unless a sound volume has them and `force` is false.

        Of several builders at once, the first copies and the others take its volume."""
        wanted = {file.path for file in files}
        with step(f"build the driver volume in {self.folder}"), storage.locked(self.folder):
            for volume in [] if force else self.volumes(version):
                if wanted <= {file.path for file in volume.files} and not volume.verify():
                    return volume
            folder = f"{self.folder}/{version}-{storage.random_name()}"
            with storage.building(folder) as staging:
                whole = os.path.dirname(_place(staging, f"{_EVERYTHING}/."))
                stored = [_copy(file, whole) for file in _without_clashing_links(files)]
                built = storage.later_than(*(volume.manifest.built for volume in self.volumes()))
                manifest = VolumeManifest(version=version, built=built, files=stored)
                storage.write_record(f"{staging}/{_MANIFEST}", manifest)
            return DriverVolume(folder, manifest)

    def remove_all_but(self, keep: Collection[str]) -> list[str]:
        """Removes every volume whose folder `keep` does not name. The caller keeps launches out meanwhile."""
        removed = []
        with storage.locked(self.folder):
            for name in sorted(set(os.listdir(self.folder)) - set(keep)):
                if stat.S_ISDIR(os.lstat(path := f"{self.folder}/{name}").st_mode):
                    # With no manifest, what a kill leaves here is never taken for a volume.
                    storage.remove_file(f"{path}/{_MANIFEST}")
                    storage.remove_tree(path)
                    removed.append(path)
        return removed
