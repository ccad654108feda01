"""The credentials that gpuexec shows to masters and agents, and the TLS settings that check them."""

import base64
import os
import ssl

from executor import documents
from executor.job.packing import secret_text
from executor.scheduler.store.records import Destination, Login
from isolators.errors import EXIT_USAGE, Invalid


def _credential_in(path: str) -> tuple[str, str]:
    """Reads a principal and its secret from a file in either of Mesos's formats: JSON, or two words."""
    text = secret_text(documents.read_bytes(path), path).strip()
    words: list[object] = [*text.split(None, 1)]
    if text.startswith("{"):
        table = documents.parse(text.encode(), "json", path)
        words = [table.get("principal"), table.get("secret")]
    if len(words) != 2 or None in words or "\n" in str(words[1]):
        raise Invalid(
            f"{path} does not hold one credential",
            'Write it as {"principal": "NAME", "secret": "SECRET"}, or as the two words.',
            EXIT_USAGE,
        )
    return str(words[0]), str(words[1])


def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        problem = f"cannot read the certificates in {ca_file}: {error.strerror}"
        raise Invalid(problem, "Name a PEM file.", EXIT_USAGE) from error


class Access:
    """The credentials and TLS settings for calls to one cluster."""

    def __init__(self, destination: Destination, login: Login | None = None) -> None:
        """The destination's credential comes first, then `login`, which is by default this process's own."""
        login = login or Login.of(os.environ)
        self.principal, secret = login.principal, login.secret
        if destination.credential:
            self.principal, secret = _credential_in(destination.credential)
        if secret and not self.principal:
            raise Invalid("GPUEXEC_SECRET is set without GPUEXEC_PRINCIPAL", "Set both.", EXIT_USAGE)
        pair = base64.b64encode(os.fsencode(f"{self.principal}:{secret}")).decode()
        self.headers = {"Authorization": f"Basic {pair}"} if secret else {}
        is_tls = destination.tls or destination.ca_file
        self.tls = _tls_context(destination.ca_file) if is_tls else None
