"""The GPU steps of a launch, in order: driver, inventory, requirements, lease, nodes."""

import logging
import os
from collections.abc import Mapping

from executor.request import TaskRequest
from executor.supervisor import records
from isolators.errors import Failure
from isolators.gpu import capabilities, grant
from isolators.gpu.allocator import Unmet
from isolators.gpu.allotment import allotment
from isolators.gpu.compat import Compat, find_compat
from isolators.gpu.devices import Nodes
from isolators.gpu.host_driver import driver_roots
from isolators.gpu.isolator import Grant
from isolators.gpu.locate import locate
from isolators.gpu.model import Gpu
from isolators.gpu.requirements import Host, Requirements
from isolators.gpu.settings import GpuSettings
from isolators.rootfs import Root

log = logging.getLogger("gpuexec")


def judge_of(requirements: Requirements, driver: str, cuda: str, compat: Compat | None) -> Unmet:
    def unmet(gpu: Gpu) -> Failure | None:
        refusal = compat.why_not(driver, [gpu]) if compat else None
        return requirements.unmet(
            Host(driver, cuda, compat.cuda_version if compat and not refusal else None, refusal), gpu
        )

    return unmet


def acquire_gpus(
    request: TaskRequest, settings: GpuSettings, task_id: str, image: Root | None, env: Mapping[str, str]
) -> Grant:
    job, state_dir = request.job, request.state_dir
    requested = capabilities.requested(env)
    requirements = Requirements(job.requires, env)
    with records.using(state_dir, task_id) as in_use:
        driver = locate(settings, state_dir, requested)
        in_use += filter(None, [driver.own_volume])
    found = grant.survey(settings, state_dir, driver)
    compat = find_compat(image) if image and settings.forward_compatibility else None
    unmet = judge_of(requirements, driver.version, found.cuda_version, compat)
    # A Mesos executor's environment is its framework's, and says nothing of the agent's grant.
    allotted = None if request.agent else allotment(os.environ, found.gpus)
    claim = grant.Claim(
        task_id=task_id, holder=request.holder, request=job.gpus, unmet=unmet, allotted=allotted
    )
    if request.agent:
        gpus = grant.accept_from_agent(claim, request.agent.gpus, found.gpus, state_dir)
    else:
        gpus = grant.lease_free(
            claim,
            found.gpus,
            settings=settings,
            state_dir=state_dir,
            driver=driver,
            wait=request.wait,
            sweep=lambda: records.sweep(state_dir),
        )
    log.info("granted: %s", ", ".join(map(str, gpus)))
    why_not = compat.why_not(driver.version, gpus) if compat else None
    if compat:
        log.info(
            "the image's compat driver %s is %s", compat.version, f"unused: {why_not}" if why_not else "used"
        )
    elif needed := requirements.newer_cuda_than(found.cuda_version):
        log.warning(
            "the image is for CUDA %s, but the driver has %s and no compat driver is used",
            needed,
            found.cuda_version,
        )
    devices = Nodes(settings).for_task(gpus, requested, job.imex_channels)
    return Grant(gpus, driver, requested, devices, bool(compat and not why_not), driver_roots(settings))
