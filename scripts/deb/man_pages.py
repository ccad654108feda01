"""Makes a man page for each program, command and verb, from its parser."""

import argparse

from argparse_manpage.manpage import Manpage

from executor import __version__
from executor.cli.main import every_parser
from executor.cli.printing.examples import EXAMPLES
from executor.mesos.arguments import executor_parser

_FILES = r""".TP
.I /etc/gpuexec/config.toml\fR, \fP/etc/gpuexec/config.d/
The operator's config.
.TP
.I /usr/share/doc/gpuexec/
The manual, and configs to start from."""


def _page(parser: argparse.ArgumentParser) -> str:
    page = Manpage(parser)
    page.prog, page.source, page.manual = parser.prog.replace(" ", "-"), f"gpuexec {__version__}", "gpuexec"
    page.description = (parser.description or "").rstrip(".")
    if lines := EXAMPLES.get(parser.prog):
        page.add_section("examples", "=", "\n".join([".nf", *lines, ".fi"]).replace("-", r"\-"))
    page.add_section("files", "=", _FILES)
    return str(page)


def man_pages() -> dict[str, str]:
    return {parser.prog.replace(" ", "-"): _page(parser) for parser in (*every_parser(), executor_parser())}
