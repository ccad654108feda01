"""Gives GPUs to another engine's container: the same checks, lease and edits as a task of ours gets."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from msgspec.structs import replace

from executor import cleanup
from executor.backends import systemd_devices
from executor.config import Config
from executor.integrations.oci_bundle import OciBundle
from executor.integrations.wanted_gpus import WantedGpus
from executor.launch.gpu_setup import GpuSetup
from isolators.base import storage
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig
from isolators.edits import Edits, Mount
from isolators.errors import step
from isolators.gpu import allocator, capabilities
from isolators.gpu.devices import is_gpu
from isolators.gpu.driver.locate import MOUNT_POINT
from isolators.gpu.extra_devices import Trust
from isolators.gpu.grant import Claim
from isolators.gpu.isolator import GpuIsolator, Grant
from isolators.gpu.model import Gpu
from isolators.gpu.requirements import Needs
from isolators.leasing.leases import Busy
from isolators.leasing.record import ProcessId, Tenant

_SHORT_ID = 12
_MIG_NODES = "/dev/nvidia-caps/"


def edits_for(
    grant: Grant, rootfs: Root, state_dir: str, env: Mapping[str, str], mounts: Sequence[Mount] = ()
) -> Edits:
    """Returns the GPU isolator's edits for another engine's container. `mounts` are those that the engine
    makes."""
    others = Edits(mounts=list(mounts))
    container = ContainerConfig(rootfs=rootfs, has_image=True, env=env, job_env=env, others=others)
    return GpuIsolator(grant, state_dir).prepare(container)


class EngineContainer:
    """A container that another engine is starting, and that is to get GPUs from us."""

    def __init__(
        self, container_id: str, rootfs: Root, bundle: OciBundle, config: Config, state_dir: str
    ) -> None:
        self._short_id = container_id[:_SHORT_ID]
        self._holder = f"the container {self._short_id!r}"
        self._rootfs, self._bundle, self._config, self._state_dir = rootfs, bundle, config, state_dir
        self.lease_id = storage.random_name()

    def _behind_its_nodes(self, setup: GpuSetup) -> WantedGpus:
        """Returns the leasable GPUs and MIG instances that the container's nodes open."""
        numbers = {(device.major, device.minor) for device in self._bundle.devices}

        def is_open(gpu: Gpu) -> bool:
            own = (d for d in setup.grant_of([gpu]).devices if is_gpu(d) or d.path.startswith(_MIG_NODES))
            return all((device.major, device.minor) in numbers for device in own)

        leasable = allocator.leasable_gpus(setup.found.gpus, self._config.gpu.leasable)
        minors = {device.minor for device in self._bundle.devices if is_gpu(device)}
        uuids = [gpu.uuid for gpu in leasable if gpu.minor in minors and not gpu.mig_enabled and is_open(gpu)]
        return WantedGpus("the container's devices", uuids, count=0)

    def lease(self, wanted: WantedGpus | None, pid: int, cdi_capabilities: str | None = None) -> Grant:
        """Leases the container's GPUs for as long as the process `pid` lives. With nothing `wanted`, they are
        those whose nodes the container has already.

        `cdi_capabilities` is given under CDI, where the spec has settled the nodes, whatever the container's
        variables."""
        state_dir, bundle, env = self._state_dir, self._bundle, dict(self._bundle.env)
        if wanted is None:
            # The container does not get our driver, so what its image asks of a driver is not ours to judge.
            env = {}
        elif cdi_capabilities is not None:
            # Unlike other capabilities, compat32 needs no node, so an unnarrowed spec can add it.
            named = capabilities.DEFAULT | capabilities.requested(env) & {"compat32"}
            env[capabilities.VARIABLE] = cdi_capabilities or ",".join(named)
        trust = Trust(bundle.is_admin, lambda *_: True) if cdi_capabilities is None else None
        with step(f"use the state folder {state_dir}"):
            cleanup.recover(storage.make_folder(state_dir))
        # This keeps `gc` out until the lease names the volume.
        with storage.locked(state_dir, shared=True):
            setup = GpuSetup(
                self._config.gpu,
                state_dir,
                self._rootfs,
                env,
                Needs(),
                nullcontext([]),
                narrowed=bool(cdi_capabilities),
            )
            claim = Claim(
                task_id=self.lease_id,
                holder=self._holder,
                request=(wanted or self._behind_its_nodes(setup)).request(setup.found.gpus),
                unmet=setup.unmet,
                tenant=Tenant(
                    ProcessId.of(pid),
                    self._config.wrapper.share,
                    setup.driver.own_volume,
                    self._short_id,
                    setup.driver.version,
                ),
            )
            try:
                grant = setup.grant_of(setup.lease(claim) if claim.request else [], trust=trust)
            except Busy as busy:
                raise Busy(
                    busy.problem, "Stop the holder, or let containers share GPUs with wrapper.share."
                ) from busy
        systemd_devices.link(grant.devices)
        # A privileged container can open every GPU, so a position would count among all of the host's.
        return replace(grant, as_uuids=True) if bundle.is_privileged else grant

    def edits(self, grant: Grant) -> Edits:
        # The container may mount a driver that is long gone, so that mount alone gives way to ours.
        theirs = [mount for mount in self._bundle.mounts if mount.container_path != MOUNT_POINT]
        return edits_for(grant, self._rootfs, self._state_dir, self._bundle.env, theirs)

    def write(self, edits: Edits) -> list[Mount]:
        """Writes the files and links, as a mount there would break ldconfig or a package manager.

        The root may be a folder of the user's, so no program or library in it is replaced. Returns the
        mounts that are to cover those."""
        with step("write the driver's files in the container"):
            for path, content in edits.files.items():
                self._rootfs.write(path, content)
            return edits.mounts_in_place_of(self._rootfs.link(edits.links, keep_files=True))
