"""`gpuexec submit`: a job on a Mesos cluster."""

import argparse
import os
import re

from executor.config import load_config, state_folder
from executor.config.submit import SubmitSettings
from executor.framework import leader
from executor.framework.access import Access, Destination
from executor.framework.attachment import Attachment, Mode
from executor.framework.orders import new_order
from executor.framework.record import Jobs
from executor.framework.task_builder import Deployment, check_submittable, demand_of
from executor.job import packing
from executor.job.flags import add_job_arguments, duration, job_from
from isolators.errors import EXIT_USAGE, Invalid


def add_wait_flag(parser: argparse.ArgumentParser) -> None:
    text = "give up after this long with nothing running and no offer that fits"
    parser.add_argument("--wait", type=duration, metavar="DURATION", help=text)


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add_wait_flag(parser)
    add = parser.add_argument
    add(
        "--master",
        metavar="HOST:PORT|zk://...",
        help="by default GPUEXEC_MASTER, else submit.master in the config",
    )
    add("--role", help="the role to ask for offers in; by default *")
    add("--credential", metavar="FILE", help="a principal and its secret")
    add("--tls", action="store_true", help="use HTTPS with the masters and agents")
    add("--ca-file", metavar="FILE", help="the authority that signed their certificates")
    add("--instances", metavar="N", help="run it this many times, as room allows")
    add("--gang", action="store_const", const=True, help="start all instances together, or none")
    add("--retries", metavar="N", help="how often a failed instance or gang runs again")
    add("--constraint", dest="constraints", action="append", default=[], metavar="ATTRIBUTE=VALUE")
    add("--placement", metavar="pack|spread")
    add("-d", "--detach", action="store_true", help="print the job's id once it has started, and leave")
    add("--dry-run", action="store_true", help="show what would be asked for, and submit nothing")
    add("--taskfs", metavar="NAME", help="have the agent provide this image as the task's filesystem")
    add(
        "--executor-image", metavar="NAME", help="run the executor in this image, from `gpuexec bundle image`"
    )
    add("--executor-command", metavar="SHELL", help="what the agent runs; by default gpuexec-executor")


def _destination(args: argparse.Namespace, settings: SubmitSettings) -> Destination:
    def path(chosen: str | None) -> str | None:
        return chosen and os.path.abspath(os.path.expanduser(chosen))

    if not (address := args.master or os.environ.get("GPUEXEC_MASTER") or settings.master):
        raise Invalid(
            "no master is given", "Use --master HOST:PORT, or set submit.master in the config.", EXIT_USAGE
        )
    if re.search(r"[\x00-\x20\x7f]", role := args.role or settings.role):
        raise Invalid(f"{role!r} is not a role", "A role has no spaces.", EXIT_USAGE)
    master, is_https = leader.normalized(address)
    return Destination(
        master=master,
        role=role,
        credential=path(args.credential or settings.credential),
        tls=args.tls or settings.tls or is_https,
        ca_file=path(args.ca_file or settings.ca_file),
    )


def main(args: argparse.Namespace) -> int:
    job, config = packing.with_files_read(job_from(args)), load_config(args.config)
    destination = _destination(args, config.submit)
    deployment = Deployment(
        executor_image=args.executor_image or config.submit.executor_image,
        executor_command=args.executor_command or config.submit.executor_command,
        taskfs=args.taskfs,
    )
    # Whatever can be refused is, before anything is recorded.
    check_submittable(with_secrets := packing.with_secrets_read(job), deployment)
    job.warning()
    principal = Access(destination).principal
    if args.dry_run:
        from executor.framework.wording import describe

        print(describe(job, demand_of(job), destination, principal, deployment))
        return 0
    (jobs := Jobs(state_folder())).prune(config.history)
    record = jobs.create(new_order(job, args.job[0] if args.job else None, destination, deployment))
    attachment = Attachment(record, with_secrets, Mode.DETACH if args.detach else Mode.FOLLOW, args.wait)
    try:
        return attachment.run()
    finally:
        if args.detach and attachment.progress.has_launched:
            print(record.id)
