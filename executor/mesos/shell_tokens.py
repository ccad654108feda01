"""Splits a shell line into words and operators, and notes what a shell would do to each word."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(?:#[^\n]*)?")
_REDIRECTION = re.compile(r"[0-9]*[<>]&[0-9-]|[0-9]*(?:<<<|<<-?|[<>]&|>[>|]|<>|[<>])|&>")
_OPERATOR = re.compile(r"&&|\|\||;;|[;&|()\n]")
_ESCAPED = re.compile(r"\\.?|'[^']*'?", re.DOTALL)
_BACKTICKS = re.compile(r"`(?:[^`\\]|\\.)*+`?", re.DOTALL)
_WORD_ENDS = " \t\n;&|()<>"
_OPENERS, _CLOSERS = ("{", "if", "for", "while", "until", "case"), ("}", "fi", "done", "esac")
_BEFORE_A_COMMAND = ("{", "!", "if", "then", "elif", "else", "while", "until", "do")


class Kind(Enum):
    WORD = "word"
    REDIRECTION = "redirection"
    OPERATOR = "operator"


class Expansion(Enum):
    VARIABLE = "variable"
    """A variable is filled in. Arithmetic and `~` count too, as they read nothing but variables."""
    PATTERN = "pattern"
    COMMAND = "command"


class Token(NamedTuple):
    """A word or an operator as it is written, with its quotes."""

    kind: Kind
    text: str
    start: int
    expansions: frozenset[Expansion] = frozenset()

    @property
    def unquoted(self) -> str:
        """The word as the shell would pass it on, provided that it has no expansions."""
        parts = re.findall(r"""'([^']*)'|"((?:\\.|[^"\\])*+)"|\\\n|\\?(.)""", self.text, re.DOTALL)
        return "".join(
            single + re.sub(r'\\(?:\n|([$`"\\]))', r"\1", double) + bare for single, double, bare in parts
        )


def _word_at(line: str, start: int) -> Token:
    # `closers` holds the character that ends each quote or bracket that is open, innermost last.
    at, closers, found = start, list[str](), set[Expansion]()
    while at < len(line) and (closers or line[at] not in _WORD_ENDS):
        char, end = line[at], at + 1
        is_quoted = closers[-1:] == ['"'] or closers[-2:] == ['"', "}"]
        if closers[-1:] == [char]:
            closers.pop()
        elif (char == "\\" or not is_quoted) and (escaped := _ESCAPED.match(line, at)):
            end = escaped.end()
        elif backticks := _BACKTICKS.match(line, at):
            found.add(Expansion.COMMAND)
            end = backticks.end()
        elif char == '"':
            closers.append(char)
        elif line.startswith(("$(", "${"), at):
            is_command = line[at + 1] == "(" and not line.startswith("$((", at)
            found.add(Expansion.COMMAND if is_command else Expansion.VARIABLE)
            closers.append(")" if line[at + 1] == "(" else "}")
            end = at + 2
        elif char == "$" or (char == "~" and at == start):
            found.add(Expansion.VARIABLE)
            end += line.startswith(("?", "*"), end)
        elif char == "(" and closers[-1:] == [")"]:
            closers.append(")")
        elif not closers and (char in "*?" or re.match(r"\[[^\s;&|]+\]", line[at:])):
            found.add(Expansion.PATTERN)
        at = end
    return Token(Kind.WORD, line[start:at], start, frozenset(found))


def tokens_of(line: str) -> Iterator[Token]:
    """Yields the line's tokens, without comments. A here-document's lines come as if they were commands."""
    at = 0
    while (blanks := _BLANKS.match(line, at)) and (at := blanks.end()) < len(line):
        if redirection := _REDIRECTION.match(line, at):
            token = Token(Kind.REDIRECTION, redirection[0], at)
        elif operator := _OPERATOR.match(line, at):
            token = Token(Kind.OPERATOR, operator[0], at)
        else:
            token = _word_at(line, at)
        yield token
        at += len(token.text)


def ends_in_background(rest: Sequence[Token]) -> bool:
    """Whether a lone `&` puts a command in the background, given the tokens that follow that command. In
    `a && b & c` it does so to both a and b."""
    opened, is_command_next, is_continued = list[str](), False, False
    for token in rest:
        text, is_operator = token.text, token.kind is Kind.OPERATOR
        if is_operator and not opened and (text in ("&", ";") or (text == "\n" and not is_continued)):
            return text == "&"
        if text == "(" or (is_command_next and text in _OPENERS):
            opened.append(text)
        elif (text == ")" and opened[-1:] == ["("]) or (is_command_next and opened and text in _CLOSERS):
            opened.pop()
        is_command_next = is_operator or (is_command_next and text in _BEFORE_A_COMMAND)
        is_continued = text in ("&&", "||", "|") or (is_continued and text == "\n")
    return False
