"""The flags that `run` and `submit` share for bringing work in and results out."""

import argparse
import os

from msgspec.structs import replace

from executor.job import sweeps, templates
from executor.job.model import Job
from executor.job.parts import Code
from isolators.errors import EXIT_USAGE, Invalid, describe_os_error


def _path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return os.path.abspath(os.path.expanduser(text))


def add_project_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--code", type=_path, metavar="DIR", help="send this folder, less what Git ignores, and start in it")
    add("--output", type=_path, metavar="DIR", help="fetch what the task writes to $GPUEXEC_OUTPUT")
    add(
        "--resume",
        type=_path,
        metavar="DIR",
        help="shared storage, with a $GPUEXEC_RESUME for each name and values",
    )
    add(
        "--param",
        action="append",
        default=[],
        metavar="K=V1,V2",
        help="an instance for each value of {{params.K}}",
    )


def with_project(job: Job, args: argparse.Namespace) -> Job:
    """The job as those flags change it, with an instance for each set of its `params`."""
    try:
        params = sweeps.crossed(job.params, sweeps.grid_of(args.param)) if args.param else job.params
        job = replace(job, code=args.code or job.code, resume=args.resume or job.resume, params=params)
        job = replace(job, instances=job.instances * sweeps.size_of(params))
    except ValueError as error:
        raise Invalid(str(error), "Correct the flags or the job.", EXIT_USAGE) from error
    # A mistyped name is refused before anything runs.
    templates.with_params(job)
    if args.output and (code := job.project) and code.source:
        job = replace(job, code=Code(source=code.source, without=args.output))
    return job


def make_output_folder(path: str | None) -> None:
    """Before the work, so that no result is made which cannot be delivered."""
    try:
        if path:
            os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise Invalid(
            f"cannot use --output: {describe_os_error(error)}", "Name a folder.", EXIT_USAGE
        ) from error
    if path and not os.access(path, os.W_OK | os.X_OK):
        raise Invalid(f"you may not write to {path}", "Name another folder for --output.", EXIT_USAGE)
