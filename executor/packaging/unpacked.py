"""Completes the folder that single_file.sh has unpacked. This is the first Python that the script runs.

Relinking a program points it at the loader and libraries in that folder, so that it needs none of the host's.
"""

import errno
import os
import sys

LINKS = "links.json"
"""The file that lists each program to relink, with its loader and libraries, all relative to `home()`."""
CERTIFICATES = "certificates.pem"
CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
TEMPORARY = "temporary"


def home() -> str:
    """Returns the unpacked folder that this Python runs from."""
    return os.path.dirname(os.path.dirname(sys.prefix))


def finish(final: str) -> None:
    """Relinks the unpacked programs for the path `final`, and moves the unpacked folder there.

    If the folder is `final` already, it could not be put in a lasting place, and is marked as temporary."""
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
        # Another executor has put its copy there first, and that copy serves.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
