"""Fills `{{params.NAME}}` in a shell script so that the shell takes the value as text.

A plain word, such as 0.1, is written in its place. Any other value is assigned to a variable at the very
start of the script, where no quote is open, and its place gets a reference to that variable. The script is
read to learn how to quote each reference, so a mistake in that reading puts no value among the script's code.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum

from executor.job.shell_calls import shell_calls
from executor.job.sweeps import PARAM_TEMPLATE, is_plain, variable_of
from isolators.errors import EXIT_USAGE, Invalid

_PARAM = re.compile(PARAM_TEMPLATE)
_PARAM_AFTER_SIGN = re.compile(rf"([\\$]?){PARAM_TEMPLATE}")
_OTHER_TEMPLATE = r"\{\{\s*[\w.\[\]-]{1,200}\s*\}\}"
_WORD_ENDS = " \t\n;&|()<>"
_BEFORE_A_COMMAND = {"!", "{", "if", "then", "elif", "else", "while", "until", "do", "time"}
_BEFORE_A_PROGRAM = r"command|builtin|exec|env|sudo|nohup|-.*|\w+=.*"
# These evaluate their arguments, or join them for another shell.
_EVALUATORS = {"eval", "trap", "alias", "let", "ssh", "watch", "parallel"}
_COMPARISONS = {"-eq", "-ne", "-lt", "-le", "-gt", "-ge"}


def unsafe_place(name: str, place: str) -> Invalid:
    return Invalid(
        f"{{{{params.{name}}}}} stands {place}, where only a plain word can be kept as text",
        "Keep its values to letters, digits and _ . / : + @ % -, or have the program that needs it read "
        f"the variable {variable_of(name)}.",
        EXIT_USAGE,
    )


def _escaped(text: str) -> str:
    """Escapes text for use between backticks, or in an unquoted here-document."""
    return re.sub(r"[$`\\]", r"\\\g<0>", text)


class _Quoting(Enum):
    """The quotes that are open at a place. Each value is the form that a variable's reference takes there."""

    NONE = '"${%s}"'
    DOUBLE = "${%s}"
    SINGLE = "'\"${%s}\"'"


@dataclass
class _Word:
    """A word of a command, and where its output lies among the filler's pieces."""

    start: int
    end: int = 0
    text: str = ""
    """What the shell makes of the word if it `is_literal`. Templates and expansions stay as written."""
    is_literal: bool = True
    param: str | None = None
    """The first parameter in the word whose value is not plain."""


@dataclass
class _Pipeline:
    """What is known of the pipeline that is being read."""

    first_use: int
    """How many references had been made before the pipeline."""
    param_in_input: str | None = None
    """A parameter, not plain, that an earlier command or a here-string may feed to the current command."""
    has_shell: bool = False
    """Whether one of its commands runs its standard input as code."""


@dataclass
class _HereDocument:
    """A here-document that has been announced, and whose lines follow the next line end."""

    delimiter: _Word
    is_quoted: bool
    strips_tabs: bool
    pipeline: _Pipeline


