"""The volumes that gpuexec keeps by name. volumes/NAME/data has a volume's files, and outlives tasks."""

import os
from collections.abc import Iterable

from executor.state import records
from isolators.base import storage
from isolators.base.volumes import Volume, is_volume_name
from isolators.errors import EXIT_USAGE, Failure, Invalid


class Volumes:
    """Makes, finds and removes the named volumes of one state folder."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir, self._folder = state_dir, f"{state_dir}/volumes"

    def names(self) -> list[str]:
        return storage.list_folder(self._folder)

    def folder_of(self, name: str) -> str:
        if not is_volume_name(name):
            remedy = "Use up to 128 letters, digits, _, . and -, with a letter or digit first."
            raise Invalid(f"{name[:200]!r} cannot name a volume", remedy, EXIT_USAGE)
        return f"{self._folder}/{name}"

    def files_of(self, name: str) -> str:
        return f"{self.folder_of(name)}/data"

    def check_exists(self, name: str) -> None:
        if not os.path.isdir(self.folder_of(name)):
            raise Invalid(f"there is no volume {name!r}", "`gpuexec volume ls` lists them.", EXIT_USAGE)

    def check_unambiguous(self, volumes: Iterable[Volume]) -> None:
        """Refuses a bare name that was taken for a path, if it is also the name of one of these volumes."""
        for volume in volumes:
            if volume.bare_name and os.path.isdir(self.folder_of(volume.bare_name)):
                problem = f"{volume.bare_name!r} is both a named volume and the path {volume.host_path}"
                raise Invalid(problem, volume.both_spellings, EXIT_USAGE)

    def create(self, name: str) -> None:
        """Makes an empty volume. A volume that exists already is left as it is."""
        files = self.files_of(name)
        storage.make_folder(self._folder)
        with storage.locked(self.folder_of(name), shared=True):
            if not os.path.isdir(files):
                os.chmod(storage.make_folder(files), 0o755)

    def in_use(self) -> set[str]:
        used = records.in_use(self._state_dir)
        return {name for name in self.names() if f"{self._folder}/{name}" in used}

    def remove(self, name: str) -> None:
        self.check_exists(name)
        # The volume is renamed first, so that launches wait only for that, and never find half a volume.
        with records.collecting(self._state_dir) as used:
            if self.folder_of(name) in used:
                raise Failure(
                    f"a task is using the volume {name!r}", "Stop it first; `gpuexec ps` lists them."
                )
            os.rename(self.folder_of(name), doomed := f"{self._folder}/.removing-{storage.random_name()}")
        # This also takes the volumes that an interrupted removal has left.
        for entry in os.listdir(self._folder):
            if entry.startswith(".removing-"):
                storage.remove_tree(f"{self._folder}/{entry}")
        if os.path.exists(doomed):
            raise Failure(f"some files of the volume {name!r} are left in {doomed}", "Remove them by hand.")
