"""Which certificates a pull trusts and presents."""

import glob
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from executor.config.images import ImageSettings
from isolators.errors import Failure, describe_os_error

_FOLDERS = ("/etc/docker/certs.d", "/etc/containers/certs.d")
_loaded_ahead: list[ssl.SSLContext] = []


@contextmanager
def loading_system_cas() -> Iterator[None]:
    """Loads the system's CAs for the next context while the block runs, since that takes some 25 ms.

    The block must not fork, because the child could inherit one of OpenSSL's locks."""
    (loader := threading.Thread(target=lambda: _loaded_ahead.append(ssl.create_default_context()))).start()
    try:
        yield
    finally:
        loader.join()


def _with_system_cas() -> ssl.SSLContext:
    try:
        return _loaded_ahead.pop()
    except IndexError:
        return ssl.create_default_context()


def _engines_files(host: str, ending: str) -> list[str]:
    return [path for top in _FOLDERS for path in sorted(glob.glob(f"{top}/{glob.escape(host)}/*{ending}"))]


def _load(path: str, load: Callable[[str], None], remedy: str) -> None:
    try:
        load(path)
    except OSError as error:
        raise Failure(f"cannot load {path}: {describe_os_error(error)}", remedy) from error


def context_for(hosts: Iterable[str], settings: ImageSettings) -> ssl.SSLContext:
    """Returns a TLS context that trusts the system's CAs and those of all these hosts.

    If several of the hosts have a client certificate, the last is presented."""
    context = _with_system_cas()
    # As in other engines, a CA from a plain `openssl req -x509` will do, and so will an intermediate CA.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    for host in dict.fromkeys(hosts):
        own = settings.registries.get(host)
        for path in filter(None, (own.ca_file if own else None, *_engines_files(host, ".crt"))):
            _load(path, context.load_verify_locations, "It must be a PEM file.")
        for path in _engines_files(host, ".cert")[:1]:
            key = f"{path.removesuffix('.cert')}.key"
            # With no password, OpenSSL would ask the terminal for one.
            load = partial(context.load_cert_chain, keyfile=key, password="")
            _load(path, load, f"It must be a PEM file, with its unencrypted key in {key}.")
    return context
