"""The single file's first step in Python: it completes what its script has unpacked."""

import errno
import os
import sys

LINKS = "links.json"
"""For each program to relink, its loader and then its libraries, all as paths in the unpacked folder."""
CERTIFICATES = "certificates.pem"
CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
TEMPORARY = "temporary"


def home() -> str:
    return os.path.dirname(os.path.dirname(sys.prefix))


def finish(final: str) -> None:
    """Makes the unpacked folder ready to be used as `final`, and moves it there. One that is there already
    is for this process alone."""
    import json
    from pathlib import Path

    from executor.packaging.relink import relinked

    work = Path(home())
    for name, paths in json.loads((work / LINKS).read_bytes()).items():
        loader, *libraries = (final + path for path in paths)
        program = Path(f"{work}{name}")
        program.write_bytes(relinked(program.read_bytes(), loader, libraries))
    (work / "place").write_bytes(os.fsencode(final) + b"\n")
    if work == Path(final):
        (work / TEMPORARY).touch()
        return
    try:
        work.rename(final)
    except OSError as error:
        # Another executor was quicker.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
