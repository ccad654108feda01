"""The root filesystem of a task that has an image: an overlay, so that the image is never written to."""

import errno
import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress

from isolators.base import linux
from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.edits import Edits, Mount
from isolators.errors import Failure, Invalid

KERNEL_FOLDERS = ("/proc", "/sys", "/dev")


def mount(layers: Sequence[str], scratch: str, *, rootless: bool = False, is_kept: bool = False) -> str:
    """Mounts an overlay of `layers`, lowest first, and returns its path. The caller must be in a private
    mount namespace.

    `is_kept` says that what the task writes will outlast it, and so must reach the disk."""
    target, upper, work = (f"{scratch}/{name}" for name in ("rootfs", "upper", "work"))
    for folder in (target, upper, work):
        os.mkdir(folder)
    os.chmod(upper, 0o755)
    # Named by descriptor, a hundred layers fit in the options, and no path needs escaping.
    here, *fds = [os.open(path, os.O_PATH) for path in (".", upper, work, *reversed(layers))]
    options = f"upperdir={fds[0]},workdir={fds[1]},lowerdir={':'.join(map(str, fds[2:]))}"
    if rootless:
        options += ",userxattr"
    # What the task wrote is read from the upper folder later, so each file there must have its own data.
    options += ",metacopy=off"
    # Unmounting flushes the whole filesystem, which is not worth it for files that are about to go.
    if not is_kept and linux.kernel_at_least(5, 10):
        options += ",volatile"
    try:
        os.chdir("/proc/self/fd")
        linux.mount("gpuexec", target, "overlay", linux.MS_NODEV, options)
    except OSError as error:
        remedy = (
            "That folder must be on a local filesystem, such as ext4 or XFS, and not on NFS or another "
            "overlay; GPUEXEC_STATE_DIR moves it."
        )
        if error.errno == errno.ELOOP:
            remedy = "A rootfs folder must not contain that folder; GPUEXEC_STATE_DIR moves it."
        elif rootless and not linux.kernel_at_least(5, 11):
            remedy = "Without root that needs Linux 5.11. Use sudo, or run with no image."
        raise Failure(f"cannot mount an overlay in {scratch}: {error.strerror}", remedy) from error
    finally:
        os.fchdir(here)
        for fd in (here, *fds):
            os.close(fd)
    return target


def is_inside_a_mount(path: str, edits: Edits) -> bool:
    """Whether a path is below another mount. Only the runtime can make such a mount point, once the outer
    mount is in place."""
    outer = [*KERNEL_FOLDERS, *(mount.container_path for mount in edits.mounts)]
    return any(path != folder and is_within(path, folder) for folder in outer)


def check_target(rootfs: Root, path: str) -> None:
    """Refuses a mount point that the image links to / or into one of the kernel's folders."""
    found = rootfs.find(path)
    if found and (found[0] == "/" or any(is_within(found[0], folder) for folder in KERNEL_FOLDERS)):
        raise Invalid(
            f"the image links {path} to {found[0]}, where nothing may be mounted", "Repair the image."
        )


def _tmpfs_mode(mount: Mount) -> int | None:
    modes = [option.removeprefix("mode=") for option in mount.options if option.startswith("mode=")]
    return int(modes[-1], 8) if modes and mount.host_path is None else None


def _add_dockers_files(rootfs: Root) -> None:
    """Adds /.dockerenv, by which programs know that they are in a container, and /etc/mtab, by which older
    programs list mounts."""
    with suppress(OSError):
        rootfs.make_file("/.dockerenv")
        with rootfs.open("/.dockerenv") as marker:
            os.fchmod(marker, 0o755)
        with rootfs.locate("/etc/mtab", follow=False, create=True) as at:
            os.symlink("/proc/mounts", at.name, dir_fd=at.folder_fd)


def _in_the_way(path: str, error: OSError) -> Exception:
    if error.errno not in (errno.ENOTDIR, errno.EISDIR, errno.ELOOP):
        return error
    return Invalid(f"cannot make {path} in the image: {error.strerror}", "Remove what is in its way.")


def make_links(rootfs: Root, links: Mapping[str, str]) -> None:
    try:
        rootfs.link(links)
    except OSError as error:
        raise _in_the_way("a link's folder", error) from None


def prepare(rootfs: Root, edits: Edits, workdir: str) -> dict[str, str]:
    """Writes the edits' files and makes their mount points, all without following a link out.

    It returns the links that no mount and no working folder leads through, for `make_links`. A driver has
    over a hundred, and they can be made while the runtime makes the container."""
    paths = (path.split("/") for path in (workdir, *(mount.container_path for mount in edits.mounts)))
    needed = {"/".join(names[:end]) for names in paths for end in range(2, len(names) + 1)}
    try:
        for path in KERNEL_FOLDERS:
            if (found := rootfs.find(path, follow=False)) and not stat.S_ISDIR(found[1].st_mode):
                raise Invalid(f"the image's {path} is not a plain folder", "Repair the image.")
        _add_dockers_files(rootfs)
        for path, content in edits.files.items():
            rootfs.write(path, content)
        make_links(rootfs, {path: target for path, target in edits.links.items() if path in needed})
        for mount in edits.mounts:
            if not is_inside_a_mount(path := mount.container_path, edits):
                is_folder = mount.host_path is None or os.path.isdir(mount.host_path)
                (rootfs.make_folder if is_folder else rootfs.make_file)(path)
                check_target(rootfs, path)
                if (mode := _tmpfs_mode(mount)) is not None:
                    # Older versions of runc give a tmpfs the mode of the folder that it covers.
                    with rootfs.locate(path) as at:
                        os.chmod(at.name, mode, dir_fd=at.folder_fd)
        if not is_inside_a_mount(path := workdir, edits):
            rootfs.make_folder(path)
    except OSError as error:
        raise _in_the_way(path, error) from None
    return {path: target for path, target in edits.links.items() if path not in needed}
