"""Ends what is left of a task, frees its GPUs, keeps what it wrote and removes the rest.

This is the undoing of a launch. It has four parts, which always run in this order: `end_container`,
`free_gpus`, `keep_files` and `remove_folders`. Each launch step names the parts that undo it. A part goes by
the task's record alone, and accepts a launch that never reached the step.

The work is the same whoever does it: the task's own supervisor, its guard, or a later command's recovery.
Each part can be repeated, so those processes need not take turns.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from executor.backends.choice import backend_of
from executor.job.request import PRIVATE_FOLDER
from executor.state import records
from executor.state.history import UNKILLABLE, History, Summary
from executor.state.records import TaskRecord
from isolators.base import linux, log, storage
from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.errors import Failure
from isolators.leasing.leases import Leases

OWN_PATIENCE = 10.0
_RECOVERY_PATIENCE = 1.0
# The patience for a task that has outlasted a wait before. Every command would otherwise wait for it again.
GLANCE = 0.05
# The launcher shares its supervisor's lock, so the lock comes free only once both have died.
_GUARD_PATIENCE = 60.0


def end_container(state_dir: str, record: TaskRecord, patience: float, *, is_own: bool) -> Failure | None:
    """Kills the task's processes, and removes its cgroups and its Docker containers.

    Returns None once no process is left, and otherwise the reason why one may remain."""
    return backend_of(record).release(state_dir, record, patience, is_own=is_own)


def free_gpus(state_dir: str, task_id: str) -> None:
    """Releases the task's lease. Call it only when no process of the task is left."""
    Leases(state_dir).release(task_id)


def release(state_dir: str, record: TaskRecord, patience: float, *, is_own: bool = False) -> Failure | None:
    """Kills what is left of the task and frees its GPUs, or says why a process may remain.

    `is_own` says that the caller is the process that made the record."""
    if obstacle := end_container(state_dir, record, patience, is_own=is_own):
        return obstacle
    free_gpus(state_dir, record.id)
    return None


def unkillable() -> Failure:
    """Returns the failure that reports a process which has outlasted SIGKILL."""
    return Failure(
        "a process of the task cannot be killed, and any GPUs that it has stay leased until it ends",
        "It is frozen, or stuck in a driver or a network filesystem: look in `dmesg` on its host.",
    )


def mark_unkillable(state_dir: str, task_id: str) -> None:
    """Makes `ps` and `gpus` show the task as one that cannot be killed, until it has been released."""
    with suppress(OSError):
        History(state_dir).mark_unkillable(task_id)
        Leases(state_dir).mark_unkillable(task_id)


def keep_files(state_dir: str, task_id: str, is_witness: bool) -> None:
    """Moves what the task wrote to where it is kept, and closes its entry in the history.

    Raises if the files cannot be kept. The task's folders must then not be removed."""

    def note_loss(summary: Summary) -> None:
        from executor.state.accounts import record_loss

        record_loss(state_dir, summary, is_witness=is_witness)

    from executor.results.gathering import gather
    from executor.results.holdings import Holdings

    gather(state_dir, task_id)
    if (summary := History(state_dir).close(task_id, note_loss)) and summary.is_forgotten:
        Holdings(state_dir, summary).forget()


def remove_folders(state_dir: str, record: TaskRecord) -> None:
    """Removes the task's scratch folder, and then its folder in tasks/, which holds the record."""
    for folder in dict.fromkeys(
        (record.scratch, record.scratch_on_host, records.folder_of(state_dir, record.id))
    ):
        # A damaged record must not aim the removal at anything else.
        if os.path.basename(folder) == record.id:
            storage.remove_tree(folder)
    # An executor that is given no state folder makes one in its sandbox. Nobody will use those images again.
    own = (f"{folder}/{PRIVATE_FOLDER}/state" for folder in (os.path.dirname(record.sandbox), record.sandbox))
    if state_dir in own and not records.live_ids(state_dir):
        storage.remove_tree(state_dir)


def remove_files(state_dir: str, record: TaskRecord, *, is_witness: bool = True) -> None:
    """Keeps what a task wrote, and removes the rest of its files. The task must have been released.

    `is_witness` says that the caller saw the task end just now, so that the time of its end is known."""
    keep_files(state_dir, record.id, is_witness)
    remove_folders(state_dir, record)


