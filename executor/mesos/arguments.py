"""The command line of `gpuexec-executor [FLAGS] [--] [COMMAND...]`.

Frameworks append a task's command to the executor's, so our flags end at the first other word.
"""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from executor import __version__
from executor.aurora.flags import add_thermos_flags
from executor.job import packing
from executor.job.flags import add_job_flags, with_flags
from executor.job.model import Job
from executor.mesos.inheritance import FetchedFiles
from executor.mesos.payloads.model import SOURCE, Payload
from isolators.base.parser import Parser
from isolators.errors import EXIT_USAGE, Invalid


class Arguments(NamedTuple):
    """The executor's command line, split into our flags and the task's command."""

    flags: argparse.Namespace
    command: list[str]
    unknown: list[str]
    """The flags that gpuexec does not know, with any words that may be their values."""
    has_dashes: bool = False
    """Whether `--` came before the command."""

    def refuse_unknown(self, source: str) -> None:
        if self.unknown:
            raise Invalid(
                f"{source} has the flag {self.unknown[0].partition('=')[0]}, which is not known",
                "`gpuexec-executor --help` lists them. Put a command that starts with - after --.",
                EXIT_USAGE,
            )


def _job_parser() -> Parser:
    parser = Parser(
        prog="gpuexec-executor",
        usage="%(prog)s [FLAGS] [--] [COMMAND...]",
        description="What a Mesos agent starts.",
        epilog="example: gpuexec-executor --image ubuntu:24.04 -- nvidia-smi",
        allow_abbrev=False,
        add_help=False,
    )
    add_job_flags(parser)
    parser.add_argument(
        "--inherit",
        action="store_const",
        const=True,
        help="give a JSON job the variables, volumes and files that its framework declared for the executor",
    )
    return parser


def executor_parser() -> Parser:
    parser = _job_parser()
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="the operator's config; a further one is laid over it",
    )
    add_thermos_flags(parser.add_argument_group("Thermos's flags, for Aurora"))
    return parser


def parse_flags_only(words: Sequence[str]) -> Arguments:
    """Reads the words as Thermos would: flags may come anywhere, and no word is a command."""
    flags, unknown = executor_parser().parse_known_args(words)
    return Arguments(flags, [], unknown)


def parse(words: Sequence[str]) -> Arguments:
    parser = executor_parser()
    parser.add_argument("-h", "--help", action="help", help="show this")
    version = f"gpuexec-executor {__version__}, which a Mesos agent starts"
    parser.add_argument("--version", action="version", version=version)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the task's")
    flags, unknown = parser.parse_known_args(words)
    has_dashes = flags.command[:1] == ["--"]
    # After an unknown flag, there is no telling whether the next word is its value or the command.
    return Arguments(flags, [] if unknown else flags.command[has_dashes:], unknown, has_dashes)


def parse_for_payload(words: Sequence[str], payload: Payload) -> Arguments:
    """Reads the executor's words, as strictly as the task's payload calls for.

    One list of flags may serve both Thermos and gpuexec, so stray words do not stop a gpuexec job. With any
    other payload they are refused, because a misspelt --image would run the task on the host."""
    given, has_command = parse(words), bool(payload.job.command or payload.job.processes)
    if payload.is_ours:
        is_stray = given.unknown or (has_command and given.command and not given.has_dashes)
        return parse_flags_only(words) if is_stray else given
    given.refuse_unknown("the executor's command line")
    if given.command and has_command:
        raise Invalid(f"both the executor's arguments and {SOURCE} hold a command", "Keep one.")
    return given


def parse_job_flags(words: Sequence[str]) -> argparse.Namespace:
    """Reads the flags that come in a payload. They may describe the task, but not the executor."""
    flags, unknown = _job_parser().parse_known_args(words)
    Arguments(flags, [], unknown).refuse_unknown("the payload")
    return flags


def with_flags_applied(
    flags: argparse.Namespace,
    job: Job,
    sandbox: str,
    variables: Mapping[str, str],
    fetched: FetchedFiles,
) -> Job:
    """Returns the job with the flags laid over it.

    The flags can name the task's own files and variables, and none of the agent's."""
    flags = argparse.Namespace(**vars(flags) | {"command": []})
    flags.env_file = list(map(fetched.path_of, flags.env_file))
    merged = with_flags(job, flags, sandbox, variables)
    # Only the flags' secrets and files are read. If the job's own name a source, the launch refuses them.
    secrets = {}
    for name, source in merged.secrets.items() - job.secrets.items():
        if source.startswith("file:"):
            source = f"file:{fetched.path_of(source.removeprefix('file:'))}"
        secrets[name] = source
    files = [packing.as_file(file) for file in merged.files[len(job.files) :]]
    for file in files:
        fetched.path_of(file.source or os.curdir)
    read = packing.packed(Job(secrets=secrets, files=tuple(files)), variables)
    return replace(merged, secrets=job.secrets | read.secrets, files=job.files + read.files)
