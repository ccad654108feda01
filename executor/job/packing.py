"""Reads the secrets and small files that travel in a job, and writes the files out for the task.

The command that takes the job from the user reads them. An executor never reads its own host's files or
variables for a job.
"""

import os
import stat
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from executor import documents
from executor.job.keys.program import CarriedFile
from executor.job.model import Job
from isolators.base.rootfs import Root
from isolators.edits import User
from isolators.errors import EXIT_USAGE, Invalid, describe_os_error

MAX_FILE_BYTES = 512 << 10
_TEXT = "text:"


def secret_text(data: bytes, source: str) -> str:
    """Returns a secret file's text, without the byte order mark and last line end that editors add."""
    try:
        return documents.decode_text(data).rstrip("\n")
    except UnicodeError:
        raise Invalid(f"{source} is not UTF-8 text", "Encode it, such as in base64.", EXIT_USAGE) from None


def _secret(name: str, source: str, environ: Mapping[str, str]) -> str:
    kind, _, where = source.partition(":")
    if kind == "file":
        return secret_text(documents.read_bytes(where), where)
    if kind == "env" and where not in environ:
        raise Invalid(f"the secret {name} comes from ${where}, which is not set", "Export it.", EXIT_USAGE)
    return environ[where] if kind == "env" else where


def as_file(entry: str | CarriedFile) -> CarriedFile:
    if isinstance(entry, CarriedFile):
        return entry
    source, _, path = entry.partition(":")
    try:
        return CarriedFile(source=source, path=path or None)
    except ValueError as error:
        raise Invalid(str(error), "Write a file as SOURCE or SOURCE:PATH.", EXIT_USAGE) from error


def _content(file: CarriedFile) -> bytes:
    return file.base64 or (file.text or "").encode()


def _read(file: CarriedFile) -> CarriedFile:
    if file.source is None:
        return file
    try:
        with open(file.source, "rb") as source:
            content, mode = source.read(MAX_FILE_BYTES + 1), os.fstat(source.fileno()).st_mode
    except OSError as error:
        remedy = "Name a file; a folder goes in the image or a volume."
        raise Invalid(f"cannot carry {describe_os_error(error)}", remedy, EXIT_USAGE) from error
    executable = file.executable or bool(mode & stat.S_IXUSR)
    return CarriedFile(path=file.path or os.path.basename(file.source), base64=content, executable=executable)


def with_files_read(job: Job) -> Job:
    files = tuple(_read(as_file(entry)) for entry in job.files)
    if sum(len(_content(file)) for file in files) > MAX_FILE_BYTES:
        raise Invalid(
            f"the job's files are larger than the limit of {MAX_FILE_BYTES >> 10} KiB",
            "Put large files in the image or a volume.",
            EXIT_USAGE,
        )
    if len({os.path.normpath(file.path or "") for file in files}) < len(files):
        raise Invalid("two of the job's files have one path", "Name one, as SOURCE:PATH.", EXIT_USAGE)
    return replace(job, files=files)


def with_secrets_read(job: Job, environ: Mapping[str, str] = os.environ) -> Job:
    try:
        return replace(
            job, secrets={k: _TEXT + _secret(k, source, environ) for k, source in job.secrets.items()}
        )
    except ValueError as error:
        raise Invalid(str(error), "Check the secret's value.", EXIT_USAGE) from None


def packed(job: Job, environ: Mapping[str, str] = os.environ) -> Job:
    """Returns the job with its files and secrets read, so that they no longer refer to this machine."""
    return with_secrets_read(with_files_read(job), environ)


def _not_packed(what: str) -> Invalid:
    return Invalid(
        f"{what} names a source, and an executor reads none of its host's",
        "Put the content in the job, as `gpuexec submit` and executor.api do.",
    )


def secret_variables(job: Job) -> dict[str, str]:
    for name, source in job.secrets.items():
        if not source.startswith(_TEXT):
            raise _not_packed(f"the secret {name}")
    return {name: source.removeprefix(_TEXT) for name, source in job.secrets.items()}


def write_files(files: Iterable[str | CarriedFile], sandbox: str, owner: User) -> None:
    with Root(sandbox) as root:
        for file in map(as_file, files):
            if file.path is None or file.source is not None:
                raise _not_packed("one of `files`")
            root.write(path := os.path.normpath(file.path), _content(file))
            with root.locate(path, follow=False) as at:
                os.chmod(at.name, 0o755 if file.executable else 0o644, dir_fd=at.folder_fd)
            while path:
                with root.locate(path, follow=False) as at:
                    os.chown(at.name, owner.uid, owner.gid, dir_fd=at.folder_fd, follow_symlinks=False)
                path = os.path.dirname(path)
