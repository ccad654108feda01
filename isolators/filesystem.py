"""The files a task sees besides its image."""

import os

from isolators.container import ContainerConfig
from isolators.edits import Edits, Mount
from isolators.errors import Invalid

SANDBOX_PATH = "/mnt/mesos/sandbox"

# A task is on the host's network, so it needs the host's view of names.
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/hostname")


class FilesystemIsolator:
    name = "filesystem"

    def prepare(self, container: ContainerConfig) -> Edits:
        for volume in container.volumes:
            if not os.path.exists(volume.host_path or "/"):
                raise Invalid(
                    f"the volume {volume.host_path} does not exist", "Create it, or correct the path."
                )
        edits = Edits(mounts=[*container.volumes, *filter(None, [container.sandbox])])
        taken = {mount.container_path for mount in edits.mounts}
        if container.has_image:
            for path in _NETWORK_FILES:
                if path not in taken and os.path.isfile(path):
                    with open(path, "rb") as file:
                        edits.files[path] = file.read()
        else:
            hidden = {os.path.realpath(path) for path in container.private_paths if os.path.isdir(path)}
            edits.mounts += [
                Mount(path, read_only=True)
                for path in sorted(hidden)
                if not any(is_within(path, mounted) for mounted in taken)
            ]
        return edits


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
