"""The entry point that the single file's script calls. The file's name decides which program starts."""

import os
import sys
from typing import NoReturn

from executor.packaging.unpacked import CA_BUNDLES, CERTIFICATES, TEMPORARY, home
from isolators.base import process, storage


def start() -> NoReturn:
    """Runs the command line if the file was called `gpuexec`, and otherwise the executor.

    The script passes the name that the file was called by as the first argument."""
    del sys.argv[0]
    process.begin()
    if "SSL_CERT_FILE" not in os.environ:
        # The bundled OpenSSL looks for certificates where the machine that built it kept them. `putenv`
        # leaves `os.environ` alone, so no task or program inherits the variable.
        os.putenv("SSL_CERT_FILE", next(filter(os.path.isfile, CA_BUNDLES), f"{home()}/{CERTIFICATES}"))
    if os.path.basename(sys.argv[0]) == "gpuexec":
        from executor.cli.main import exit_code
    else:
        from executor.mesos.main import exit_code
    try:
        code = exit_code()
    finally:
        if os.path.exists(f"{home()}/{TEMPORARY}"):
            storage.remove_tree(home())
    process.end(code)
