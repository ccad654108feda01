"""Starts the container with only its init in it, and writes down what the supervisor needs to know of it."""

import msgspec
from msgspec.structs import replace

from executor import cleanup
from executor.backends.command import check_command
from executor.backends.launched import Launched
from executor.backends.process_tree import needing_init
from executor.job.keys.supervision import DockerCheck, signal_named
from executor.launch.steps import Launch
from executor.state import records
from isolators.base import log
from isolators.base.paths import is_within
from isolators.base.rootfs import Root

UNDONE_BY = (cleanup.end_container, cleanup.remove_folders)
"""The record names the container's cgroups, and the runtime's files are in the task's scratch folder."""


def _stop_signal(launch: Launch) -> int | None:
    if launch.job.stop_signal:
        return signal_named(launch.job.stop_signal).value
    return launch.image.config.stop_signal_number if launch.image else None


def _docker_check(launch: Launch) -> DockerCheck | None:
    check, image = launch.request.docker_check, launch.image
    if check and image and image.config.healthcheck:
        try:
            return check.over(msgspec.convert(image.config.healthcheck, DockerCheck))
        except msgspec.ValidationError as error:
            log.warning("the image's HEALTHCHECK is not run: %s", error)
    return check


def _temporary_volumes(launch: Launch) -> dict[str, str]:
    """Returns the folders of the volumes that end with the task, by their paths in the task."""
    own = f"{launch.record.scratch}/{records.VOLUMES_FOLDER}"
    mounts = launch.edits.mounts
    return {m.container_path: m.host_path for m in mounts if m.host_path and is_within(m.host_path, own)}


def _report(launch: Launch, started: Launched) -> Launched:
    """Adds what the earlier steps have found to what the backend says of the container."""
    resources, controllers = launch.job.resources(launch.config.resources), launch.record.cgroups.controllers
    report = replace(
        started,
        written=started.written | _temporary_volumes(launch),
        stop_signal=_stop_signal(launch) or started.stop_signal,
        docker_check=_docker_check(launch),
        unenforced_limits=tuple(resources.unenforced(controllers, rootless=not launch.backend.has_cgroups)),
    )
    grant = launch.grant
    if grant is None:
        return report
    return replace(
        report,
        gpus=tuple(grant.gpus),
        part_of_gpus=grant.part,
        devices=tuple(grant.devices),
        driver_version=grant.driver.version,
        driver_volume=grant.driver.path,
        nvml=grant.driver.nvml,
    )


def run(launch: Launch) -> None:
    started = launch.backend.start(launch.container, launch.edits, launch.process, launch.lifeline)
    if launch.request.checks_command:
        with needing_init(started.pid), Root(f"/proc/{started.pid}/root") as mounted:
            check_command(mounted, launch.process._replace(user=launch.owner))
    launch.launched = _report(launch, started)
