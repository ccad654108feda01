"""Finds or makes the folder behind each of a task's volumes, and a home that its user can write to."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from executor.config import Config
from executor.images.model import Image
from executor.job.request import TaskRequest
from executor.state import records
from executor.state.volumes import Volumes
from isolators.base import log, storage
from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.base.volumes import Volume
from isolators.edits import Mount, User, plain_path
from isolators.errors import Failure, Invalid, step

_NO_VOLUMES_IN = ("/proc", "/sys", "/dev", "/etc", "/usr/local/nvidia")
_MOST_IMAGE_VOLUMES, _MAX_DEPTH = 100, 256
# This is the home where none can be made in /home. A task with no image can have a new mount point only in a
# few folders, and nothing is made inside a volume.
_SPARE_HOME = "/mnt/gpuexec-home"


def _take_after(path: str, found: os.stat_result) -> None:
    """Gives the file at `path` the owner, mode and times in `found`."""
    os.chown(path, found.st_uid, found.st_gid, follow_symlinks=False)
    if not stat.S_ISLNK(found.st_mode):
        os.chmod(path, stat.S_IMODE(found.st_mode))
    os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns), follow_symlinks=False)


def _copy_folder(name: str, parent: int, target: str, seen: dict[int, str], depth: int = 0) -> None:
    """Fills `target` from a folder of the image, following no link. Device nodes are left out."""
    if depth > _MAX_DEPTH:
        raise Invalid(
            f"the image's folder is more than {_MAX_DEPTH} deep", "Give the volume the option nocopy."
        )
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        for entry in os.listdir(folder):
            found, copy = os.lstat(entry, dir_fd=folder), f"{target}/{entry}"
            if stat.S_ISLNK(found.st_mode):
                os.symlink(os.readlink(entry, dir_fd=folder), copy)
            elif stat.S_ISDIR(found.st_mode):
                os.mkdir(copy, 0o700)
                _copy_folder(entry, folder, copy, seen, depth + 1)
            elif not stat.S_ISREG(found.st_mode):
                continue
            elif found.st_nlink > 1 and seen.setdefault(found.st_ino, copy) != copy:
                os.link(seen[found.st_ino], copy)
            else:
                fd = os.open(entry, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                with open(fd, "rb"), open(copy, "xb") as file:
                    while os.sendfile(file.fileno(), fd, None, 1 << 30):
                        pass
            _take_after(copy, found)
    finally:
        os.close(folder)


def _may_write(found: os.stat_result, user: User) -> bool:
    bit = 0o200 if found.st_uid == user.uid else 0o020 if found.st_gid in user.groups else 0o002
    return stat.S_ISDIR(found.st_mode) and (user.uid == 0 or bool(found.st_mode & bit))


class TaskVolumes:
    """The volumes of one launch. `owner` is the owner of the task's files, as the launcher sees them."""

    def __init__(
        self,
        request: TaskRequest,
        config: Config,
        record: records.TaskRecord,
        rootfs: Root,
        owner: User,
        host_path: Callable[[str, bool], str],
    ) -> None:
        """`host_path` checks a path of the host's against the policy, and returns where to mount it from."""
        self._request, self._config, self._record = request, config, record
        self._rootfs, self._owner, self._host_path = rootfs, owner, host_path
        self._scratch = f"{record.scratch}/{records.VOLUMES_FOLDER}"
        self._is_shared: dict[str, bool] = {}

    def mounts(self, image: Image | None) -> list[Mount]:
        volumes = *self._request.job.volumes, *self._declared(image)
        return [volume.at(self._folder(volume)).mount() for volume in volumes]

    def _covered(self) -> list[str]:
        """Returns the paths in the task that other mounts cover."""
        job, every = self._request.job, self._config.filesystem
        volumes = (volume.container_path for volume in (*job.volumes, *every.volumes))
        tmpfs = (tmpfs.path for tmpfs in (*job.tmpfs, *every.tmpfs))
        covered = [*volumes, *tmpfs]
        if self._request.sandbox_path:
            covered.append(self._request.sandbox_path)
        return covered

    def _declared(self, image: Image | None) -> Iterator[Volume]:
        """Yields a volume for each of the image's VOLUME paths where the task's root could not stand in for
        one.

        Under the operator's read-only root it yields none, since an image must not undo that setting."""
        declared = image.config.volumes if image else None
        if not isinstance(declared, dict) or self._config.filesystem.read_only:
            return
        paths = (self._rootfs.resolved(plain_path(path)) for path in declared if path.isprintable())
        for path in sorted(set(paths))[:_MOST_IMAGE_VOLUMES]:
            if path == "/" or any(is_within(path, taken) for taken in (*_NO_VOLUMES_IN, *self._covered())):
                continue
            if not self._rootfs.find(path) or (self._request.job.read_only and self._rootfs.is_folder(path)):
                yield Volume("", path, False).managed()

    def _folder(self, volume: Volume) -> str:
        with step(f"prepare the volume at {volume.container_path}"):
            if not volume.is_managed:
                return self._on_host(volume)
            if volume.host_path:
                return self._named(volume)
            self._fill(files := self._new_folder(), volume)
            return files

    def _new_folder(self) -> str:
        os.chmod(folder := storage.make_folder(f"{self._scratch}/{storage.random_name()}"), 0o755)
        return folder

    def _on_host(self, volume: Volume) -> str:
        """Returns where to mount a host path from. A missing folder is made, but never for a framework's
        job."""
        path = volume.host_path
        if not (self._request.confinement or "bind" in volume.options or os.path.lexists(path)):
            if self._request.dry_run:
                log.warning("%s does not exist, and would be made as a folder", path)
                return self._new_folder()
            log.warning("%s did not exist, and is now an empty folder", path)
            # A folder that someone else has made meanwhile keeps its owner.
            with suppress(FileExistsError):
                os.makedirs(path)
                os.chown(path, self._owner.uid, self._owner.gid, follow_symlinks=False)
        return self._host_path(path, not volume.read_only)

    def _named(self, volume: Volume) -> str:
        name, request, store = volume.host_path, self._request, Volumes(self._request.state_dir)
        if not request.has_lasting_state:
            raise Failure(
                f"the volume {name} would end with the task: the executor has no lasting state folder",
                "Share the agent's /var/lib/gpuexec with it, or use a host path.",
            )
        if request.dry_run:
            return store.files_of(name) if os.path.isdir(store.files_of(name)) else self._new_folder()
        folder, files = store.folder_of(name), store.files_of(name)
        with ExitStack() as volume_lock:
            # The use is recorded under the volume's lock, so of two launches exactly one is the first.
            with records.using(request.state_dir, self._record.id) as in_use:
                store.create(name)
                volume_lock.enter_context(storage.locked(folder))
                is_shared = self._is_shared.setdefault(name, name in store.in_use())
                in_use.append(folder)
            if os.listdir(files):
                return files
            if not is_shared:
                self._fill(files, volume)
            elif not (volume.read_only or _may_write(os.stat(files), self._owner)):
                log.warning(
                    "the task cannot write to the volume %s, which stays user %d's while another task uses "
                    "it. Run both as one user, or start the one that writes first.",
                    name,
                    os.stat(files).st_uid,
                )
        return files

    def _fill(self, files: str, volume: Volume) -> None:
        """Fills an empty volume, as Docker does, with what the image has at its path, and copies the owner
        and mode.

        Where the image has nothing, the volume is given to the task's user, unless the task only reads it."""
        wants_copy = self._request.has_image and "nocopy" not in volume.options
        found = self._rootfs.find(volume.container_path) if wants_copy else None
        if found and (submitter := self._request.submitter):
            from executor.launch.own_rights import can_reach

            # A copy keeps each file's own mode, but not those of the folders above it.
            found = found if can_reach(submitter, self._rootfs, found[0]) else None
        if not found or any(is_within(found[0], folder) for folder in ("/proc", "/sys", "/dev")):
            if not volume.read_only:
                os.chown(files, self._owner.uid, self._owner.gid)
            return
        if not stat.S_ISDIR(found[1].st_mode):
            raise Invalid(f"the image has a file at {volume.container_path}", "Mount the volume elsewhere.")
        # The copy is made aside, so that a launch that is killed meanwhile leaves the volume empty.
        storage.remove_tree(staging := f"{files}.filling")
        os.mkdir(staging)
        with self._rootfs.locate(found[0]) as at:
            _copy_folder(at.name, at.folder_fd, staging, {})
        for name in os.listdir(staging):
            os.rename(f"{staging}/{name}", f"{files}/{name}")
        os.rmdir(staging)
        _take_after(files, found[1])

    def _place_for_home(self, home: str, user: User) -> str | None:
        """Returns where the user needs an empty folder as a home, or None if `home` is to stay as it is."""
        found = self._rootfs.find(home)
        if not self._request.has_image:
            is_usable = found and found[0] != "/" and _may_write(found[1], self._owner)
            return None if is_usable else _SPARE_HOME
        if plain_path(home) == "/":
            usual = f"/home/user{user.uid}"
            return _SPARE_HOME if any(is_within(usual, path) for path in self._covered()) else usual
        # Programs and volumes count on a home that has been named, so it is only ever made, and never moved.
        is_special = not home.startswith("/") or any(is_within(home, path) for path in _NO_VOLUMES_IN)
        return None if found or is_special else plain_path(home)

    def home(self, named: str, user: User) -> Mount | None:
        """Returns an empty folder to be the user's home, or None if the home that is `named` will do."""
        home, covered = self._place_for_home(named, user), self._covered()
        if home is None or any(
            is_within(each, path) for each in (home, plain_path(named)) for path in covered
        ):
            return None
        # A job of the team's scheduler may have no mount inside another.
        if self._request.submitter and any(is_within(path, home) for path in covered):
            return None
        with step("make the task's home"):
            os.chown(folder := self._new_folder(), self._owner.uid, self._owner.gid)
        return Mount(home, folder, options=("nosuid", "nodev"))
