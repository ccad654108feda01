"""Fills parameters in those parts of a job's commands that a shell reads."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from executor.job.keys.program import Command
from executor.job.shell_calls import shell_calls
from executor.job.shell_script import filled_script, unsafe_place
from executor.job.sweeps import PARAM_TEMPLATE, VARIABLE_PREFIX, is_plain
from isolators.errors import EXIT_USAGE, Invalid


def with_scripts_filled(
    command: Command, entrypoint: Sequence[str], value_of: Callable[[str], str]
) -> Command:
    """Fills a command string, or the scripts among a command's words. Other words keep their templates."""

    def check_plain(word: str, place: str) -> None:
        for name in re.findall(PARAM_TEMPLATE, word):
            if not is_plain(value_of(name)):
                raise unsafe_place(name, place)

    if isinstance(command, str):
        return filled_script(command, value_of)
    words = [*entrypoint, *command]
    # A parameter may itself name the shell.
    as_run = [
        *entrypoint,
        *(re.sub(PARAM_TEMPLATE, lambda match: value_of(match[1]), word) for word in command),
    ]
    if as_run and os.path.basename(as_run[0]) == "ssh":
        check_plain(" ".join(command), "in the arguments of ssh, which are read as code")
    for call in shell_calls(as_run):
        if call.script is None or call.script < len(entrypoint):
            continue
        if call.is_posix:
            words[call.script] = filled_script(words[call.script], value_of)
        else:
            check_plain(words[call.script], f"in a script for {call.program}")
    return tuple(words[len(entrypoint) :])


def check_image_entrypoint(entrypoint: Sequence[str], argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Refuses a command that only the image's ENTRYPOINT, such as `bash -c`, makes a script. The image is
    read after the parameters are filled in, so their values are in that script as code."""
    known = {len(entrypoint) + call.script for call in shell_calls(argv) if call.script is not None}
    words = [*entrypoint, *argv]
    for call in shell_calls(words):
        if call.script is None or call.script < len(entrypoint) or call.script in known:
            continue
        for variable, value in env.items():
            if (
                variable.startswith(VARIABLE_PREFIX)
                and value
                and not is_plain(value)
                and value in words[call.script]
            ):
                raise Invalid(
                    f"the image's ENTRYPOINT has {call.program} run the command, and with it the value of "
                    f"the parameter {variable.removeprefix(VARIABLE_PREFIX).lower()!r}, as code",
                    f'Name the shell in the job\'s `entrypoint`, or write "${variable}" in the command.',
                    EXIT_USAGE,
                )
