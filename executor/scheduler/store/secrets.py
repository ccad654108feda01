"""Takes a job's secrets out of it, finds them again, and seals them while the job waits."""

import hashlib
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.job import packing
from executor.job.model import Job
from executor.scheduler.store.records import Origin, Secrets
from isolators.base import storage
from isolators.errors import EXIT_USAGE, Failure, Invalid

T = TypeVar("T")

_TEXT, _AUTH = "text:", "registry_auth"
_KEY_BYTES, _NONCE_BYTES, _CHECK_BYTES = 32, 16, 16


def origin_of(job: Job, job_file: str | None, output: str | None) -> Origin:
    sources = {name: source for name, source in job.secrets.items() if not source.startswith(_TEXT)}
    withheld = [f"secrets.{name}" for name in job.secrets if name not in sources]
    withheld += [_AUTH] if job.registry_auth else []
    job_file = job_file and os.path.abspath(job_file)
    return Origin(output=output, job_file=job_file, sources=sources, withheld=withheld)


def without_secrets(job: Job) -> Job:
    return replace(job, secrets={}, registry_auth=None)


def with_secrets(job: Job, secrets: Secrets) -> Job:
    values = {name: _TEXT + value for name, value in secrets.values.items()}
    try:
        return replace(job, secrets=values, registry_auth=secrets.registry_auth)
    except ValueError as error:
        raise Invalid(str(error), "Check the secret's value.", EXIT_USAGE) from None


def secrets_of(job: Job, environ: Mapping[str, str] = os.environ) -> Secrets:
    """Reads a job's secrets from the variables and files that it names."""
    return Secrets(packing.secret_variables(packing.with_secrets_read(job, environ)), job.registry_auth)


def read_again(origin: Origin, environ: Mapping[str, str] = os.environ) -> Secrets:
    """Reads a submitted job's secrets from where they first came."""
    sources, auth = dict(origin.sources), None
    if origin.withheld:
        assert origin.job_file
        written = documents.convert(documents.read(origin.job_file), Job, origin.job_file)
        for key in origin.withheld:
            source = written.secrets.get(name := key.removeprefix("secrets."), "")
            if not (written.registry_auth if key == _AUTH else source.startswith(_TEXT)):
                remedy = "Put it back: gpuexec keeps no secret past a job's end or a reboot."
                raise Invalid(f"{origin.job_file} no longer holds `{key}`", remedy, EXIT_USAGE)
            if key == _AUTH:
                auth = written.registry_auth
            else:
                sources[name] = source
    return secrets_of(Job(secrets=sources, registry_auth=auth), environ)


class Seal:
    """Encrypts secrets under a key that is kept in memory, in a file of a tmpfs.

    The key outlasts the scheduler, but is in no copy of the state folder, and is gone after a reboot. The
    cipher is SHAKE-256 of the key and a random nonce, used as a key stream. Its first bytes are stored as
    they are, to tell whether a key is the right one."""

    def __init__(self, name: str) -> None:
        """`name` is a random word that is stored with the secrets, and names the key's file."""
        self._path = f"{'/run' if os.geteuid() == 0 else '/dev/shm'}/gpuexec-{name}.key"
        self._key: bytes | None = None
        with (
            suppress(OSError),
            open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file,
        ):
            # Anyone can make a file in /dev/shm, and a key that another user has put there is no secret.
            found = os.fstat(file.fileno())
            if found.st_uid == os.geteuid() and stat.S_ISREG(found.st_mode) and found.st_size == _KEY_BYTES:
                self._key = file.read()

    def _own_key(self) -> bytes:
        if self._key is None:
            key = os.urandom(_KEY_BYTES)
            try:
                storage.remove_file(self._path)
                with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(key)
            except OSError as error:
                problem = f"cannot keep the key for the job's secrets in {self._path}: {error.strerror}"
                raise Failure(problem, "Make room there, or remove the file.") from error
            self._key = key
        return self._key

    @staticmethod
    def _cipher(key: bytes, nonce: bytes, data: bytes) -> bytes:
        stream = hashlib.shake_256(key + nonce).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))

    def sealed(self, value: object) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher(self._own_key(), nonce, bytes(_CHECK_BYTES) + msgspec.json.encode(value))

    def opened(self, sealed: bytes | None, kind: type[T]) -> T | None:
        """Returns what was sealed, or None if nothing was or its key is gone."""
        if not sealed or self._key is None:
            return None
        data = self._cipher(self._key, sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:])
        return None if any(data[:_CHECK_BYTES]) else msgspec.json.decode(data[_CHECK_BYTES:], type=kind)

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)
        self._key = None