def _is_left_to_the_host(record: TaskRecord) -> bool:
    """Whether the task has files in a Mesos sandbox that this process cannot see, so that its record must
    stay for a process on the host.

    After a reboot the record goes anyway, because the host may have no gpuexec, and the agent removes old
    sandboxes itself."""
    in_a_sandbox = os.path.basename(os.path.dirname(record.scratch_on_host)) == PRIVATE_FOLDER
    return in_a_sandbox and not os.path.isdir(record.scratch_on_host) and record.boot_id == linux.boot_id()


def _clean_up(
    state_dir: str,
    task_id: str,
    record: TaskRecord | None,
    patience: float,
    sees_host: bool,
    *,
    is_witness: bool = False,
) -> bool:
    """Cleans up after one crashed task, and returns whether its processes are known to be gone."""
    folder = records.folder_of(state_dir, task_id)
    if record is None:
        # The record comes before anything else, so only a power cut can leave a lease with none.
        free_gpus(state_dir, task_id)
        keep_files(state_dir, task_id, is_witness)
        storage.remove_tree(folder)
        return True
    log.info("cleaning up after %s", record.holder)
    if obstacle := release(
        state_dir, record, GLANCE if History(state_dir).is_unkillable(task_id) else patience
    ):
        mark_unkillable(state_dir, task_id)
        # Every command runs a recovery, so only what the operator can mend is worth a warning each time.
        log.at(log.WARNING if obstacle.remedy else log.INFO, "%s", obstacle)
        return False
    if sees_host or not _is_left_to_the_host(record):
        remove_files(state_dir, record, is_witness=is_witness)
    else:
        keep_files(state_dir, task_id, is_witness)
        for name in ("uses.json", UNKILLABLE):
            storage.remove_file(f"{folder}/{name}")
    return True


def clean_up_after(state_dir: str, task_id: str) -> None:
    """Cleans up after a task once its supervisor has died. The task's guard calls this."""
    if records.supervisor_is_gone(state_dir, task_id, _GUARD_PATIENCE):
        _clean_up(state_dir, task_id, records.read(state_dir, task_id), OWN_PATIENCE, True, is_witness=True)


def needs_recovery(state_dir: str) -> bool:
    """Says whether `recover` has anything to do. Unlike `recover`, this never waits."""
    leases = Leases(state_dir)
    leased = {name.removesuffix(".json") for name in storage.list_folder(leases.folder)}
    live = set(records.live_ids(state_dir))
    if any(records.supervisor_is_gone(state_dir, task_id) for task_id in live):
        return True
    return not all(map(leases.tenant_lives, leased - live))


def recover(state_dir: str, *, sees_host: bool = True) -> None:
    """Cleans up after every crashed task, and releases the leases of other engines' ended containers.

    `sees_host` is False for an executor in its own root filesystem, which cannot see other tasks'
    sandboxes."""
    leases = Leases(state_dir)
    # A task's folder comes before its lease and goes after it, so the leases are listed first.
    leased = {name.removesuffix(".json") for name in storage.list_folder(leases.folder)}
    # A lease with no folder is another engine's container's, or an operator has removed the folder.
    with suppress(storage.LockTimeout):
        for name in leased - set(records.live_ids(state_dir)):
            from executor.state.tenants import AccountedLeases

            AccountedLeases(state_dir, is_witness=False).release_unless_tenant_lives(name, _RECOVERY_PATIENCE)
    crashed = records.crashed_ids(state_dir, _RECOVERY_PATIENCE)
    # A daemon that has not answered for one task would keep us waiting as long for each of its other tasks.
    silent = set()
    for task_id in crashed:
        try:
            record = records.read(state_dir, task_id)
            daemon = record and backend_of(record).daemon
            if daemon not in silent and not _clean_up(
                state_dir, task_id, record, _RECOVERY_PATIENCE, sees_host
            ):
                silent |= {daemon} - {None}
        except (OSError, Failure) as error:
            log.warning("cannot clean up %s: %s", records.folder_of(state_dir, task_id), error)


@contextmanager
def stand_in(state_dir: str, name: str) -> Iterator[TaskRecord]:
    """Makes a record with no task, so that a command can keep stored folders from `gc` as a task does."""
    record = records.new_record(state_dir, storage.random_name(), name, TaskCgroups.none())
    lock = records.store(state_dir, record)
    try:
        yield record
    finally:
        remove_files(state_dir, record)
        os.close(lock)
