"""Works out what a shell script does if it only sets variables, without running it. No I/O."""

import re
from collections.abc import Mapping

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BETWEEN = re.compile(r"(?:[ \t\n]|#[^\n]*)*+")
_EXPORT = re.compile(r"export[ \t]+")
_TARGET = re.compile(rf"({_NAME})(=?)")
_BLANKS = re.compile(r"[ \t]*")
_REFERENCE = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})(\}}|:?[-+]))")
_LITERAL = re.compile(r"[\w/.,:=@%+*?#!^\[\]-]+")
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_MAX_DEPTH = 16
_MAX_VALUE = 128 << 10


class _NeedsAShell(Exception):
    pass


class _Script:
    def __init__(self, text: str, variables: Mapping[str, str]) -> None:
        self._text, self._at = text, 0
        self.variables, self.exported = dict(variables), set(variables)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _next(self) -> str:
        if self._at == len(self._text):
            raise _NeedsAShell
        self._at += 1
        return self._text[self._at - 1]

    def _expansion(self, reference: re.Match[str], is_quoted: bool, depth: int) -> str:
        value, operator = self.variables.get(name := reference[1] or reference[2]), reference[3]
        # Only the task knows these variables, so what refers to them must be worked out there.
        if value is None and name in ("HOME", "PWD", "USER", "HOSTNAME"):
            raise _NeedsAShell
        if operator in (None, "}"):
            return value or ""
        other = self._word("}", is_quoted, depth + 1)
        self._next()
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return other if is_set else ""
        return (value or "") if is_set else other

    def _part(self, is_quoted: bool, depth: int) -> str:
        if reference := self._take(_REFERENCE):
            return self._expansion(reference, is_quoted, depth)
        if literal := self._take(_LITERAL):
            return literal[0]
        if not is_quoted and (quoted := self._take(_SINGLE_QUOTED)):
            return quoted[1]
        if (character := self._next()) == '"':
            inside = self._word('"', True, depth + 1)
            self._next()
            return inside
        if character == "\\":
            escaped = self._next()
            if is_quoted and escaped not in '$`"\\\n':
                return character + escaped
            return escaped.strip("\n")
        if character in "$`" or not is_quoted:
            raise _NeedsAShell
        return character

    def _word(self, ends: str, is_quoted: bool, depth: int) -> str:
        word = ""
        while self._text[self._at : self._at + 1] not in ends:
            if depth > _MAX_DEPTH or len(word := word + self._part(is_quoted, depth)) > _MAX_VALUE:
                raise _NeedsAShell
        return word

    def _statement(self) -> None:
        if self._text.startswith(";", self._at):
            raise _NeedsAShell
        exports, before = self._take(_EXPORT), dict[str, str]()
        while self._text[self._at : self._at + 1] not in "\n;#":
            if (target := self._take(_TARGET)) is None or not (exports or target[2]):
                raise _NeedsAShell
            if target[2]:
                # `export` expands all its words before it sets any.
                (before if exports else self.variables)[target[1]] = self._word(" \t\n;", False, 0)
            if exports:
                self.exported.add(target[1])
            self._take(_BLANKS)
        self.variables |= before
        if self._text.startswith(";", self._at):
            self._at += 1

    def run(self) -> None:
        while self._take(_BETWEEN) and self._at < len(self._text):
            self._statement()


def evaluate(script: str, variables: Mapping[str, str]) -> dict[str, str] | None:
    """Returns the environment that a script would leave, or None if it does more than set variables."""
    try:
        (shell := _Script(script, variables)).run()
    except _NeedsAShell:
        return None
    return {name: value for name, value in shell.variables.items() if name in shell.exported}