@dataclass
class _Filler:
    """Reads a script once, and copies it to `pieces` with its parameters filled."""

    text: str
    value_of: Callable[[str], str]
    used: list[str]
    """The parameter's name for each reference made so far. All the fillers of one script share this list."""
    at: int = 0
    pieces: list[str] = field(default_factory=list)
    documents: list[_HereDocument] = field(default_factory=list)

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self.text, self.at)

    def _emit(self, piece: str, end: int) -> None:
        """Outputs the piece in place of the text up to `end`."""
        self.pieces.append(piece)
        self.at = end

    def _copy(self, pattern: str) -> str:
        """Copies the text that matches the pattern at the current position to the output, and returns it."""
        if not (match := self._peek(pattern)):
            return ""
        self._emit(match[0], match.end())
        return match[0]

    def _used_since(self, count: int) -> str | None:
        return self.used[count] if len(self.used) > count else None

    @contextmanager
    def _only_plain(self, place: str) -> Iterator[None]:
        count = len(self.used)
        yield
        if name := self._used_since(count):
            raise unsafe_place(name, place)

    def _reference(self, name: str, quoting: _Quoting) -> str:
        if is_plain(value := self.value_of(name)):
            return value
        self.used.append(name)
        return quoting.value % variable_of(name).lower()

    def _filled(self, text: str, quoting: _Quoting) -> str:
        """Fills text in which the shell expands nothing."""
        return _PARAM.sub(lambda match: self._reference(match[1], quoting), text)

    def _pasted(self, text: str) -> str:
        """Returns the text with each value in its place, and no quoting."""
        return _PARAM.sub(lambda match: self.value_of(match[1]), text)

    def _param(self, word: _Word, quoting: _Quoting) -> bool:
        """Fills the parameter that stands here, if one does. No `$` or backslash before it may act on it."""
        if not (match := _PARAM_AFTER_SIGN.match(self.text, self.at)):
            return False
        sign = "" if match[1] == "\\" and quoting is _Quoting.NONE else match[1]
        piece = (sign and f"\\{sign}") + self._reference(match[2], quoting)
        if quoting is _Quoting.NONE and self.text.startswith(("<", ">"), match.end()):
            # A number just before a redirection would name a descriptor.
            piece += "''"
        word.text += sign + match[0].removeprefix(match[1])
        self._emit(piece, match.end())
        return True

    def _single_quoted(self, word: _Word) -> None:
        match = self._peek(r"'([^']*)'?")
        assert match
        word.text += match[1]
        self._emit(self._filled(match[0], _Quoting.SINGLE), match.end())

    def _double_quoted(self, word: _Word) -> None:
        self._copy('"')
        while self.at < len(self.text) and not self._copy('"'):
            self._quoted_part(word, escaped='$`\\"\n')

    def _quoted_part(self, word: _Word, escaped: str) -> None:
        """Reads the next piece of what is in double quotes or in a here-document."""
        if self._param(word, _Quoting.DOUBLE) or self._expansion(word, is_quoted=True):
            return
        if pair := self._copy(f"\\\\[{re.escape(escaped)}]"):
            word.text += pair[1].strip("\n")
        else:
            word.text += self._copy(rf'{_OTHER_TEMPLATE}|[^"$`\\{{}}()\[\]]+|.')

    def _bare_part(self, word: _Word) -> None:
        """Reads the next piece of what is not in quotes."""
        if self._param(word, _Quoting.NONE):
            return
        if quoted := self._peek(r"\$'(?:[^'\\]|\\.)*'"):
            word.is_literal = False
            with self._only_plain("in $'...', which shells read in different ways"):
                self._emit(self._filled(quoted[0], _Quoting.SINGLE), quoted.end())
        elif self._peek("'"):
            self._single_quoted(word)
        elif self._peek('"'):
            self._double_quoted(word)
        elif pair := self._copy(r"\\."):
            word.text += pair[1].strip("\n")
        elif not self._expansion(word, is_quoted=False):
            word.text += self._copy(rf"{_OTHER_TEMPLATE}|[\w/.=-]+|.")

    def _expansion(self, word: _Word, *, is_quoted: bool) -> bool:
        """Reads the expansion or substitution that starts here, if one does."""
        start = self.at
        if self._peek("`"):
            self._backticks(is_quoted)
        elif self._copy(r"\$(?=\(\(|\[)"):
            self._arithmetic()
        elif self._copy(r"\$\("):
            self.commands(is_nested=True)
        elif self._copy(r"\$\{"):
            self._braces(is_quoted)
        elif name := self._peek(r"\$([A-Za-z_][A-Za-z0-9_]*)"):
            # A plain value must not lengthen the variable's name.
            self._emit(f"${{{name[1]}}}" if _PARAM.match(self.text, name.end()) else name[0], name.end())
        elif not self._copy(r"\$[0-9@*#?$!-]"):
            return False
        word.text += self.text[start : self.at]
        word.is_literal = False
        return True

    def _backticks(self, is_quoted: bool) -> None:
        """Reads a command in backticks. The shell removes one level of backslashes, and runs the rest."""
        match = self._peek(r"`((?:[^`\\]|\\.)*)(`?)")
        assert match
        script = re.sub(r'\\([$`\\"])' if is_quoted else r"\\([$`\\])", r"\1", match[1])
        (inner := _Filler(script, self.value_of, self.used)).commands()
        if (filled := "".join(inner.pieces)) == self._pasted(script):
            # Shells differ a little in which backslashes they remove, so these stay as written if they can.
            self._emit(self._pasted(match[0]), match.end())
        else:
            self._emit(f"`{_escaped(filled)}{match[2]}", match.end())

    def _arithmetic(self) -> None:
        """Reads arithmetic to its closing bracket. Only a plain value is safe there, as Bash would run
        others."""
        depth = 0
        with self._only_plain("in arithmetic"):
            while self.at < len(self.text):
                if bracket := self._copy(r"[][()]"):
                    depth += 1 if bracket in "([" else -1
                    if not depth:
                        return
                else:
                    self._quoted_part(_Word(0), escaped="$`\\")

    def _braces(self, is_quoted: bool) -> None:
        """Reads the rest of a `${...}`. A value is safe only as a default or as a pattern to remove."""
        operator = self._copy(r"(?:\w+|[@*])(?::?[-=?+]|[#%])")
        count, inside = len(self.used), _Word(0)
        has_literal_apostrophes = is_quoted and not operator.endswith(("#", "%"))
        while self.at < len(self.text) and not self._copy(r"\}"):
            if not has_literal_apostrophes:
                self._bare_part(inside)
            elif self._peek('"'):
                self._double_quoted(inside)
            elif not self._copy(r"\\\}"):
                self._quoted_part(inside, escaped='$`\\"')
        if not operator and (name := self._used_since(count)):
            raise unsafe_place(name, "in a ${...} as a name, an index, an offset or a replacement")

    def _word(self) -> _Word:
        word, count = _Word(len(self.pieces)), len(self.used)
        while self.at < len(self.text) and self.text[self.at] not in _WORD_ENDS:
            self._bare_part(word)
        word.end, word.param = len(self.pieces), self._used_since(count)
        return word

    def _replace(self, word: _Word, text: str) -> None:
        self.pieces[word.start : word.end] = [text, *[""] * (word.end - word.start - 1)]

    def _redirection(self, operator: str, pipeline: _Pipeline) -> None:
        self._copy(r"[ \t]+")
        start, word = self.at, self._word()
        if operator == "<<<":
            pipeline.param_in_input = pipeline.param_in_input or word.param
        elif operator.startswith("<<") and word.end > word.start:
            if word.param:
                raise unsafe_place(word.param, "in the delimiter of a here-document")
            is_quoted = any(sign in self.text[start : self.at] for sign in "'\"\\")
            self.documents.append(_HereDocument(word, is_quoted, operator == "<<-", pipeline))

    def _here_document(self, document: _HereDocument) -> None:
        """Reads the lines of a here-document, and fills its parameters.

        A document that has a parameter gets a new, unquoted delimiter. So variables are expanded in it, and
        no plain value can end it."""
        tabs = r"\t*" if document.strips_tabs else ""
        # In an unquoted document, a backslash at the end of a line joins the next line to it.
        line = r"[^\n]*\n" if document.is_quoted else r"(?:[^\n\\]|\\.)*\n"
        ended = self._peek(rf"((?:{line})*?){tabs}{re.escape(document.delimiter.text)}(?:\n|\Z)")
        body, end = (ended[1], ended.end()) if ended else (self.text[self.at :], len(self.text))
        if not _PARAM.search(self.text, self.at, end):
            self._emit(self.text[self.at : end], end)
            return
        count = len(self.used)
        inner = _Filler(_escaped(body) if document.is_quoted else body, self.value_of, self.used)
        while inner.at < len(inner.text):
            inner._quoted_part(_Word(0), escaped="$`\\")
        if document.pipeline.has_shell and (name := self._used_since(count)):
            raise unsafe_place(name, "in a here-document that another shell runs")
        body = "".join(inner.pieces)
        # This delimiter is longer than any like it in the document.
        delimiter = max(re.findall(r"GPUEXEC_END_*", body), key=len, default="GPUEXEC_END") + "_"
        self._replace(document.delimiter, delimiter)
        self._emit(f"{body}{delimiter}\n" if ended else body, end)

    def _finish_command(self, words: list[_Word], pipeline: _Pipeline) -> None:
        """Checks a command that has been read whole, in case its program runs an argument or its input as
        code.

        A script for another shell is filled in its turn. Any other such use of a value that is not plain is
        refused."""
        texts = [word.text for word in words]
        program = next((text for text in texts if not re.fullmatch(_BEFORE_A_PROGRAM, text, re.DOTALL)), "")
        program = program.rpartition("/")[2]
        is_test = "[[" in texts or "]]" in texts
        for index, word in enumerate(words):
            if not word.param:
                continue
            if program in _EVALUATORS:
                raise unsafe_place(word.param, f"in the arguments of {program}, which are read as code")
            is_compared = is_test and _COMPARISONS.intersection(texts[max(index - 1, 0) : index + 2])
            if is_compared or re.match(r"\w+\[[^]]*\{\{[^=]*\]\+?=", word.text):
                raise unsafe_place(word.param, "in arithmetic")
        pipeline.has_shell |= program == "ssh"
        for call in shell_calls(list(map(self._pasted, texts))):
            if call.script is None:
                pipeline.has_shell = True
            elif name := (script := words[call.script]).param:
                if not (script.is_literal and call.is_posix):
                    raise unsafe_place(name, f"in a script that the command puts together for {call.program}")
                self._replace(script, shlex.quote(filled_script(script.text, self.value_of)))
        if pipeline.has_shell and pipeline.param_in_input:
            raise unsafe_place(pipeline.param_in_input, "in input that another shell runs")

    def commands(self, *, is_nested: bool = False) -> None:
        """Reads commands to the end of the text or, for a `$(`, to its closing bracket."""
        words, pipeline, opened = list[_Word](), _Pipeline(len(self.used)), list[str]()
        while self.at < len(self.text):
            if self._copy(r"(?:[ \t]|\\\n)+"):
                continue
            if comment := self._peek(r"#[^\n]*"):
                self._emit(_PARAM.sub(r"\1", comment[0]), comment.end())
            elif self._peek(r"\(\("):
                self._arithmetic()
            elif self._copy(r"[<>]\("):
                self.commands(is_nested=True)
            elif redirection := self._copy(r"[0-9]*(?:<<<|<<-?|[<>]&|>[>|]|<>|[<>])"):
                self._redirection(redirection.lstrip("0123456789"), pipeline)
            elif operator := self._copy(r"\|\||\|&?|[;&()\n]"):
                self._finish_command(words, pipeline)
                if operator in ("|", "|&"):
                    pipeline.param_in_input = self._used_since(pipeline.first_use)
                elif words and operator not in "()":
                    pipeline = _Pipeline(len(self.used))
                words = []
                if operator == "\n":
                    while self.documents:
                        self._here_document(self.documents.pop(0))
                    if not pipeline.param_in_input:
                        pipeline.first_use = len(self.used)
                elif operator == "(":
                    opened.append(operator)
                elif operator == ")" and opened[-1:] == ["("]:
                    opened.pop()
                elif operator == ")" and is_nested and not opened:
                    return
            else:
                start, word = self.at, self._word()
                keyword = "" if words else self.text[start : self.at]
                # The bracket after a pattern of a `case` closes nothing.
                if keyword == "case":
                    opened.append(keyword)
                elif keyword == "esac" and opened[-1:] == ["case"]:
                    opened.pop()
                if keyword not in _BEFORE_A_COMMAND:
                    words.append(word)
        self._finish_command(words, pipeline)


def filled_script(script: str, value_of: Callable[[str], str]) -> str:
    """Returns the script with its parameters filled in. `value_of` gives a parameter's value by its name.

    Raises Invalid where a value cannot be kept as text."""
    if not (first := _PARAM.search(script)):
        return script
    filler = _Filler(script, value_of, [])
    try:
        filler.commands()
    except RecursionError:
        problem = f"the shell command that holds {first[0]} nests too deep to be filled in"
        raise Invalid(problem, "Move some of it to a file.", EXIT_USAGE) from None
    # What is left would be filled in later with no quoting. A line end within the braces can cause that.
    if missed := _PARAM.search(filled := "".join(filler.pieces)):
        problem = f"{{{{params.{missed[1]}}}}} is split between two parts of a shell command"
        raise Invalid(problem, "Write it on one line.", EXIT_USAGE)
    assignments = ""
    for name in dict.fromkeys(filler.used):
        # Braces are kept apart, or a value such as {{hostname}} would later be filled in as a template.
        quoted = re.sub(r"\{(?=\{)", "{''", shlex.quote(value_of(name)))
        assignments += f"export {variable_of(name).lower()}={quoted}; "
    return assignments + filled
