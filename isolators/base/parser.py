"""argparse, with gpuexec's errors."""

import argparse
import os
from functools import partial
from typing import Any, NoReturn

from isolators.errors import EXIT_USAGE, Invalid


class Parser(argparse.ArgumentParser):
    """An argument parser that reports bad usage as gpuexec reports any other error."""

    def __init__(self, **options: Any) -> None:
        # Left to find the width itself, argparse imports shutil, and with it every compression library.
        columns = (os.get_terminal_size().columns if os.isatty(1) else 0) or 80
        super().__init__(formatter_class=partial(argparse.HelpFormatter, width=columns - 2), **options)

    def error(self, message: str) -> NoReturn:
        raise Invalid(message, f"See `{self.prog} --help`.", EXIT_USAGE)
