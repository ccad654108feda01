"""Has the kernel mount a squashfs file, through a loop device that it frees with the mount."""

import errno
import fcntl
import os
import stat
import struct

from executor.images.model import ImageError
from executor.images.squashfs.formats import Filesystem
from isolators.base import linux, storage
from isolators.errors import Failure

_CONTROL = os.makedev(10, 237)
_GET_FREE, _CONFIGURE = 0x4C82, 0x4C0A
_READ_ONLY, _AUTOCLEAR = 1, 4
# struct loop_config: the file, an offset, flags, and a name for `losetup` to show.
_CONFIG = struct.Struct("=I4x24xQ20xI63s177x")
# Another try is needed each time that another process takes the free device first.
_TRIES = 1000


def _open_node(path: str, kind: int, device: int) -> int:
    storage.remove_file(path)
    os.mknod(path, kind | 0o600, device)
    return os.open(path, os.O_RDONLY)


def _attach(fd: int, found: Filesystem, nodes: str) -> int:
    """Binds a free loop device to the file, and returns the device's descriptor.

    One call binds the device and marks it to be freed, so no kill can come between the two."""
    config = _CONFIG.pack(fd, found.offset, _READ_ONLY | _AUTOCLEAR, b"gpuexec")
    with open(_open_node(f"{nodes}/control", stat.S_IFCHR, _CONTROL), "rb", buffering=0) as control:
        for _ in range(_TRIES):
            numbers = storage.read_text(f"/sys/block/loop{fcntl.ioctl(control, _GET_FREE)}/dev")
            major, minor = map(int, numbers.split(":"))
            loop = _open_node(f"{nodes}/loop", stat.S_IFBLK, os.makedev(major, minor))
            try:
                fcntl.ioctl(loop, _CONFIGURE, config)
                return loop
            except OSError as error:
                os.close(loop)
                if error.errno != errno.EBUSY:
                    raise
    raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))


def mount(fd: int, found: Filesystem, target: str) -> None:
    """Mounts the file at `target`.

    The loop nodes are made in a tmpfs under the mount, since a container's /dev has none and gets no new
    ones."""
    try:
        linux.mount("gpuexec", target, "tmpfs", options="mode=700")
        loop = _attach(fd, found, target)
    except OSError as error:
        raise Failure(
            f"cannot get a loop device: {error.strerror}",
            "That needs Linux 5.8 with the `loop` module, and a cgroup that allows loop devices.",
        ) from error
    try:
        linux.mount(f"{target}/loop", target, "squashfs", linux.MS_RDONLY | linux.MS_NODEV)
    except OSError as error:
        if error.errno == errno.ENODEV:
            raise Failure("this kernel has no squashfs", "Load it with `modprobe squashfs`.") from error
        raise ImageError(
            f"the kernel cannot mount it: {error.strerror}",
            f"It is damaged, or the kernel lacks its compression, {found.compression}: `dmesg` says which.",
        ) from error
    finally:
        os.close(loop)
