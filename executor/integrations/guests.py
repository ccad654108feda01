"""Gives GPUs to another engine's container: the same checks, lease and edits as a task of ours gets."""

from collections.abc import Mapping
from contextlib import nullcontext

from msgspec.structs import replace

from executor import cleanup
from executor.config import Config
from executor.integrations.asks import Ask
from executor.launch.gpu_setup import GpuSetup
from isolators.base import storage
from isolators.base.leases import Busy
from isolators.base.rootfs import Root
from isolators.base.tenant import ProcessId, Tenant
from isolators.contract import ContainerConfig
from isolators.edits import Edits, Mount
from isolators.errors import step
from isolators.gpu.grant import Claim
from isolators.gpu.isolator import GpuIsolator, Grant
from isolators.gpu.requirements import Needs

_SHORT_ID = 12


def edits_for(grant: Grant, rootfs: Root, state_dir: str, env: Mapping[str, str]) -> Edits:
    container = ContainerConfig(rootfs=rootfs, has_image=True, env=env, job_env=env)
    edits = GpuIsolator(grant, state_dir).prepare(container)
    # An engine's `exec` and health checks take PATH from the engine's own record, which we cannot change.
    programs = sorted(file.path for file in grant.driver.files if file.kind == "binary")
    edits.mounts += [Mount(f"/usr/{p}", f"{grant.driver.path}/{p}", True, ("nosuid",)) for p in programs]
    return edits


class Guest:
    """A container that another engine is starting, and that is to get GPUs from us."""

    def __init__(
        self, container_id: str, rootfs: Root, env: Mapping[str, str], config: Config, state_dir: str
    ) -> None:
        self._short_id = container_id[:_SHORT_ID]
        self._holder = f"the container {self._short_id!r}"
        self._rootfs, self._env, self._config, self._state_dir = rootfs, env, config, state_dir
        self.lease_id = storage.random_name()

    def lease(self, ask: Ask, pid: int) -> Grant:
        """The lease lasts as long as that process."""
        state_dir = self._state_dir
        with step(f"use the state folder {state_dir}"):
            cleanup.sweep(storage.make_folder(state_dir))
        # This keeps `gc` out until the lease names the volume.
        with storage.locked(state_dir, shared=True):
            setup = GpuSetup(self._config.gpu, state_dir, self._rootfs, self._env, Needs(), nullcontext([]))
            claim = Claim(
                task_id=self.lease_id,
                holder=self._holder,
                request=ask.request(setup.found.gpus),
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
                return setup.grant_of(setup.lease(claim))
            except Busy as busy:
                raise Busy(
                    busy.problem, "Stop the holder, or let containers share GPUs with wrapper.share."
                ) from busy

    def prepare(self, grant: Grant) -> Edits:
        """Writes the loader's files, as a mount there would break ldconfig. Returns the other edits."""
        edits = edits_for(grant, self._rootfs, self._state_dir, self._env)
        with step("write the loader's files in the container"):
            for path, content in edits.files.items():
                self._rootfs.write(path, content)
        return replace(edits, files={})
