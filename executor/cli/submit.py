"""`gpuexec submit`: a task on a Mesos cluster."""

import argparse

from executor.cli.job_flags import add_job_flags, duration, job_from
from executor.config import load_config
from executor.framework.client import Master
from executor.framework.submission import Submission
from executor.framework.task_builder import Deployment
from isolators.errors import EXIT_USAGE, Invalid


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_flags(parser)
    add = parser.add_argument
    add("--master", metavar="HOST:PORT", help="by default submit.master in the config")
    add("--wait", type=duration, metavar="DURATION", help="give up if no offer fits in this time")
    add("--taskfs", metavar="NAME", help="have the agent provide this image as the task's filesystem")
    add(
        "--executor-image", metavar="NAME", help="run the executor in this image, from `gpuexec bundle image`"
    )
    add("--executor-command", metavar="SHELL", help="what the agent runs; by default gpuexec-executor")


def main(args: argparse.Namespace) -> int:
    job, settings = job_from(args), load_config(args.config).submit
    if not (address := args.master or settings.master):
        raise Invalid(
            "no master is given", "Use --master HOST:PORT, or set submit.master in the config.", EXIT_USAGE
        )
    if job.image and args.taskfs:
        raise Invalid("the job has both an image and --taskfs", "Keep one.", EXIT_USAGE)
    if not (job.image or job.command or job.entrypoint or job.processes):
        raise Invalid(
            "there is no command to run", "Give one after --, or as `command` in the job.", EXIT_USAGE
        )
    deployment = Deployment(
        executor_image=args.executor_image or settings.executor_image,
        executor_command=args.executor_command or settings.executor_command,
        taskfs=args.taskfs,
    )
    return Submission(Master(address), job, deployment, args.wait).run()
