"""Finds the driver and takes the task's GPUs. A task that asks for neither imports none of that code."""

from msgspec.structs import replace

from executor import cleanup
from executor.launch.steps import Launch
from isolators.base import log
from isolators.errors import Failure

UNDONE_BY = (cleanup.free_gpus, cleanup.remove_folders)
"""The lease bears the task's id. The note that keeps `gc` off the driver goes with the task's folder."""

VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def run(launch: Launch) -> None:
    request, wants_gpus = launch.request, bool(launch.job.gpus)
    # `none` is NVIDIA's word for the driver with no GPU. Schedulers also set it on hosts with no driver.
    if not wants_gpus and launch.container.env.get(VISIBLE) != "none":
        if request.granted_gpus is None and launch.job.env.get(VISIBLE, "") not in ("", "void"):
            log.warning("%s grants no GPU: ask with --gpus", VISIBLE)
        return
    from executor.launch.gpu_setup import acquire_gpus

    try:
        launch.grant = acquire_gpus(request, launch.config, launch.container)
    except Failure as failure:
        if wants_gpus:
            raise
        log.warning("%s=none asks for the driver, but the task gets none: %s", VISIBLE, failure.problem)
    else:
        launch.container = replace(launch.container, gpus=launch.grant.gpus)
