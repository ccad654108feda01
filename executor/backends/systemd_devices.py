"""Tells systemd of the GPUs' devices, so that `systemctl daemon-reload` does not take them from a container.

Under an engine's systemd cgroup driver, each reload replaces a container's device rules with those of its
unit. A runtime names a device there as /dev/char/MAJOR:MINOR, and some versions leave it out if that path
does not exist. udev makes no such link for NVIDIA's nodes.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from isolators.base import log, programs, storage
from isolators.edits import Device
from isolators.errors import describe_os_error

_FOLDER = "/dev/char"
_ANSWER_SECONDS = 60.0


def _is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def _name_of(device: Device) -> str:
    return f"{_FOLDER}/{device.major}:{device.minor}"


def link(devices: Iterable[Device]) -> None:
    """Makes the links that are missing. Call it before the runtime makes the container's unit."""
    if not _is_running():
        return
    try:
        for device in devices:
            if device.kind == "c" and not os.path.exists(name := _name_of(device)):
                os.makedirs(_FOLDER, exist_ok=True)
                storage.remove_file(name)
                with suppress(FileExistsError):
                    os.symlink(device.host_path or device.path, name)
    except OSError as error:
        log.warning("a reload of systemd may take the container's GPUs away: %s", describe_os_error(error))


def add_to_unit(cgroup: str, container_id: str, devices: Iterable[Device]) -> None:
    """Adds devices to the unit of a container that is in this cgroup, if it has a unit of its own."""
    unit = os.path.basename(cgroup)
    rules = [f"DeviceAllow={_name_of(device)} rw" for device in devices]
    if rules and _is_running() and unit.endswith(f"{container_id}.scope"):
        argv = [
            programs.find_program("systemctl") or "/bin/systemctl",
            "set-property",
            "--runtime",
            unit,
            *rules,
        ]
        programs.run(argv, _ANSWER_SECONDS).check(
            "tell systemd of the container's GPUs", "Make gpuexec-runtime the container's runtime."
        )
