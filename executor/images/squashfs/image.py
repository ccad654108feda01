"""Turns a squashfs or SIF file into an image, by mounting the file where it lies."""

import os
from contextlib import ExitStack

from executor.images.model import Image, ImageError
from executor.images.reference import short_digest
from executor.images.request import ImageRequest
from executor.images.squashfs import enroot
from executor.images.squashfs.formats import Filesystem, find_filesystem
from isolators.base import userns
from isolators.base.rootfs import Root


def _described(folder: str, identity: str, found: Filesystem) -> Image:
    with Root(folder) as rootfs:
        if rootfs.is_folder("/.singularity.d") and (found.offset or not enroot.exported_config(rootfs)):
            from executor.images.squashfs import apptainer

            config, wrapper = apptainer.read_config(rootfs, found.oci_config)
            return Image(layers=[folder], config=config, id=identity, wrapper=wrapper)
        return Image(layers=[folder], config=enroot.read_config(rootfs), id=identity)


def mounted(path: str, request: ImageRequest) -> Image:
    """Mounts the file for as long as the caller's mount namespace lasts, and returns it as an image.

    If the request has no scratch folder to mount in, the file is only checked."""
    with ExitStack() as stack:
        if request.permit_mount:
            path = stack.enter_context(request.permit_mount())
        fd = stack.enter_context(open(path, "rb", buffering=0)).fileno()
        found, file = find_filesystem(fd), os.fstat(fd)
        if request.scratch is None:
            return Image(layers=[])
        os.mkdir(target := f"{request.scratch}/squashfs")
        if userns.is_inside():
            from executor.images.squashfs import fuse

            fuse.mount(path, found, target)
        else:
            from executor.images.squashfs import loop

            loop.mount(fd, found, target)
    stamp = f"{file.st_dev}:{file.st_ino}:{file.st_size}:{file.st_mtime_ns}:{file.st_ctime_ns}"
    try:
        return _described(target, short_digest(stamp), found)
    except (OSError, ValueError) as error:
        raise ImageError(f"its config cannot be read: {error}", "Copy or build it again.") from error
