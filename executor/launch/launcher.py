"""Turns a request into a started container, by running the steps in steps/ in order.

This runs in a child of the supervisor, so it may block, be killed at any point, and change its own
namespaces. What it imports is gone when the task runs.
"""

import os
import signal

from executor.config import Config
from executor.job.request import TaskRequest
from executor.launch.steps import Launch
from executor.state.records import TaskRecord
from isolators.base.child import Send
from isolators.base.storage import list_folder
from isolators.filesystem import INFINIBAND


def _uses_rdma(request: TaskRequest) -> bool:
    if request.job.rdma != "auto":
        return request.job.rdma != "none"
    return bool(request.job.gpus and (os.path.isdir(INFINIBAND) or list_folder("/sys/class/infiniband")))


def plan(request: TaskRequest, config: Config) -> dict[str, bool]:
    """Lists every step in order, by the name of its file in steps/, and says whether this task uses it."""
    job, starts = request.job, not request.dry_run
    network = job.network_under(config.filesystem.network)
    checks = {"backend": True, "plugins": bool(config.isolators), "policy": request.confinement is not None}
    if request.only_fetches:
        return checks | {"prefetch": True}
    return checks | {
        "image": True,
        "command": True,
        "root": True,
        "user": True,
        "sandbox": True,
        "code": job.project is not None,
        "files": bool(job.files),
        "environment": True,
        "volumes": True,
        "output": request.has_output,
        # These three come before the lease, so that a task holds no GPU while it waits or is refused.
        "resume": bool(job.resume),
        "network": network == "private" or job.has_own_names or (network == "none" and bool(job.publish)),
        "rdma": _uses_rdma(request),
        "gpus": True,
        "edits": True,
        "mount_points": request.submitter is not None,
        "dry_run": not starts,
        "start": starts,
        "hold_resume": starts and bool(job.resume),
        "connect": starts and network == "private",
        "note_writes": starts and request.keeps_files,
    }


def launch(
    request: TaskRequest,
    config: Config,
    record: TaskRecord,
    lifeline: int,
    lock_socket: int | None,
    send: Send,
) -> None:
    """Sets the container up, sends `Launched`, and waits to be killed. A launch that starts none returns."""
    # All are imported before any runs, because gpuexec may be upgraded while a step waits.
    steps = [
        __import__(f"executor.launch.steps.{name}", fromlist=["run"])
        for name, is_used in plan(request, config).items()
        if is_used
    ]
    state = Launch(request, config, record, lifeline, lock_socket)
    for step in steps:
        step.run(state)
    if not request.starts:
        return
    send(state.launched)
    # The supervisor takes hold of this process's namespaces, and then kills it.
    while True:
        signal.pause()
