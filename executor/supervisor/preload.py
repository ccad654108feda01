"""Imports, before a task starts, what its supervisor and the children that it forks will need later.

By then an upgrade may have replaced the package, or removed it for a moment. The standard library is not
replaced, so it can wait. Children share these pages, and need not import the same again.
"""

from importlib import import_module

from executor.config import Config
from executor.job.model import Job
from executor.state.records import TaskRecord


def preload(job: Job, config: Config, record: TaskRecord) -> None:
    needs = {
        "isolators.gpu.monitor": job.gpus,
        "kazoo.client": job.announce and config.announcer.ensemble,
        "executor.backends.rootless.ending": record.rootless,
        "executor.backends.docker.leftovers": record.backend == "docker",
        "executor.backends.docker.engine": record.backend == "docker",
    }
    for module, is_needed in needs.items():
        if is_needed:
            import_module(module)
