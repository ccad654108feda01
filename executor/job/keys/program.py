"""The job keys that say what runs: the image, the command, its variables, and the user's own files."""

import re
from typing import Literal

from isolators.contract import Settings

VERSION = 1
CODE_FOLDER, OUTPUT_FOLDER = "code", "output"
"""The folders of a task's sandbox that hold its project's code and its results."""
Command = str | tuple[str, ...]
PullPolicy = Literal["missing", "always", "never"]


class RegistryAuth(Settings, frozen=True):
    username: str
    password: str


class CarriedFile(Settings, frozen=True, omit_defaults=True):
    """A file for the task's sandbox. `run` or `submit` reads `source` into `base64` before the launch."""

    path: str | None = None
    source: str | None = None
    text: str | None = None
    base64: bytes | None = None
    executable: bool = False

    def __post_init__(self) -> None:
        if [self.source, self.text, self.base64].count(None) != 2 or not (self.path or self.source):
            raise ValueError("a file needs a `source`, or a `path` with `text` or `base64`")
        names = (self.path or "").split("/")
        if self.path is not None and (not names[0] or ".." in names or names[-1] in ("", ".")):
            raise ValueError(f"{self.path[:80]!r} is not a file's path relative to the sandbox")


class Code(Settings, frozen=True, omit_defaults=True):
    """A project folder for the task to start in.

    The user gives `source`. Before a job travels, `submit` turns that into `base64`, `archive` or `image`."""

    source: str | None = None
    without: str | tuple[str, ...] | None = None
    """The folders in `source` that are left out."""
    base64: bytes | None = None
    archive: str | None = None
    """The path of a tar.gz on shared storage."""
    digest: str | None = None
    image: str | None = None
    """The reference of an image in a registry, whose only layer holds the folder."""

    def __post_init__(self) -> None:
        forms = [form for form in (self.source, self.base64, self.archive, self.image) if form is not None]
        if len(forms) != 1 or not forms[0]:
            raise ValueError("`code` needs a folder, or one of `source`, `base64`, `archive` and `image`")

    @property
    def left_out(self) -> tuple[str, ...]:
        paths = (self.without,) if isinstance(self.without, str) else self.without or ()
        return tuple(path for path in paths if path)


class ProgramKeys(Settings, frozen=True):
    version: int = VERSION
    name: str | None = None
    image: str | None = None
    pull: PullPolicy | None = None
    registry_auth: RegistryAuth | None = None
    command: Command | None = None
    entrypoint: Command | None = None
    workdir: str | None = None
    env: dict[str, str] = {}  # noqa: RUF012
    secrets: dict[str, str] = {}  # noqa: RUF012
    inherit: bool = False

    files: tuple[str | CarriedFile, ...] = ()
    code: str | Code | None = None
    resume: str | None = None
    resume_key: str | None = None

    def _check_program(self) -> None:
        if self.image is not None and not self.image.strip():
            raise ValueError("`image` is empty")
        if isinstance(self.command, str) and not self.command.strip():
            raise ValueError("`command` is empty")
        if any(not name or "=" in name for name in (*self.env, *self.secrets)):
            raise ValueError("a name in `env` or `secrets` is empty or holds `=`")
        if not all(source.startswith(("env:", "file:", "text:")) for source in self.secrets.values()):
            raise ValueError("each of `secrets` must be env:NAME, file:PATH or text:VALUE")
        if self.workdir is not None and not self.workdir.startswith("/"):
            raise ValueError(f"`workdir` must be an absolute path, not {self.workdir!r}")

    def _check_project(self) -> None:
        if "" in (self.code, self.resume):
            raise ValueError("`code` or `resume` is empty")
        if self.resume_key is not None and not re.fullmatch(r"\w[\w.-]{0,127}", self.resume_key):
            raise ValueError("`resume_key` names a folder, so it takes only letters, digits, _, - and .")

    @property
    def project(self) -> Code | None:
        """The job's `code` as a table, even if the user wrote only a folder."""
        return Code(source=self.code) if isinstance(self.code, str) else self.code


def check_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(f"version {version} is unknown to this gpuexec, which reads version {VERSION}")


def names_squashfs(reference: str) -> bool:
    """Whether the image reference is the path of a squashfs file.

    A registry's tag may end in `.sif` too, so a reference with a colon counts only if it starts like a
    path."""
    is_path = reference.startswith(("/", ".")) or ":" not in reference
    return is_path and reference.lower().endswith((".sqsh", ".sif", ".sqfs", ".squashfs"))


def is_local_image(reference: str) -> bool:
    """Whether the image reference is a path, and not a name in a registry."""
    return reference.startswith(("/", ".")) or reference.lower().endswith(".tar") or names_squashfs(reference)


def argv_of(command: Command) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
