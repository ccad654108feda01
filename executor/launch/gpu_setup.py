"""Gets GPUs for one container, in this order: driver, inventory, requirements, lease, device nodes.

The launcher, the CDI spec and other engines' containers all get theirs here.
"""

import os
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress

from msgspec.structs import replace

from executor import cleanup
from executor.config import Config, ConfigFlags, load_config
from executor.job.request import TaskRequest
from executor.state import records
from isolators.base import log
from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig
from isolators.edits import Edits
from isolators.errors import Cause, Failure
from isolators.gpu import capabilities, extra_devices, grant
from isolators.gpu.allocator import Unmet
from isolators.gpu.callers_gpus import callers_gpus
from isolators.gpu.devices import Nodes
from isolators.gpu.driver.compat import Compat, find_compat
from isolators.gpu.driver.host_driver import driver_roots
from isolators.gpu.driver.locate import DriverAbsent, locate
from isolators.gpu.extra_devices import Trust
from isolators.gpu.inventory import gpu_list, kernel
from isolators.gpu.isolator import Grant
from isolators.gpu.model import Gpu
from isolators.gpu.requirements import Host, Needs, Requirements
from isolators.gpu.settings import GpuSettings, Leasable
from isolators.security import plain_name

_PLACEHOLDER_SECONDS = 3.0


def requirements_check(requirements: Requirements, driver: str, cuda: str, compat: Compat | None) -> Unmet:
    """Returns a function that says why a GPU does not meet the requirements under this driver, or None."""

    def unmet(gpu: Gpu) -> Failure | None:
        refusal = compat.why_not(driver, [gpu]) if compat else None
        return requirements.unmet(
            Host(driver, cuda, compat.cuda_version if compat and not refusal else None, refusal), gpu
        )

    return unmet


class GpuSetup:
    """The driver and the GPUs that this host has for one container. Making a GpuSetup finds both.

    `keep` yields a list, and keeps `gc` off the folders that are put in it. `narrowed` says that the driver
    capabilities in `env` are the job's own choice, so that the container gets no others."""

    def __init__(
        self,
        settings: GpuSettings,
        state_dir: str,
        image: Root | None,
        env: Mapping[str, str],
        needs: Needs,
        keep: AbstractContextManager[list[str]],
        *,
        narrowed: bool = False,
    ) -> None:
        self._settings, self._state_dir, self._env = settings, state_dir, env
        self._named = capabilities.requested(env)
        self._provided = capabilities.provided(self._named, narrowed=narrowed)
        self._requirements = Requirements(needs, env)
        with keep as in_use:
            self.driver = driver = locate(settings, state_dir, self._provided, self._named)
            if driver.own_volume:
                in_use.append(driver.own_volume)
        self.found = grant.take_inventory(settings, state_dir, driver)
        self._compat = find_compat(image) if image and settings.forward_compatibility else None
        self.unmet = requirements_check(
            self._requirements, driver.version, self.found.cuda_version, self._compat
        )

    def ask_again(self, boards: Collection[int]) -> None:
        """Has NVML look at these boards now, in place of what it said of them before."""
        if boards:
            self.found = grant.take_inventory(
                self._settings, self._state_dir, self.driver, lambda gpu: gpu.index in boards
            )

    def lease(self, claim: grant.Claim, wait: float = 0.0, config_flags: ConfigFlags = None) -> list[Gpu]:
        """Leases free GPUs. A task that waits reads the config anew, if `config_flags` say where that is."""

        def leasable(has_waited: bool) -> Leasable:
            if has_waited and config_flags is not None:
                # A config that is broken just now leaves the last good list in force.
                with suppress(Failure):
                    self._settings = replace(self._settings, leasable=load_config(config_flags).gpu.leasable)
            return self._settings.leasable

        self.ask_again(grant.worth_asking_again(claim, self.found, self._settings, self._state_dir))
        return grant.lease_free(
            claim,
            self.found.gpus,
            leasable=leasable,
            state_dir=self._state_dir,
            library=self.driver.nvml,
            wait=wait,
            recover=lambda: cleanup.recover(self._state_dir),
        )

    def granted(self, claim: grant.Claim, granted: grant.AgentsGrant, is_placeholder: bool) -> list[Gpu]:
        """Returns the GPUs that a Mesos agent has granted. A placeholder keeps them from other tasks for as
        long as they are not fit for use."""
        while True:
            self.ask_again(self.found.in_doubt)
            try:
                return grant.granted_by_agent(
                    claim, granted, self.found.gpus, self._state_dir, self.driver.nvml
                )
            except Failure as failure:
                if not (is_placeholder and failure.cause is Cause.GPU_FAULT):
                    raise
            time.sleep(_PLACEHOLDER_SECONDS)
            self.found = grant.take_inventory(self._settings, self._state_dir, self.driver)

    def grant_of(
        self, gpus: list[Gpu], imex_channels: Collection[int] = (), trust: Trust | None = None
    ) -> Grant:
        """Returns what the container gets with those GPUs. With no `trust`, its variables add no device
        node."""
        compat, cuda, settings = self._compat, self.found.cuda_version, self._settings
        why_not = compat.why_not(self.driver.version, gpus) if compat else None
        if compat:
            verdict = f"unused: {why_not}" if why_not else "used"
            log.info("the image's compat driver %s is %s", compat.version, verdict)
        elif needed := self._requirements.newer_cuda_than(cuda):
            log.warning(
                "the image is for CUDA %s, but the driver has %s and no compat driver is used", needed, cuda
            )
        nodes, more = Nodes(settings), Edits()
        if trust and gpus:
            imex_channels = [*imex_channels, *extra_devices.imex_channels(self._env, settings)]
            more = extra_devices.switched_on(self._env, trust, settings, nodes)
        return Grant(
            gpus=gpus,
            driver=self.driver,
            capabilities=self._provided,
            devices=nodes.for_task(gpus, self._named, imex_channels, self._provided) + more.devices,
            compat_folder=compat.folder if compat and not why_not else None,
            driver_roots=driver_roots(settings),
            as_uuids=settings.cuda_visible_devices == "uuids",
            host_files=more.mounts,
        )


