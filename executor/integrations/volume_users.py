"""The driver volumes that something other than a gpuexec task depends on."""

import os

from executor.integrations import cdi_files
from isolators.base.storage import read_text
from isolators.gpu.driver.volume import VolumeStore
from isolators.leasing.leases import Leases


def used_elsewhere(store: VolumeStore, state_dir: str) -> set[str]:
    """Returns the folders of the driver volumes that a container's lease, a CDI spec or any mount names.

    A volume's name has a random part, so finding that name in a path is enough, whatever the namespace."""
    paths = [f"{lease.tenant.volume}/" for lease in Leases(state_dir).all() if lease.tenant]
    paths += [
        mount.host_path
        for spec in cdi_files.installed(state_dir).specs.values()
        for mount in spec.container_edits.mounts
    ]
    # Apptainer, or anything else that was given the volume as a bind, tells us nothing.
    paths += {read_text(f"/proc/{pid}/mountinfo") for pid in os.listdir("/proc") if pid.isdecimal()}
    folders = (volume.folder for volume in store.volumes())
    return {folder for folder in folders if any(f"/{os.path.basename(folder)}/" in path for path in paths)}
