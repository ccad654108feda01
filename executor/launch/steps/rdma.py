"""Readies the RDMA isolator, and refuses a job that demands RDMA devices which it cannot have.

The devices are chosen in the `edits` step, once the task's GPUs are known.
"""

from executor import cleanup
from executor.launch import own_rights
from executor.launch.steps import Launch
from isolators.base.cgroups.host_cgroups import can_open
from isolators.rdma.isolator import RdmaIsolator

UNDONE_BY = (cleanup.remove_folders,)
"""The isolator writes the task's listings for /sys in the scratch folder."""


def run(launch: Launch) -> None:
    job, settings, submitter = launch.job, launch.config.filesystem, launch.request.submitter

    def is_open_to_user(node: str) -> bool:
        return submitter is None or own_rights.holds_for(submitter, lambda: can_open(node))

    network, scratch = job.network_under(settings.network), f"{launch.record.scratch}/rdma"
    launch.rdma = isolator = RdmaIsolator(job.rdma, settings.rdma, network, scratch, is_open_to_user)
    isolator.check()
