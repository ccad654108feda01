"""A job: what to run. A job file, the flags and a TaskInfo's `data` all become a `Job`.

The keys themselves are in keys/, with one file for each concern.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from executor.job.keys.program import check_version
from executor.job.keys.scheduling import SchedulingKeys
from isolators.base.volumes import Tmpfs, Volume

# The kernel's limit on one argument or variable.
_MAX_TEXT = (128 << 10) - 1


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Struct):
        value = [getattr(value, name) for name in value.__struct_fields__]
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str | Volume | Tmpfs):
        yield str(value)


def _check_text(text: str, key: str) -> None:
    """Refuses text that cannot be an argument or a variable. The error omits it, as it may be a secret."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"`{key}` is not UTF-8 text") from error
    if "\0" in text:
        raise ValueError(f"`{key}` holds a NUL character")
    if size > _MAX_TEXT:
        raise ValueError(f"an entry of `{key}` is longer than the kernel's limit of 128 KiB")


class Job(SchedulingKeys, frozen=True, omit_defaults=True):
    """What to run, in which image and with which resources. docs/reference.md explains each key."""

    def __post_init__(self) -> None:
        check_version(self.version)
        self._check_processes()
        self._check_scheduling()
        self._check_project()
        self._check_network()
        self._check_privileges()
        self._check_texts()
        self._check_program()
        self._check_devices()
        self._check_resources()
        self._check_rdma()
        self._check_stopping()
        self._check_init()

    def _check_init(self) -> None:
        if not self.init and (self.processes or self.restart != "no"):
            raise ValueError(
                "with `init` false the container ends with its one command, so the job can have neither "
                "`processes` nor `restart`"
            )

    def _check_texts(self) -> None:
        for key, value in zip(self.__struct_fields__, astuple(self), strict=True):
            for text in _texts(value) if value else ():
                _check_text(text, key)

    def __repr__(self) -> str:
        """Shows only a few keys, because frameworks log their jobs and a job may hold secrets."""
        return f"Job(name={self.name!r}, image={self.image!r}, command={self.command!r}, ...)"
