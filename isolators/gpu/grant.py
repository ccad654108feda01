"""Gets a task its GPUs: those that its Mesos agent granted, or free ones under a lease."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from isolators.base import log
from isolators.base.child import wait_readable
from isolators.errors import Cause, Failure
from isolators.gpu import allocator, devices
from isolators.gpu.callers_gpus import CallersGpus
from isolators.gpu.driver.locate import Driver
from isolators.gpu.inventory import gpu_list, kernel, topology
from isolators.gpu.model import Gpu, Inventory, Link
from isolators.gpu.request import GpuRequest
from isolators.gpu.settings import GpuSettings
from isolators.leasing.leases import Busy, Leases
from isolators.leasing.record import Tenant

# How often a waiting task looks for a holder that was killed along with its guard. A lease that is released
# wakes the queue at once.
_RECOVERY_SECONDS = 10.0


class Claim(Struct, frozen=True, kw_only=True):
    """What a task asks for, and what limits its choice."""

    task_id: str
    holder: str
    request: GpuRequest
    unmet: allocator.Unmet
    callers: CallersGpus | None = None
    tenant: Tenant | None = None
    is_dry_run: bool = False


def take_inventory(
    settings: GpuSettings, state_dir: str, driver: Driver, afresh: Callable[[Gpu], bool] = lambda _: False
) -> Inventory:
    """Lists the GPUs that this process can open, with their health. `afresh` picks boards to ask anew."""
    devices.Nodes(settings).create_gpu_nodes()
    found = gpu_list.read(settings, state_dir, driver.nvml, afresh)
    # Only from Hopper on does NVML itself say that a GPU has not joined its fabric.
    manager = kernel.fabric_manager() if kernel.nvswitch_count() else "running"
    if manager == "stopped":
        found.gpus = [replace(gpu, fabric_ready=bool(gpu.mig)) for gpu in found.gpus]
    elif manager != "running":
        log.warning(
            "this host has NVSwitches and no fabric manager is seen; without one CUDA gives error 802"
        )
    return found


def worth_asking_again(claim: Claim, found: Inventory, settings: GpuSettings, state_dir: str) -> set[int]:
    """Returns the boards in doubt that a claim depends on, so that it waits for NVML about no others."""
    if not found.in_doubt:
        return set()
    request = claim.request
    if request.ids:
        named = {gpu.index for gpu in found.gpus if any(map(gpu.is_called, request.ids))}
        return found.in_doubt & named
    leasable = allocator.leasable_gpus(found.gpus, settings.leasable, claim.callers)
    held = Leases(state_dir).holders()
    free = [
        g for g in leasable if not g.mig and g.uuid not in held and not allocator.objection(g, claim.unmet)
    ]
    if request.count and len(free) >= request.count:
        return set()
    return found.in_doubt & {gpu.index for gpu in leasable}


def accept_from_agent(claim: Claim, container_gpus: int, gpus: list[Gpu], state_dir: str) -> list[Gpu]:
    """Leases a task's share of the GPUs that its Mesos agent granted.

    Mesos never says which GPUs it granted; they are those that its cgroup lets the executor open."""
    minors = kernel.openable_minors()
    if len(minors) != container_gpus:
        raise Failure(
            f"the agent granted {container_gpus} GPUs, but the executor can open {len(minors)}",
            "Start the agent with --isolation=filesystem/linux,cgroups/devices,gpu/nvidia.",
        )
    granted = [gpu for gpu in gpus if gpu.minor in minors and not gpu.mig]
    if silent := minors - {gpu.minor for gpu in granted}:
        allocator.check_fit([gpu for gpu in gpus if gpu.minor is None], claim.unmet)
        raise Failure(
            f"the granted GPU {kernel.gpu_node(min(silent))} has a hardware fault: the kernel lacks it",
            "Look for Xid errors in `dmesg` on the agent, and reset or replace the GPU.",
            Cause.GPU_FAULT,
        )
    allocator.check_fit(granted, claim.unmet)
    # The tasks of a group share out the container's GPUs by their leases.
    return Leases(state_dir).take(
        claim.task_id, claim.holder, granted, claim.request.count or 0, granted=True
    )


def _as_if_leased(pool: allocator.Pool, links: Sequence[Link], leases: Leases) -> list[Gpu]:
    """Chooses GPUs for a dry run, which takes no lease and does not wait."""
    held = leases.holders()
    if len(free := [gpu for gpu in pool.gpus if gpu.uuid not in held]) < pool.needed:
        log.warning("too few GPUs are free now, so this shows the launch as it would be once they are")
        free = list(pool.gpus)
    return allocator.best_connected(free, count=pool.needed, links=links)[: pool.needed]


def lease_free(
    claim: Claim,
    gpus: list[Gpu],
    *,
    settings: GpuSettings,
    state_dir: str,
    wait: float,
    recover: Callable[[], object],
) -> list[Gpu]:
    """Leases free GPUs, waiting up to `wait` seconds. `recover` frees the leases of crashed tasks."""
    leases, deadline = Leases(state_dir), time.monotonic() + wait
    pool = allocator.eligible(claim.request, gpus, settings.leasable, claim.unmet, claim.callers)
    links = topology.links(pool.gpus) if 1 < pool.needed < len(pool.gpus) else []
    if claim.is_dry_run:
        return _as_if_leased(pool, links, leases)
    changes = leases.watch() if wait else -1
    announced = False
    while True:
        choose = partial(allocator.best_connected, count=pool.needed, links=links)
        try:
            chosen = leases.take(
                claim.task_id, claim.holder, *pool, choose, queue=bool(wait), tenant=claim.tenant
            )
            break
        except Busy as busy:
            if not wait:
                raise
            if (left := deadline - time.monotonic()) <= 0:
                raise Busy(f"after waiting {wait:g} s, {busy.problem}", "Try a longer --wait.") from busy
            if not announced:
                log.warning("waiting up to %g s: %s", wait, busy.problem)
                announced = True
        if wait_readable(changes, min(left, _RECOVERY_SECONDS)):
            os.read(changes, 1 << 16)
        else:
            recover()
        # The task that just ended may have left its GPU in quarantine.
        gpus = gpu_list.with_new_faults(gpus, state_dir)
        pool = allocator.eligible(claim.request, gpus, settings.leasable, claim.unmet, claim.callers)
    if claim.request.count is None:
        for gpu in allocator.leasable_gpus(gpus, settings.leasable, claim.callers):
            if gpu not in chosen and not gpu.mig_enabled and (why := allocator.objection(gpu, claim.unmet)):
                log.warning("%s is left out: %s", gpu, why.problem)
    return chosen
