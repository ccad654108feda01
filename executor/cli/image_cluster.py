"""`gpuexec image pull --master`: has a cluster's agents store images ahead of their jobs."""

import argparse

from executor import documents
from executor.cli.cluster import destination_from
from executor.config import Config
from executor.framework import warming
from executor.framework.master_api import Master
from executor.framework.task_builder import Deployment
from executor.images.resolve import stored_name
from executor.job.files import anchored
from executor.job.model import Job
from isolators.base import log
from isolators.errors import EXIT_LAUNCH_FAILED, one_line

_WAIT_SECONDS = 60.0


def _job(reference: str, args: argparse.Namespace) -> Job:
    # A bad name is refused here, and not by every agent.
    stored_name(reference)
    keys = {"name": "image-pull", "image": reference, "pull": "always", "entrypoint": list(warming.COMMAND)}
    keys_of_flags = {"user": args.user, "constraints": args.constraints}
    given = {key: value for key, value in keys_of_flags.items() if value}
    return anchored(documents.convert({**keys, "memory": "256m", **given}, Job, "the flags"), ".")


def pull(args: argparse.Namespace, config: Config) -> int:
    """Prints a line for each agent as it is done. One that fails does not stop the others."""
    destination, code = destination_from(args, config.submit), 0
    deployment = Deployment(
        executor_image=args.executor_image or config.submit.executor_image,
        executor_command=args.executor_command or config.submit.executor_command,
    )
    for job in [_job(reference, args) for reference in args.images]:
        agents = warming.fitting_agents(master := Master(destination), job, args.gpus or 0)
        wait = _WAIT_SECONDS if args.wait is None else args.wait
        for hostname, _, problem in warming.warm(master, job, deployment, agents, destination.role, wait):
            if problem:
                log.error("%s", one_line(f"{hostname}: {problem}"))
                code = EXIT_LAUNCH_FAILED
            else:
                print(one_line(f"{hostname} has {job.image}"), flush=True)
    return code
