"""Keeps a task's command inside the task, when it is part of the shell line that started the executor.

The agent's shell reads that line before the executor does, with the agent's files and outside any container.
The line's text is in the ExecutorInfo, so the executor can tell what that shell has done with it.
"""

import os
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple, NoReturn

from executor.mesos.shell_tokens import Expansion, Kind, Token, ends_in_background, tokens_of
from isolators.errors import EXIT_USAGE, Invalid, brief

_REMEDY = (
    "Write the command as sh -c '...'. Or name no executor, on an agent that has gpuexec as its command "
    "executor."
)


def _takes_value(word: str | None) -> bool:
    return re.fullmatch(r"--?\w[\w-]*", word or "") is not None


class Call(NamedTuple):
    """The part of the line that follows the name of the executor's program."""

    line: str
    arguments: list[Token]
    """The executor's words and redirections."""
    rest: list[Token]
    """The tokens that follow the executor's arguments, from the first operator on."""

    @classmethod
    def after(cls, line: str, position: int) -> "Call":
        tokens = [token for token in tokens_of(line) if token.start >= position]
        arguments = list(takewhile(lambda token: token.kind is not Kind.OPERATOR, tokens))
        return cls(line, arguments, tokens[len(arguments) :])

    @property
    def has_more_commands(self) -> bool:
        return any(token.kind is not Kind.OPERATOR for token in self.rest)

    def command_start(self, flag_count: int, command: Sequence[str]) -> int | None:
        """Returns the index in `arguments` of the command's first word.

        The executor got `flag_count` words of flags, and then `command`. The result is None where expansions
        have changed the number of words too much to tell."""
        texts = [None if token.expansions else token.unquoted for token in self.arguments]
        # An expansion in a flag's value makes one word, but one in the place of a flag may make any number.
        has_countable_flags = all(
            token.kind is Kind.WORD and (not token.expansions or token.text[0] == "-" or _takes_value(before))
            for before, token in zip([None, *texts], self.arguments[:flag_count], strict=False)
        )
        if has_countable_flags and flag_count < len(texts) and texts[flag_count] in (None, command[0]):
            return flag_count
        if "--" in texts[:-1] and "--" not in command:
            return texts.index("--") + 1
        return texts.index(command[0]) if command[0] in texts else None


def refuse(what: str) -> NoReturn:
    raise Invalid(f"the agent's shell {what}", _REMEDY, EXIT_USAGE)


def _refuse_pattern(token: Token) -> NoReturn:
    refuse(f"has matched {brief(token.text, 80)} against files outside the task")


def check_stays_inside(call: Call, words: Sequence[str], first: int = 0) -> None:
    """Refuses what the agent's shell runs, opens or matches itself. `words` are those that the executor got.
    The arguments before `first` are not judged."""
    if call.rest and call.rest[0].text == "|":
        refuse("runs what follows the command's | outside the task")
    if ends_in_background(call.rest):
        refuse("runs what follows the command's & outside the task")
    for token in call.arguments[first:]:
        if Expansion.COMMAND in token.expansions:
            refuse(f"has run {brief(token.text, 80)} outside the task")
        # A pattern that matches nothing, such as a URL with a query, reaches the executor as it is written.
        if token.expansions == {Expansion.PATTERN} and token.unquoted not in words:
            _refuse_pattern(token)
        # The task writes to the executor's own stdout and stderr, so joining those two has the right effect.
        joins_outputs = re.fullmatch(r"[12]?>&[12]", token.text) and not call.has_more_commands
        if token.kind is Kind.REDIRECTION and not joins_outputs:
            refuse(f"has applied the command's {token.text} outside the task")


def _find_call(line: str, program: str, first_word: str) -> Call | None:
    """Finds where the line starts the executor.

    The last place that fits is taken, because a line may copy or prepare the program before it runs it."""
    ends = [
        token.start + len(token.text)
        for token, following in pairwise(tokens_of(line))
        if os.path.basename(token.unquoted) == os.path.basename(program)
        and (following.expansions or following.unquoted == first_word)
    ]
    return Call.after(line, ends[-1]) if ends else None


def _check_leading_redirections(call: Call) -> None:
    """Refuses a redirection that stands before the executor's name, since it acts as one after it would."""
    before = [token for token in tokens_of(call.line) if token.start < call.arguments[0].start]
    for token in takewhile(lambda token: token.kind is not Kind.OPERATOR, reversed(before)):
        if token.kind is Kind.REDIRECTION:
            refuse(f"has applied the command's {token.text} outside the task")


def check_line(line: str, program: str, words: Sequence[str], command: Sequence[str]) -> None:
    """Refuses a line in which the agent's shell acts on the task's command. Marathon's has its own check.

    `words` are those that the executor got, and `command` is the end of them. Whoever wrote the line meant it
    for the agent's shell, so its variables, and all that comes before the command, are left to that shell."""
    if (call := _find_call(line, program, words[0])) is None:
        return
    _check_leading_redirections(call)
    first = call.command_start(len(words) - len(command), command) or 0
    check_stays_inside(call, words, first)
    for token in call.arguments[first:]:
        if {Expansion.PATTERN, Expansion.VARIABLE} <= token.expansions:
            _refuse_pattern(token)
    if call.has_more_commands:
        refuse(f"has ended the task's command at {call.rest[0].text!r}, and the rest is not part of the task")
