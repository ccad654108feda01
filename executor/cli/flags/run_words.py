"""Finds where `run`'s own words end and the task's command begins.

In Docker's form, the first word that is no flag names the image. All that follows is the task's, however much
it looks like gpuexec's flags.
"""

import argparse
import os
from collections.abc import Iterator

from executor import documents
from isolators.errors import EXIT_USAGE, Invalid

_ARCHIVES = ".tar", ".tgz", ".tar.gz", ".tar.zst", ".tar.xz", ".tar.bz2", ".oci", ".sif", ".sqsh"


def _is_job_file(word: str) -> bool:
    """Says whether a word names a job file rather than an image.

    A small file with an unknown ending counts as a job file, so that the error says what is wrong with it."""
    if documents.syntax_of(word):
        return True
    is_file = "." in word and os.path.isfile(word) and not word.lower().endswith(_ARCHIVES)
    return is_file and os.path.getsize(word) <= documents.MAX_BYTES


class _Flags:
    """Reads flags as the parser knows them. To save start-up time, Docker's rare flags are added to the
    parser only when an unknown flag or --help is met."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parser, self._has_all = parser, False

    def _takes_value(self, name: str) -> bool:
        known = self._parser._option_string_actions
        if (name not in known or name in ("-h", "--help")) and not self._has_all:
            from executor.cli.flags.docker_flags import add_docker_flags

            add_docker_flags(self._parser)
            self._has_all = True
        if name not in known:
            from executor.cli.flags.docker_flags import refusal

            raise refusal(name)
        return known[name].nargs != 0

    def read(self, word: str, rest: list[str]) -> Iterator[str]:
        """Yields each flag in the word joined to its value, which may be taken from `rest`."""
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            yield from self._joined(name, value if equals else None, rest)
            return
        for place, letter in enumerate(word[1:], 2):
            name, tail = f"-{letter}", word[place:]
            if letter == "h" and (tail or (rest and not rest[0].startswith("-"))):
                name = "--hostname"
            if self._takes_value(name) or tail.startswith("="):
                yield from self._joined(name, tail.removeprefix("=") if tail else None, rest)
                return
            yield name

    def _joined(self, name: str, value: str | None, rest: list[str]) -> Iterator[str]:
        if not self._takes_value(name):
            if value is None or self._truth(name, value):
                yield name
            elif (opposite := f"--no-{name[2:]}") in self._parser._option_string_actions:
                yield opposite
        elif value is None and rest[:1] in ([], ["--"]):
            yield name
        else:
            yield f"{name}={rest.pop(0) if value is None else value}"

    def _truth(self, name: str, value: str) -> bool:
        from executor.cli.flags.docker_flags import truth_of

        return truth_of(name, value)


def with_switches_read(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """Returns `submit`'s words with each switch that has a value, such as --init=false, read as `run`
    does."""
    flags, read = _Flags(parser), list[str]()
    for word in words:
        name, equals, _ = word.partition("=")
        action = parser._option_string_actions.get(name)
        read += (
            flags.read(word, [])
            if equals and action and action.nargs == 0 and action.dest != "help"
            else [word]
        )
    return read


def split_words(parser: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words for the parser, with the image as --image, and the task's command."""
    flags, ours, rest, has_job = _Flags(parser), list[str](), list(words), False
    while rest and (word := rest.pop(0)) != "--":
        if word.startswith("-") and word != "-":
            ours += flags.read(word, rest)
        elif has_job or _is_job_file(word):
            has_job = True
            ours.append(word)
        elif any(flag.startswith("--image=") for flag in ours):
            raise Invalid(
                f"{word!r} is not a job file, and --image has named the image",
                "Put the command after --, or leave out the word --image.",
                EXIT_USAGE,
            )
        else:
            return [*ours, f"--image={word}"], rest[1:] if rest[:1] == ["--"] else rest
    return ours, rest
