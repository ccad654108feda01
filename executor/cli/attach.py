"""`gpuexec attach`: takes over a submitted job."""

import argparse

from executor.cli.submit import add_wait_flag
from executor.config import state_folder
from executor.framework.attachment import Attachment, Mode
from executor.framework.orders import job_to_launch
from executor.framework.record import Jobs
from isolators.errors import EXIT_USAGE, Failure, Invalid


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="an id from `submit --detach` or `ps --jobs`")
    add_wait_flag(parser)


def main(args: argparse.Namespace) -> int:
    if not args.job.startswith("job-"):
        remedy = "For a task of this host, use `gpuexec logs -f` or `gpuexec exec`."
        raise Invalid(f"{args.job!r} is not a submitted job's id", remedy, EXIT_USAGE)
    record, _ = Jobs(state_folder()).find(args.job)
    if not record.attach():
        raise Failure(f"another client is attached to {record.id}", "`gpuexec logs -f` works beside it.")
    launches_more = not (record.progress().is_over or record.is_asked_to_stop)
    job = job_to_launch(record) if launches_more else record.job
    return Attachment(record, job, Mode.FOLLOW, args.wait).run()
