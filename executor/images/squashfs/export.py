"""Writes any image as one squashfs file, which gpuexec and enroot run where it lies."""

import os
from collections.abc import Callable
from functools import partial

from executor.images.model import Image
from executor.images.squashfs import enroot
from isolators.base import programs, storage
from isolators.base.child import Child, Message, Send
from isolators.base.rootfs import Root
from isolators.errors import EXIT_USAGE, LOOK_IN_DMESG, Failure, Invalid, step

_LONGEST_SECONDS = 6 * 3600.0
# zstd's default level would take ten times as long, for a tenth less.
_OPTIONS = "-noappend -exit-on-error -no-progress -quiet -comp zstd -Xcompression-level 3 -mem 512M"


class _Written(Message):
    pass


def _write(mount: Callable[[], tuple[Image, str]], program: str, path: str, send: Send) -> None:
    image, root = mount()
    image.require_whole_config("export it")
    if image.wrapper:
        raise Invalid(
            "this image's environment needs Apptainer's scripts, and it is one file already",
            "Run it as it is.",
        )
    with Root(root) as rootfs:
        for name, content in enroot.files_for(image.config).items():
            rootfs.write(name, content)
    result = programs.run([program, rootfs.path, path, *_OPTIONS.split()], _LONGEST_SECONDS)
    if result.status != 0:
        words = "; ".join(result.output.splitlines()[-3:]) or "it has come to a stop"
        remedy = (
            "If a write failed, check that the disk has room. If a read failed, the image is damaged; "
            "`gpuexec image gc --shared --verify` removes such images from a shared store."
        )
        raise Failure(f"mksquashfs cannot export the image: {words}", remedy)
    send(_Written())


def export(mount: Callable[[], tuple[Image, str]], output: str) -> None:
    """Writes the image to `output`. `mount` is called in a child, and gives the image and a writable view.

    The file appears whole or not at all, and a task that runs an earlier file of that name keeps it."""
    if (program := programs.find_program("mksquashfs")) is None:
        raise Failure("mksquashfs is not installed", "Install squashfs-tools.")
    if output.lower().endswith((".sif", ".tar")) or (os.path.exists(output) and not os.path.isfile(output)):
        raise Invalid(f"{output} is no name for a squashfs file", "Give one such as app.sqsh.", EXIT_USAGE)
    folder, name = os.path.split(output := os.path.realpath(output))
    unfinished = f"{folder}/.{name}.{storage.random_name()}"
    with step(f"write {output}"), open(unfinished, "xb") as file:
        try:
            with Child(partial(_write, mount, program, unfinished), "export the image", _Written) as child:
                if not list(child.messages(None)):
                    raise Failure("the export was killed", LOOK_IN_DMESG)
            os.fsync(file.fileno())
            os.rename(unfinished, output)
        finally:
            storage.remove_file(unfinished)
