"""Where the single file's script hands over to Python: starts the program that the file was called as."""

import os
import sys
from typing import NoReturn

from executor.packaging.unpacked import CA_BUNDLES, CERTIFICATES, TEMPORARY, home
from isolators.base import process, storage


def start() -> NoReturn:
    """The first argument is the name that the file was called by."""
    del sys.argv[0]
    process.begin()
    if "SSL_CERT_FILE" not in os.environ:
        # OpenSSL looks where the machine that built it kept them. No task or program inherits this.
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
