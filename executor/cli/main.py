"""Picks the command, and turns every error into one message and an exit code."""

import argparse
import importlib
import signal
import sys
from collections.abc import Collection, Iterable
from typing import NoReturn

from executor import __version__
from isolators.base import log, process
from isolators.base.parser import Parser
from isolators.errors import as_failure

# Each command is a module of this folder, with `configure(parser)` and `main(args)`. Only the module of the
# command that was called is imported.
_COMMANDS = {
    "run": "run a task on this host",
    "submit": "put a job in the queue, for this host or a Mesos cluster",
    "queue": "show everyone's running jobs, and the waiting ones in their order",
    "attach": "follow a job or a task, and fetch results that are missing",
    "retry": "run a submitted job's failed instances again",
    "ps": "list this host's tasks, or submitted jobs",
    "logs": "show what a task has printed",
    "exec": "run a command inside a task",
    "kill": "stop a task or a job",
    "stop": "the same, as Docker spells it",
    "wait": "wait for tasks or jobs to end, and print their exit codes",
    "cp": "copy files out of a task",
    "rm": "remove ended tasks or jobs, with what they have kept",
    "prune": "remove all ended tasks and jobs, or the old ones",
    "gpus": "list or check this host's GPUs, or clear a quarantine",
    "usage": "report the GPU-hours that were held and used",
    "scheduler": "be the team's scheduler, for every user of this machine",
    "observer": "serve a web page of this host's GPUs and tasks",
    "driver": "show, build, verify or remove driver volumes",
    "image": "pull, export, list or remove images",
    "volume": "create, list or remove named volumes",
    "config": "check, show, compare or describe the config",
    "doctor": "check this host, and say what is wrong",
    "cdi": "write a Container Device Interface spec, for Podman, containerd and Docker",
    "bundle": "pack the executor for agents",
    "simulate": "run a command on a simulated GPU host",
    "completion": "print a shell's completion script",
}


class _ParserWithExamples(Parser):
    """A parser whose --help ends with examples. argparse gives each command's parser this class too."""

    def format_help(self) -> str:
        from executor.cli.printing.examples import EXAMPLES

        lines = "".join(f"  {line}\n" for line in EXAMPLES.get(self.prog, ()))
        text = super().format_help()
        return f"{text}\nexamples:\n{lines}" if lines else text


def _common_options(depth: int = 0) -> argparse.ArgumentParser:
    # These options may come before or after a command's name. They have no defaults, because a default after
    # the name would undo a value before it.
    common = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument(
        "--config",
        action="append",
        # With one `dest`, the values after a command's name would replace those before it.
        dest=f"config_at_{depth}",
        metavar="FILE",
        help="the operator's config; a further one is laid over it",
    )
    common.add_argument("--verbose", action="store_true", help="log each decision")
    return common


def add_verb(
    verbs: "argparse._SubParsersAction[argparse.ArgumentParser]", name: str, text: str
) -> argparse.ArgumentParser:
    """Adds a command, or a verb of a command, with the options that all of them share."""
    common = _common_options(depth=len(verbs._prog_prefix.split()))
    return verbs.add_parser(name, help=text, description=text, parents=[common], allow_abbrev=False)


def _command_named(words: list[str]) -> str | None:
    """Returns the first word that is neither an option nor an option's value.

    A search for the commands' names would not do, because an option's value can be spelt like one."""
    if words and words[0] in _COMMANDS:
        return words[0]
    reader = Parser(prog="gpuexec", add_help=False, parents=[_common_options()], allow_abbrev=False)
    reader.add_argument("rest", nargs=argparse.REMAINDER)
    rest = reader.parse_known_args(words)[0].rest
    return rest[0] if rest else None


def _parser(listed: Iterable[str], configured: Collection[str | None]) -> argparse.ArgumentParser:
    """Builds a parser that knows the `listed` commands by name, and the flags of the `configured` ones."""
    parser: argparse.ArgumentParser = _ParserWithExamples(
        prog="gpuexec",
        description="Runs a task in a container with exactly its GPUs and the host's NVIDIA driver.",
        parents=[_common_options()],
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpuexec {__version__}")
    verbs = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name in listed:
        subparser = add_verb(verbs, name, _COMMANDS[name])
        if name in configured:
            importlib.import_module(f"executor.cli.{name}").configure(subparser)
    return parser


def _verbs_of(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    groups = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {name: verb for group in groups for name, verb in group.choices.items()}


def every_parser() -> list[argparse.ArgumentParser]:
    """Returns gpuexec's parser and those of all its commands and verbs, for completion and the man pages."""
    from executor.cli.flags.docker_flags import add_docker_flags

    parsers = [_parser(_COMMANDS, _COMMANDS)]
    add_docker_flags(_verbs_of(parsers[0])["run"])
    for parser in parsers:
        parsers += dict.fromkeys(_verbs_of(parser).values())
    return parsers


def _split_for_run(parser: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Splits `run`'s line into gpuexec's words and the task's command, which may follow an image with no --
    between."""
    from executor.cli.flags.run_words import split_words

    after = 1 + next(i for i, word in enumerate(words) if word == "run" and words[:i][-1:] != ["--config"])
    own, command = split_words(_verbs_of(parser)["run"], words[after:])
    return [*words[:after], *own], command


def _parsed(arguments: list[str]) -> argparse.Namespace:
    # Everything after -- is the task's own, whatever it looks like.
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours, command = arguments[:split], arguments[split + 1 :]
    chosen = _command_named(ours)
    # The other commands' parsers are needed only for --help, and for the error that lists the commands.
    parser = _parser([chosen] if chosen in _COMMANDS and chosen == ours[0] else _COMMANDS, [chosen])
    if chosen == "run":
        ours, command = _split_for_run(parser, arguments)
    elif chosen == "submit":
        from executor.cli.flags.run_words import with_switches_read

        ours = with_switches_read(_verbs_of(parser)["submit"], ours)
    args = parser.parse_args(ours, argparse.Namespace(verbose=False, command=command))
    given = sorted(item for item in vars(args).items() if item[0].startswith("config_at_"))
    args.config = [path for _, paths in given for path in paths]
    return args


def _dispatch(arguments: list[str]) -> int:
    with process.starting_up():
        args = _parsed(arguments)
    log.show_from(log.DEBUG if args.verbose else log.WARNING)
    code = int(importlib.import_module(f"executor.cli.{args.subcommand}").main(args))
    if sys.stdout:
        sys.stdout.flush()
    return code


def exit_code() -> int:
    """Runs the command that `sys.argv` names, reports any error, and returns the exit code."""
    try:
        return _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        failure = as_failure(error, "finish the command")
        if failure is not error:
            log.trace("finish the command", error)
        log.error("%s", failure)
        return failure.exit_code


def main() -> NoReturn:
    process.begin()
    process.end(exit_code())
