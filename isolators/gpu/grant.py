"""Gets a task its GPUs: those that its Mesos agent granted, or free ones under a lease."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from isolators.base import log
from isolators.base.child import wait_readable
from isolators.base.units import LONGEST_SECONDS
from isolators.errors import Cause, Failure
from isolators.gpu import allocator, devices
from isolators.gpu.callers_gpus import CallersGpus
from isolators.gpu.driver.locate import Driver
from isolators.gpu.inventory import gpu_list, kernel, occupancy, topology
from isolators.gpu.model import Gpu, Inventory, Link
from isolators.gpu.request import GpuRequest
from isolators.gpu.settings import GpuSettings, Leasable
from isolators.leasing.leases import Busy, Leases, shares_in
from isolators.leasing.record import Tenant

# How often a waiting task looks for a holder that was killed along with its guard. A lease that is released
# wakes the queue at once.
_RECOVERY_SECONDS = 10.0
# Nothing tells when another's process leaves a GPU, so a task that waits for that looks this often.
_OCCUPANT_SECONDS = 2.0


class Claim(Struct, frozen=True, kw_only=True):
    """What a task asks for, and what limits its choice."""

    task_id: str
    holder: str
    request: GpuRequest
    unmet: allocator.Unmet
    callers: CallersGpus | None = None
    tenant: Tenant | None = None
    memory: int = 0
    """The bytes of the share that the task asks for, or zero for whole GPUs."""
    party: str | None = None
    is_dry_run: bool = False


def take_inventory(
    settings: GpuSettings, state_dir: str, driver: Driver, afresh: Callable[[Gpu], bool] = lambda _: False
) -> Inventory:
    """Lists the GPUs that this process can open, with their health. `afresh` picks boards to ask anew."""
    devices.Nodes(settings).create_gpu_nodes()
    Leases(state_dir).share_by_default()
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


def look_for_occupants(
    gpus: Sequence[Gpu], state_dir: str, library: str, *, only_shared: bool = False
) -> None:
    """Brings the notes up to date on what else is on the GPUs that a task could still have, or have a share
    of."""
    leases = Leases(state_dir).of_all_users()
    shares, held = shares_in(leases), {uuid for lease in leases for uuid in lease.held}
    usable = (gpu for gpu in gpus if not (gpu.fault or gpu.mig_enabled))
    open_ones = [gpu for gpu in usable if gpu.uuid in shares or not (only_shared or gpu.uuid in held)]
    occupancy.look(occupancy.suspects(open_ones, state_dir), state_dir, library, shares)


def _occupied(gpus: Sequence[Gpu], claim: Claim, state_dir: str, library: str) -> dict[str, str]:
    """Says what is in each of these GPUs that another's process occupies, or has left memory in.

    The processes on a GPU that other tasks hold too may be theirs. Such a GPU counts only if it really lacks
    the memory for this task's share."""
    if not (gpus := occupancy.suspects(gpus, state_dir)):
        return {}
    others = [lease for lease in Leases(state_dir).of_all_users() if lease.task_id != claim.task_id]
    held = {uuid for lease in others for uuid in lease.held}
    asked = [gpu for gpu in gpus if claim.memory or gpu.uuid not in held]
    found = occupancy.look(asked, state_dir, library, shares_in(others))
    return {
        gpu.uuid: f"occupied by {(gpu.uuid in held and what.of_strangers) or what}"
        for gpu in gpus
        if (what := found.get(gpu.uuid)) and (gpu.uuid not in held or what.memory + claim.memory > gpu.memory)
    }


class AgentsGrant(NamedTuple):
    """What a Mesos agent has given an executor."""

    whole: int
    """The whole GPUs of the executor's container."""
    shared: Sequence[int] = ()
    """The numbers of the GPUs that the agent offers in shares, and so lets every executor open."""
    share_of: int | None = None
    """The number of the GPU that this task has its share of."""


def granted_by_agent(
    claim: Claim, granted: AgentsGrant, gpus: list[Gpu], state_dir: str, library: str
) -> list[Gpu]:
    """Returns the GPUs that an agent has granted, or raises if any of them is not fit for the task.

    Mesos never says which GPUs it granted; they are those that its cgroup lets the executor open."""
    boards = [gpu for gpu in gpus if not gpu.mig]
    if granted.share_of is not None:
        if not (ours := [gpu for gpu in boards if gpu.index == granted.share_of]):
            raise Failure(
                f"the agent granted a share of GPU {granted.share_of}, which the executor cannot open",
                "Start the agent with the flags that `gpuexec gpus --mesos-shares` prints.",
            )
    else:
        minors = kernel.openable_minors() - {gpu.minor for gpu in boards if gpu.index in granted.shared}
        if len(minors) != granted.whole:
            raise Failure(
                f"the agent granted {granted.whole} GPUs, but the executor can open {len(minors)}",
                "Start the agent with --isolation=filesystem/linux,cgroups/devices,gpu/nvidia.",
            )
        ours = [gpu for gpu in boards if gpu.minor in minors]
        if silent := minors - {gpu.minor for gpu in ours}:
            allocator.check_fit([gpu for gpu in gpus if gpu.minor is None], claim.unmet)
            raise Failure(
                f"the granted GPU {kernel.gpu_node(min(silent))} has a hardware fault: the kernel lacks it",
                "Look for Xid errors in `dmesg` on the agent, and reset or replace the GPU.",
                Cause.GPU_FAULT,
            )
    allocator.check_fit(ours, allocator.large_enough(claim.memory, claim.unmet))
    occupied = _occupied(ours, claim, state_dir, library)
    for gpu in (gpu for gpu in ours if gpu.uuid in occupied):
        remedy = "Run the task again on another GPU, and tell the operator."
        raise Failure(f"the granted {gpu} is {occupied[gpu.uuid]}", remedy, Cause.GPU_FAULT)
    return ours


