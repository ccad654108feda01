"""Writes an image's layers into the shared store as one squashfs file, which appears whole or not at all."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from executor.images.shared import folder, seal
from executor.images.shared.claims import Claim, link_once
from isolators.base import linux, programs, storage
from isolators.base.child import wait_readable
from isolators.errors import Failure, brief

# Of the compressions that are quick to read, only gzip gives each block a checksum. Short tails often do not
# shrink by themselves, and in fragments they do, which leaves a launch less to check.
_OPTIONS = (
    "-noappend -exit-on-error -no-progress -quiet -comp gzip -Xcompression-level 1 -always-use-fragments "
    "-mem 256M"
)
_LOOK_SECONDS = 0.25


def find_mksquashfs() -> str:
    if (program := programs.find_program("mksquashfs")) is None:
        raise Failure("mksquashfs is not installed", "Install squashfs-tools.")
    return program


def _merged(layers: Sequence[str], scratch: str) -> str:
    """Mounts the layers as a task would see them, but read-only, and returns the mount's path."""
    # An overlay with no upper folder needs two layers. The empty one also gives / the mode that a task's has.
    top, target = storage.make_folder(f"{scratch}/top"), storage.make_folder(f"{scratch}/root")
    os.chmod(top, 0o755)
    fds = [os.open(path, os.O_PATH) for path in (top, *reversed(layers))]
    os.chdir("/proc/self/fd")
    flags = linux.MS_RDONLY | linux.MS_NODEV | linux.MS_NOSUID
    linux.mount("gpuexec", target, "overlay", flags, f"lowerdir={':'.join(map(str, fds))}")
    os.chdir("/")
    return target


def _squash(root: str, path: str, fd: int, on_progress: Callable[[], None]) -> None:
    with open(os.memfd_create("output"), "rb") as output:
        command = [find_mksquashfs(), root, path, *_OPTIONS.split()]
        pid = programs.spawn(command, (None, output.fileno(), output.fileno()), lambda: None)
        pidfd, seen = os.pidfd_open(pid), None
        while not wait_readable(pidfd, _LOOK_SECONDS):
            # Flushing as the file grows leaves no long flush at the end, which would look like a stall.
            os.fdatasync(fd)
            # A long run of zeros or of duplicates is read without making the file any longer.
            if (now := (os.fstat(fd).st_size, storage.read_text(f"/proc/{pid}/io"))) != seen:
                seen = now
                on_progress()
        status = os.waitpid(pid, 0)[1]
        output.seek(0)
        words = "; ".join(filter(None, output.read(2000).decode(errors="replace").splitlines()))
    if status:
        raise Failure(
            f"mksquashfs has failed: {brief(words) or 'it was killed'}", "Check that the store has room."
        )
    # mksquashfs only warns of what it leaves out, such as an ACL, and such a file is not the same root.
    if words:
        raise Failure(f"squashfs cannot hold all of it: {brief(words)}", "Each host will pull it for itself.")


def publish(
    claim: Claim, reference: str, layers: Sequence[str], scratch: str, on_progress: Callable[[], None]
) -> None:
    """Publishes the image. The caller enters a mount namespace of its own, and must exit afterwards."""
    linux.enter_private_mounts()
    root = _merged(layers, scratch)
    with open(os.open(claim.partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "rb") as file:
        _squash(root, claim.partial, file.fileno(), on_progress)
        seal.append(file.fileno(), os.path.basename(claim.folder), reference, on_progress)
        os.fsync(file.fileno())
    # A rename would replace a file that another host has published meanwhile, under the tasks that run it.
    with suppress(FileExistsError):
        link_once(claim.partial, f"{claim.folder}/{folder.IMAGE}")
    folder.note_use(claim.folder)
