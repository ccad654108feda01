"""The flags that `run` and `submit` share for bringing work in and results out."""

import argparse
import os

from msgspec.structs import replace

from executor.config import state_folder
from executor.job import sweeps, templates
from executor.job.keys.program import OUTPUT_FOLDER, Code
from executor.job.model import Job
from isolators.base import log
from isolators.base.paths import is_within
from isolators.errors import EXIT_USAGE, Invalid, describe_os_error
from isolators.filesystem import SANDBOX_PATH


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


def _code(job: Job, args: argparse.Namespace) -> Code | None:
    """Returns the code to send. What the job leaves out stays out whatever the flags say, and so does the
    --output folder, which may hold earlier results."""
    code = job.project
    if not (source := args.code or (code and code.source)):
        return code
    without = (*(code.left_out if code else ()), *([args.output] if args.output else ()))
    return Code(source=source, without=without or None)


def _check_bare_names(job: Job, *, is_submitted: bool) -> None:
    """Refuses a volume whose name could mean either a folder or a named volume.

    `submit` cannot see which volumes the agents have, so it also says which meaning it has taken."""
    from executor.state.volumes import Volumes

    Volumes(state_folder()).check_unambiguous(job.volumes)
    for volume in job.volumes:
        if is_submitted and volume.bare_name:
            log.warning(
                "%s is taken for %s, and not for a named volume. %s",
                volume.bare_name,
                volume.host_path,
                volume.both_spellings,
            )


def _check_output_is_its_own(job: Job) -> None:
    """Refuses a job whose results --output would miss, since it copies only the sandbox's own output
    folder."""
    mounts = *(volume.container_path for volume in job.volumes), *(tmpfs.path for tmpfs in job.tmpfs)
    if "GPUEXEC_OUTPUT" in job.env or any(
        is_within(path, f"{SANDBOX_PATH}/{OUTPUT_FOLDER}") for path in mounts
    ):
        problem = "--output would miss the results, because the job sets GPUEXEC_OUTPUT or has a mount there"
        raise Invalid(problem, "Leave out one of the two.", EXIT_USAGE)


def with_project(job: Job, args: argparse.Namespace) -> Job:
    """Returns the job as --code, --resume and --param change it, with instances for each set of its
    `params`."""
    if args.output:
        _check_output_is_its_own(job)
    try:
        params = sweeps.crossed(job.params, sweeps.grid_of(args.param)) if args.param else job.params
        job = replace(job, code=_code(job, args), resume=args.resume or job.resume, params=params)
        job = replace(job, instances=job.instances * sweeps.size_of(params))
    except ValueError as error:
        raise Invalid(str(error), "Correct the flags or the job.", EXIT_USAGE) from error
    # A mistyped name, or a value that cannot be kept as text, is refused before any instance runs.
    templates.with_values(job, sweeps.hardest_values(job.params))
    if any(volume.bare_name for volume in job.volumes):
        _check_bare_names(job, is_submitted=args.subcommand == "submit")
    return job


def make_output_folder(path: str | None) -> None:
    """Makes the --output folder before the task starts, so that no result is made which cannot be
    delivered."""
    try:
        if path:
            os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise Invalid(
            f"cannot use --output: {describe_os_error(error)}", "Name a folder.", EXIT_USAGE
        ) from error
    if path and not os.access(path, os.W_OK | os.X_OK):
        raise Invalid(f"you may not write to {path}", "Name another folder for --output.", EXIT_USAGE)