def _trust(request: TaskRequest, config: Config) -> Trust:
    """Says which of the device nodes that variables ask for the task may have.

    The variables of `gpuexec run`'s caller are as good as `--device`. A framework's or an image's need the
    policy's consent."""

    def may_have(variable: str, node: str) -> bool:
        is_callers = request.confinement is None and variable in request.job.env
        return is_callers or any(
            is_within(node, path) for path in (*config.policy.devices, *config.filesystem.devices)
        )

    held = map(plain_name, (*config.security.capabilities, *request.job.capabilities))
    return Trust("SYS_ADMIN" in held, may_have)


def acquire_gpus(request: TaskRequest, config: Config, container: ContainerConfig) -> Grant:
    """Takes the task's GPUs: those that a Mesos agent has granted, or else free ones, which may mean a
    wait."""
    job, state_dir, task_id, settings = request.job, request.state_dir, request.id, config.gpu
    image, keep = container.rootfs if container.has_image else None, records.using(state_dir, task_id)
    narrowed = bool(job.env.get(capabilities.VARIABLE, "").strip())
    try:
        setup = GpuSetup(settings, state_dir, image, container.env, job.requires, keep, narrowed=narrowed)
    except DriverAbsent as absent:
        if request.no_driver:
            raise Failure(*request.no_driver) from absent
        raise
    if not job.gpus:
        return setup.grant_of([])
    # A Mesos executor's environment is its framework's, and says nothing of the agent's grant.
    callers = callers_gpus(os.environ, setup.found.gpus) if request.granted_gpus is None else None
    claim = grant.Claim(
        task_id=task_id,
        holder=request.holder,
        request=job.gpus,
        unmet=setup.unmet,
        callers=callers,
        memory=int(job.gpu_memory or 0),
        is_dry_run=request.dry_run,
    )
    if request.granted_gpus is not None:
        granted = grant.AgentsGrant(request.granted_gpus, request.agents_shared_gpus, request.share_of)
        gpus = grant.accept_from_agent(
            claim, setup.granted(claim, granted, request.is_placeholder), state_dir
        )
    else:
        gpus = setup.lease(claim, request.wait, request.config_flags)
        is_other_driver = kernel.loaded_version() not in (None, setup.driver.version)
        if is_other_driver or gpu_list.has_changed(setup.found, gpus):
            log.info("the driver was loaded again, or MIG was changed, while the task waited")
            return acquire_gpus(request, config, container)
    log.info("granted: %s", ", ".join(map(str, gpus)))
    granted_now = setup.grant_of(gpus, job.imex_channels, _trust(request, config))
    if not any(name.startswith("CUDA_MPS_") for name in container.env):
        return granted_now
    from isolators.gpu import mps

    folder = mps.pipe_folder(settings, container.env, has_hosts_ipc=job.ipc == "host")
    return replace(granted_now, mps_folder=folder)
