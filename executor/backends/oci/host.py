"""The root filesystem of a task with no image: the executor's own, shared and writable.

The OCI runtime still makes the container, so such a task has the same GPUs, limits and end as any other.
"""

import os

from msgspec.structs import replace

from executor.backends.oci.overlay import KERNEL_FOLDERS, is_inside_a_mount
from isolators.base import linux
from isolators.base.rootfs import Root
from isolators.base.shadow import shadow
from isolators.edits import Edits, Mount
from isolators.errors import Invalid

# Folders that tasks do not add entries to, so that a read-only stand-in for one costs them nothing.
_STATIC_FOLDERS = ("/", "/mnt", "/opt", "/usr", "/usr/local")


def _existing_part(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def file_mount(path: str, content: bytes, scratch: str, read_only: bool = False) -> Mount:
    """Writes the content in the scratch folder, and returns a mount of that file at `path`."""
    with Root(scratch) as files:
        files.write(f"files{path}", content)
    return Mount(path, f"{scratch}/files{path}", read_only)


def prepare(edits: Edits, workdir: str, scratch: str, *, rootless: bool) -> tuple[str, Edits]:
    """Returns the root for the runtime, and the edits with their files turned into mounts, since the host's
    own files must not change."""
    files = [file_mount(path, content, scratch) for path, content in edits.files.items()]
    edits = replace(edits, mounts=edits.mounts + files, files={})
    if not os.path.isdir(workdir) and not any(workdir.startswith(m.container_path) for m in edits.mounts):
        raise Invalid(f"the working folder {workdir} does not exist", "Create it, or use an image.")
    os.mkdir(root := f"{scratch}/rootfs")
    linux.bind("/", root)
    # A user namespace may not unmount what it was born with. The runtime's own mounts cover these.
    for folder in () if rootless else KERNEL_FOLDERS:
        while os.path.ismount(root + folder):
            linux.detach(root + folder)
    absent = {
        os.path.realpath(mount.container_path): mount
        for mount in edits.mounts
        if not os.path.exists(mount.container_path) and not is_inside_a_mount(mount.container_path, edits)
    }
    for path in absent:
        if _existing_part(path) not in _STATIC_FOLDERS:
            raise Invalid(
                f"a task with no image cannot have a mount at {path}, which this host lacks",
                "Create that path, or use an image.",
            )
    shadowed = [os.path.normpath(root + folder) for folder in sorted(set(map(_existing_part, absent)))]
    for folder in shadowed:
        shadow(folder)
    with Root(root) as tree:
        for path, mount in absent.items():
            (tree.make_folder if os.path.isdir(mount.host_path or "/") else tree.make_file)(path)
    for folder in shadowed:
        # A new entry here would vanish with the task; it is better refused.
        linux.mount("", folder, flags=linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY)
    return root, edits
