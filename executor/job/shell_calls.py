"""Finds the shells that a command's words start, and which of those words they read as code."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_POSIX_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "mksh", "zsh", "$SHELL", "${SHELL}", "$BASH"}
_OTHER_SHELLS = {"csh", "tcsh", "fish"}
# Each of these takes a user or a file, and hands what follows -c to a shell.
_STARTERS = {"su", "runuser", "sg", "flock"}
_SHELL_OPTION_WITH_VALUE = r"[-+][A-Za-z]*[oO]|--rcfile|--init-file"
_STARTER_OPTION_WITH_VALUE = r"-[sgGwE]|--shell|--group|--timeout"


class ShellCall(NamedTuple):
    """A shell that runs the word at the index `script`, or its standard input if that is None."""

    program: str
    script: int | None

    @property
    def is_posix(self) -> bool:
        return self.program not in _OTHER_SHELLS


def _after_shell(words: Sequence[str], at: int) -> tuple[int, str]:
    """Returns the index of a shell's first operand, and the letters of the options before it."""
    letters = ""
    while at < len(words) and words[at].startswith(("-", "+")):
        word, at = words[at], at + 1
        if word in ("-", "--"):
            break
        if not word.startswith("--"):
            letters += word[1:]
        if re.fullmatch(_SHELL_OPTION_WITH_VALUE, word):
            at += 1
    return at, letters


def _after_starter(words: Sequence[str], at: int) -> tuple[int, bool]:
    """Returns the index at which the program's own words end, and whether the word there is a script."""
    has_operand = False
    while at < len(words) and words[at] != "--":
        if re.fullmatch(r"-[a-z]*c|--command", words[at]):
            return at + 1, True
        if re.fullmatch(_STARTER_OPTION_WITH_VALUE, words[at]):
            at += 1
        elif not words[at].startswith("-"):
            if has_operand:
                break
            has_operand = True
        at += 1
    return at, False


def shell_calls(words: Sequence[str]) -> Iterator[ShellCall]:
    """Yields each shell that the words start.

    Every word is tried, since programs such as env, sudo and mpirun may come before a shell."""
    at = 0
    while at < len(words):
        program, at, has_script = os.path.basename(words[at]), at + 1, False
        if program in _POSIX_SHELLS or program in _OTHER_SHELLS:
            at, letters = _after_shell(words, at)
            has_script = "c" in letters
            if not has_script and (at >= len(words) or "s" in letters):
                yield ShellCall(program, None)
        elif program in _STARTERS:
            at, has_script = _after_starter(words, at)
        if has_script and at < len(words):
            yield ShellCall(program, at)
            at += 1