def accept_from_agent(claim: Claim, granted: list[Gpu], state_dir: str) -> list[Gpu]:
    """Leases a task's part of its container's GPUs. The tasks of a group share those out by their leases."""
    count = claim.request.count or 0
    return Leases(state_dir).take(
        claim.task_id, claim.holder, granted, count, granted=True, memory=claim.memory
    )


def _as_if_leased(pool: allocator.Pool, links: Sequence[Link], leases: Leases) -> list[Gpu]:
    """Chooses GPUs for a dry run, which takes no lease and does not wait."""
    held = leases.holders()
    if len(free := [gpu for gpu in pool.gpus if gpu.uuid not in held]) < pool.needed:
        log.warning("too few GPUs are free now, so this shows the launch as it would be once they are")
        free = list(pool.gpus)
    return allocator.best_connected(free, count=pool.needed, links=links)[: pool.needed]


class _Search:
    """One task's search for free, clean GPUs."""

    def __init__(self, claim: Claim, gpus: list[Gpu], state_dir: str, library: str) -> None:
        self._claim, self._state_dir, self._library = claim, state_dir, library
        self.gpus, self.occupied = gpus, dict[str, str]()

    def pool(self, leasable: Leasable) -> allocator.Pool:
        claim = self._claim
        pool = allocator.eligible(
            claim.request, self.gpus, leasable, claim.unmet, claim.callers, claim.memory
        )
        clean = [gpu for gpu in pool.gpus if gpu.uuid not in self.occupied]
        return allocator.Pool(clean, len(clean)) if claim.request.count is None and clean else pool

    def take(self, leasable: Leasable, *, queue: bool) -> list[Gpu]:
        """Leases GPUs until those that it has leased prove clean. Raises Busy if too few are left."""
        claim = self._claim
        while True:
            pool = self.pool(leasable)
            links = topology.links(pool.gpus) if 1 < pool.needed < len(pool.gpus) else []
            chosen = Leases(self._state_dir).take(
                claim.task_id,
                claim.holder,
                *pool,
                partial(allocator.best_connected, count=pool.needed, links=links),
                queue=queue,
                tenant=claim.tenant,
                memory=claim.memory,
                party=claim.party,
                barred=self.occupied,
            )
            if not (found := _occupied(chosen, claim, self._state_dir, self._library)):
                return chosen
            self.occupied |= found

    def look_again(self, *, at_occupants: bool) -> None:
        # The task that just ended may have left its GPU in quarantine.
        self.gpus = gpu_list.with_new_faults(self.gpus, self._state_dir)
        if at_occupants:
            occupied = [gpu for gpu in self.gpus if gpu.uuid in self.occupied]
            self.occupied = _occupied(occupied, self._claim, self._state_dir, self._library)


def lease_free(
    claim: Claim,
    gpus: list[Gpu],
    *,
    leasable: Callable[[bool], Leasable],
    state_dir: str,
    library: str,
    wait: float,
    recover: Callable[[], object],
) -> list[Gpu]:
    """Leases free GPUs, waiting up to `wait` seconds. `recover` frees the leases of crashed tasks.

    `leasable` gives the config's list of GPUs, and is told whether the task has waited, and so must read it
    anew."""
    leases, deadline = Leases(state_dir), time.monotonic() + wait
    search, allowed = _Search(claim, gpus, state_dir, library), leasable(False)
    if claim.is_dry_run:
        pool = search.pool(allowed)
        return _as_if_leased(pool, topology.links(pool.gpus), leases)
    changes, announced, looked_at = leases.watch() if wait else -1, False, time.monotonic()
    while True:
        try:
            chosen = search.take(allowed, queue=bool(wait))
            break
        except Busy as busy:
            if not wait:
                raise
            if (left := deadline - time.monotonic()) <= 0:
                raise Busy(f"after waiting {wait:g} s, {busy.problem}", "Try a longer --wait.") from busy
            if not announced:
                limit = f" up to {wait:g} s" if wait < LONGEST_SECONDS else ""
                log.warning("waiting%s: %s", limit, busy.problem)
                announced = True
        if wait_readable(changes, min(left, _OCCUPANT_SECONDS if search.occupied else _RECOVERY_SECONDS)):
            os.read(changes, 1 << 16)
        else:
            recover()
        is_due = time.monotonic() >= looked_at + _OCCUPANT_SECONDS
        search.look_again(at_occupants=is_due)
        allowed, looked_at = leasable(True), time.monotonic() if is_due else looked_at
    if claim.request.count is None:
        for gpu in allocator.leasable_gpus(search.gpus, allowed, claim.callers):
            objection = allocator.objection(gpu, claim.unmet)
            why = (
                objection.problem
                if objection
                else gpu.uuid in search.occupied and f"it is {search.occupied[gpu.uuid]}"
            )
            if why and gpu not in chosen and not gpu.mig_enabled:
                log.warning("%s is left out: %s", gpu, why)
    return chosen
