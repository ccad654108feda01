"""Puts other engines' containers in the ledger. All that gpuexec knows of such a container is its lease."""

import time

from executor.job.owner import Owner
from executor.state.ledger import Entry, Ledger
from executor.state.usage import GpuUse, Use
from isolators.base import linux, storage
from isolators.leasing.leases import Leases
from isolators.leasing.record import Lease


def entry_of(lease: Lease, ended: float, *, estimated: bool) -> Entry:
    assert lease.tenant
    return Entry(
        id=lease.task_id,
        name=lease.tenant.container or lease.holder,
        owner=Owner.of_another_engine(),
        driver=lease.tenant.driver or None,
        created=lease.since,
        started=lease.since,
        ended=ended,
        state="ended",
        cause="unknown",
        usage=Use(max(ended - lease.since, 0), gpus=list(map(GpuUse, lease.held)), estimated=estimated),
    )


class AccountedLeases(Leases):
    """Leases that add a line to the ledger when they release the lease of another engine's container.

    `is_witness` says that the caller is told of a container's end as it happens, as a hook is."""

    def __init__(self, state_dir: str, *, is_witness: bool) -> None:
        super().__init__(state_dir)
        self._ledger, self._is_witness = Ledger(state_dir), is_witness

    def release(self, task_id: str) -> None:
        if (lease := storage.read_record(self._path(task_id), Lease)) and lease.tenant and lease.held:
            is_this_boot = lease.tenant.process.boot_id == linux.boot_id()
            # A container from before the boot had ended by then.
            ended = time.time() - (0 if is_this_boot else time.clock_gettime(time.CLOCK_BOOTTIME))
            self._ledger.add_once(entry_of(lease, ended, estimated=not (self._is_witness and is_this_boot)))
        super().release(task_id)
