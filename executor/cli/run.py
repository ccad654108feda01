"""`gpuexec run`: a task on this host, with no cluster."""

import argparse
import logging
import os

from executor.cli.job_flags import add_job_flags, duration, job_from
from executor.config import load_config, state_folder
from executor.local_run import LocalRun
from executor.request import TaskRequest
from isolators.errors import Cause

log = logging.getLogger("gpuexec")


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser)
    add = parser.add_argument
    add("--wait", type=duration, default=0.0, metavar="DURATION", help="queue this long for busy GPUs")
    add("--backend", choices=("oci", "host"), help="by default oci with an image, and host without")
    add("--dry-run", action="store_true", help="show what would be mounted, allowed and set")


def main(args: argparse.Namespace) -> int:
    job = job_from(args)
    request = TaskRequest(
        job=job,
        holder=f"`gpuexec run`{f' {job.name!r}' if job.name else ''} (pid {os.getpid()})",
        state_dir=state_folder(),
        backend=args.backend,
        wait=args.wait,
        dry_run=args.dry_run,
    )
    outcome = LocalRun(request, load_config(args.config)).run()
    for note in outcome.notes:
        log.warning("the driver reported %s", note)
    for usage in outcome.gpu_usage:
        log.info("%s", usage)
    log.log(
        logging.INFO if outcome.cause in (Cause.TASK, Cause.KILLED) and not outcome.remedy else logging.ERROR,
        "%s",
        outcome.message,
    )
    return outcome.exit_code
