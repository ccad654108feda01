"""The single file's first steps in Python: it completes what its script unpacked, and starts a command."""

import errno
import os
import sys
from typing import NoReturn

from isolators.base import process

LINKS = "links.json"
"""For each program to relink, its loader and then its libraries, all as paths in the unpacked folder."""
CERTIFICATES = "certificates.pem"
CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_TEMPORARY = "temporary"


def _home() -> str:
    return os.path.dirname(os.path.dirname(sys.prefix))


def finish(final: str) -> None:
    """Makes the unpacked folder ready to be used as `final`, and moves it there. One that is there already
    is for this process alone."""
    import json
    from pathlib import Path

    from executor.packaging.relink import relinked

    work = Path(_home())
    for name, paths in json.loads((work / LINKS).read_bytes()).items():
        loader, *libraries = (final + path for path in paths)
        (program := Path(f"{work}{name}")).write_bytes(relinked(program.read_bytes(), loader, libraries))
    (work / "place").write_bytes(os.fsencode(final) + b"\n")
    if work == Path(final):
        (work / _TEMPORARY).touch()
        return
    try:
        work.rename(final)
    except OSError as error:
        # Another executor was quicker.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


def start() -> NoReturn:
    """The first argument is the name that the file was called by."""
    del sys.argv[0]
    if os.path.exists(f"{_home()}/{_TEMPORARY}"):
        import atexit

        from isolators.base.storage import remove_tree

        # A usage error or --help exits in Python's own way.
        atexit.register(remove_tree, _home())
        process.last_steps.append(lambda: remove_tree(_home()))
    if "SSL_CERT_FILE" not in os.environ:
        # OpenSSL looks where the machine that built it kept them. No task or program inherits this.
        os.putenv("SSL_CERT_FILE", next(filter(os.path.isfile, CA_BUNDLES), f"{_home()}/{CERTIFICATES}"))
    if os.path.basename(sys.argv[0]) == "gpuexec":
        from executor.cli.main import main
    else:
        from executor.mesos.main import main
    main()
